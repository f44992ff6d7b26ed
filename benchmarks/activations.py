"""ResNet-18 on 16 images of 224x224, where activations are most of the memory."""

from __future__ import annotations

import time

import numpy as np
from common import call, print_table, resident_mb, serve
from nets import chain
from works import Work, gluon_net, gluon_step

import gluon_seeded as gs

WORK = Work("", "resnet", 0.05, (16, 3, 224, 224))


def measure(side: str) -> list[float]:
    baseline, net = resident_mb(), gluon_net(WORK)
    if side == "recomputed":
        layers = list(net.features)
        parts = chain(*layers[:2]), chain(*layers[2:4]), *(b for s in layers[4:8] for b in s)
        net.features = chain(*map(gs.recompute, parts), layers[8])
    x = np.random.default_rng(0).standard_normal(WORK.shape, np.float32)
    step, trainer = gluon_step(WORK, "stock" if side == "stock" else "seeded", x, net)
    step()
    start = time.perf_counter()
    step(), step()
    seconds = (time.perf_counter() - start) / 2
    if side != "stock":
        trainer.selection = gs.Regrow(1)
    step()
    return [seconds, resident_mb("VmHWM") - baseline]


if __name__ == "__main__":
    serve(measure)
    found = {side: call(side) for side in ("stock", "seeded", "recomputed")}
    seconds, mb = found["stock"]
    rows = (
        [side, f"{m:.0f}", f"{m / mb:.0%}", f"{seconds / s:.2f}"] for side, (s, m) in found.items()
    )
    print_table(["Side", "Peak MB", "Of stock's", "Speed, x stock's"], rows)
