"""The generator beside memcpy, and the fused product beside FullyConnected, by thread count."""

from __future__ import annotations

import statistics
import timeit
from functools import partial
from typing import Callable

import numpy as np
from common import call, print_table, serve

from gluon_seeded import kernels
from gluon_seeded.core import Matrix, Seeded
from gluon_seeded.kernels.generator import NORMAL, UNIFORM, scatter

from mxnet import nd

N = 4096


def rate(work: float, function: Callable[[], object]) -> float:
    """Billions per second."""
    return work / statistics.median(timeit.repeat(function, number=1, repeat=21)) / 1e9


def measure() -> dict[str, float]:
    positions = scatter(0, N * N // 100, N * N)
    uniform = Matrix(Seeded(UNIFORM, 0, 1), (N, N), positions, np.ones(len(positions), np.float32))
    normal = uniform._replace(base=Seeded(NORMAL, 0, 1))
    source, target = np.ones((2, N, N), np.float32)
    rates = {
        "memcpy, G values/s (always one thread)": rate(N * N, partial(np.copyto, target, source))
    }
    for name, w in (("uniform", uniform), ("normal", normal)):
        fill = partial(kernels.rows, w, slice(0, N), target)
        rates[f"generate {name} into memory, G values/s"] = rate(N * N, fill)
        product = partial(kernels.matmul, w, np.ones((N, 1), np.float32))
        rates[f"generate {name} and multiply, batch 1, G values/s"] = rate(N * N, product)
    dense = nd.array(source)
    for batch in (32, 128):
        x, work = np.ones((N, batch), np.float32), 2 * N * N * batch
        rates[f"fused product, batch {batch}, GFLOP/s"] = rate(
            work, partial(kernels.matmul, uniform, x)
        )
        stock = partial(nd.FullyConnected, nd.array(x.T), dense, num_hidden=N, no_bias=True)
        rates[f"FullyConnected, batch {batch}, GFLOP/s"] = rate(
            work, lambda f=stock: f().wait_to_read()
        )
    return rates


if __name__ == "__main__":
    serve(measure)
    one, two = call(threads=1), call(threads=2)
    rows = (
        [name, f"{one[name]:.1f}", f"{two[name]:.1f}", f"{two[name] / one[name]:.2f}"]
        for name in one
    )
    print_table([f"{N} x {N}, 1% tracked", "1 thread", "2 threads", "Scaling"], rows)
