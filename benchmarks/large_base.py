"""Training on a base of 8 GB, in the page cache and evicted from it before each pass."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_table, resident_mb

import gluon_seeded as gs
from gluon_seeded.files import params, safetensors

from mxnet import autograd, gluon, nd

WIDTH, LAYERS, BATCH = 16_384, 8, 8


def write_base(path: Path) -> None:
    rows = np.random.default_rng(0).standard_normal((256, WIDTH), np.float32) * (2 / WIDTH) ** 0.5
    tensors = {
        f"{n}.weight": params.Contents(
            rows.dtype, (WIDTH, WIDTH), (np.roll(rows, r, 1) for r in range(64))
        )
        for n in range(LAYERS)
    }
    with path.open("wb") as file:
        safetensors.write(file, tensors, safetensors.PLAIN)
        file.flush()
        os.fsync(file.fileno())


def step(path: Path, cold: bool) -> tuple[float, float]:
    def evict() -> None:
        with path.open("rb") as file:
            os.posix_fadvise(
                file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED if cold else os.POSIX_FADV_NORMAL
            )

    start = time.perf_counter()
    evict()
    with autograd.record():
        loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), nd.arange(BATCH))
    evict()
    loss.backward()
    trainer.step(BATCH)
    return time.perf_counter() - start, loss.mean().asscalar()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on a disk with 9 GB free")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        write_base(path := Path(folder, "base.safetensors"))
        net, x = gluon.nn.Sequential(), nd.random.normal(shape=(BATCH, WIDTH))
        net.add(
            *(
                gluon.nn.Dense(WIDTH, "relu" if n < LAYERS - 1 else None, False)
                for n in range(LAYERS)
            )
        )
        start = time.perf_counter()
        gs.convert(net, 2_000_000, base=path)
        opening = time.perf_counter() - start
        trainer = gs.Trainer(
            net.collect_params(), "adam", {"learning_rate": 1e-4}, recipe=gs.Recipe()
        )
        seconds, losses = zip(*(step(path, cold) for cold in (False, False, True)))
        figures = [f"{n:.1f}" for n in (path.stat().st_size / 2**30, opening, *seconds[1:])]
    head = [
        "Base, GB",
        "`convert`, s",
        "Step, cached, s",
        "Step, cold, s",
        "Peak MB, import included",
        "Loss by step",
    ]
    print_table(
        head, [[*figures, f"{resident_mb('VmHWM'):.0f}", ", ".join(f"{n:.2f}" for n in losses)]]
    )
