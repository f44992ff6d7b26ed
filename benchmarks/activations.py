"""ResNet-18 on 16 images of 224x224, where activations are most of the memory."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np
from common import in_turns, print_table, resident_mb, serve, speedup
from nets import chain
from works import Work, gluon_net, gluon_step

import gluon_seeded as gs

WORK = Work("", "resnet", 0.05, (16, 3, 224, 224))
SIDES, ROUNDS = ("stock", "seeded", "recomputed"), 5


def measure(side: str) -> Iterator[float]:
    """Warm up, then give the seconds of each round, and then the peak megabytes."""
    baseline, net = resident_mb(), gluon_net(WORK)
    if side == "recomputed":
        layers = list(net.features)
        parts = chain(*layers[:2]), chain(*layers[2:4]), *(b for s in layers[4:8] for b in s)
        net.features = chain(*map(gs.recompute, parts), layers[8])
    x = np.random.default_rng(0).standard_normal(WORK.shape, np.float32)
    step, trainer = gluon_step(WORK, "stock" if side == "stock" else "seeded", x, net)
    step()
    yield 0
    for _ in range(ROUNDS):
        start = time.perf_counter()
        step()
        yield time.perf_counter() - start
    if side != "stock":
        trainer.selection = gs.Regrow(1)
    step()
    yield resident_mb("VmHWM") - baseline


if __name__ == "__main__":
    serve(measure)
    found = in_turns([[side] for side in SIDES], ROUNDS + 2)
    _, *stock, most = found[0]
    rows = (
        [side, f"{mb:.0f}", f"{mb / most:.0%}", speedup(stock, seconds)]
        for side, (_, *seconds, mb) in zip(SIDES, found)
    )
    print_table(["Side", "Peak MB", "Of stock's", "Speed, x stock's"], rows)
