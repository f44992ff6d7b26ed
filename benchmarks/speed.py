"""Time and memory of a step: seeded and faded, beside hybridized stock Gluon and PyTorch.

Each side lives in its own process, and they take turns. Ours are timed over whole intervals between
reselections. Memory is the peak resident size over the size after importing.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np
from common import CORES, print_table, resident_mb
from works import WORKS, gluon_step

SIDES = {
    "stock": "Stock",
    "seeded": "Seeded",
    "faded": "Faded",
    "torch": "PyTorch",
    "csr": "PyTorch CSR",
}


def serve(name: str, side: str) -> None:
    """Time one round for each line of input."""
    work, is_peer = WORKS[name], side in ("torch", "csr")
    module = importlib.import_module("peers" if is_peer else "gluon_seeded")
    baseline = resident_mb()
    x = np.random.default_rng(0).standard_normal(work.shape, np.float32)
    step = module.torch_step(work, side, x) if is_peer else gluon_step(work, side, x)[0]
    # Other steps are all alike, so a few slow ones are enough.
    interval = 50 if side in ("seeded", "faded") and work.train else 3
    for _ in range(3):
        step()
    print(flush=True)
    for _ in sys.stdin:
        start, steps = time.perf_counter(), 0
        while steps % interval or time.perf_counter() - start < 0.5:
            step()
            steps += 1
        milliseconds = (time.perf_counter() - start) / steps * 1e3
        print(json.dumps([milliseconds, resident_mb("VmHWM") - baseline]), flush=True)


def compare(name: str, sides: list[str], rounds: int) -> dict[str, np.ndarray]:
    """For each side, the milliseconds and megabytes of each round."""
    settings = {"OMP_NUM_THREADS": str(CORES), "GLUON_SEEDED_BACKEND": WORKS[name].backend}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = {
        side: subprocess.Popen(
            [sys.executable, __file__, "--child", name, side],
            env={**os.environ, **settings},
            **pipes,
        )
        for side in sides
        if WORKS[name].fades or side not in ("faded", "csr")
    }
    found: dict[str, list] = {side: [] for side in children}
    for child in children.values():
        child.stdout.readline()
    for _ in range(rounds):
        for side, child in children.items():
            print(file=child.stdin, flush=True)
            found[side].append(json.loads(child.stdout.readline()))
    for child in children.values():
        child.communicate()
    return {side: np.transpose(runs) for side, runs in found.items()}


def speedup(stock: np.ndarray, other: np.ndarray) -> str:
    ratios = stock / other
    return f"{statistics.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    default = list(SIDES)[1 : None if importlib.util.find_spec("torch") else 3]
    parser.add_argument("--sides", nargs="+", choices=list(SIDES)[1:], default=default)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args, times, memory = parser.parse_args(), [], []
    if args.child:
        serve(*args.child)
        sys.exit()
    for name in args.only:
        runs = compare(name, ["stock", *args.sides], args.rounds)
        (ms, mb), title = runs["stock"], WORKS[name].title
        others = [runs.get(side) for side in args.sides]
        times.append(
            [
                title,
                f"{statistics.median(ms):.1f}",
                *("" if o is None else speedup(ms, o[0]) for o in others),
            ]
        )
        memory.append(
            [
                title,
                f"{mb[-1]:.0f}",
                *("" if o is None else f"{mb[-1] / o[1, -1]:.1f}" for o in others),
            ]
        )
        print(*times[-1], *memory[-1][1:], sep="  ", file=sys.stderr, flush=True)
    print_table(["Speed, x stock's", "Stock, ms", *map(SIDES.get, args.sides)], times)
    print_table(["Stock's memory / each", "Stock, MB", *map(SIDES.get, args.sides)], memory)
