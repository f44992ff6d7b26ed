"""One training loop for a seeded net and for its rivals: dense, narrower, and gradually pruned."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import numpy as np

import gluon_seeded as gs
from gluon_seeded.recipe import taper

from mxnet import autograd, gluon, nd

Batch = tuple[np.ndarray, np.ndarray]


def counted(net: gluon.Block) -> list[gluon.Parameter]:
    """What a budget covers: weights and biases, and not the normalization layers."""
    return list(net.collect_params(".*(weight|bias)").values())


def count(net: gluon.Block) -> int:
    return sum(
        len(p.indices) if isinstance(p, gs.SeededWeight) else int(np.prod(p.shape))
        for p in counted(net)
    )


def narrowed(build: Callable[[float], gluon.Block], sample: nd.NDArray, values: int) -> gluon.Block:
    """The narrowest `build(width)` that has at least so many values. Width 1 is the full net."""
    low, high = 0.0, 1.0
    for _ in range(9):
        net = build((low + high) / 2)
        net.infer_shape(sample)
        low, high = (low, (low + high) / 2) if count(net) >= values else ((low + high) / 2, high)
    return build(high)


class Pruner:
    """Prunes the smallest weights of all layers, on a cubic from 10% to 60% of the run."""

    def __init__(self, net: gluon.Block, values: int, steps: int) -> None:
        self._arrays = [p.data() for p in counted(net) if len(p.shape) > 1]
        self._size = sum(array.size for array in self._arrays)
        self._kept, self._steps = values - (count(net) - self._size), steps
        self._masks: list[nd.NDArray] = []

    def after(self, step: int) -> None:
        for array, mask in zip(self._arrays, self._masks):
            nd.elemwise_mul(array, mask, out=array)
        progress = (step / self._steps - 0.1) / 0.5
        if step % max(1, self._steps // 100) == 0 and 0 <= progress < 1.1:
            kept = self._kept + int((self._size - self._kept) * max(0, 1 - progress) ** 3)
            sizes = [abs(array.asnumpy()) for array in self._arrays]
            floor = np.partition(np.concatenate(sizes, axis=None), -kept)[-kept]
            self._masks = [nd.array(size >= floor) for size in sizes]
            self.after(0)


def train(
    net: gluon.Block,
    optimizer: str,
    options: dict[str, Any],
    batches: Iterable[Batch],
    steps: int,
    *,
    recipe: gs.Recipe | None = None,
    tapered: bool = False,
    pruned_to: int | None = None,
    after_step: Callable[[int], object] = lambda step: None,
    **more: Any,
) -> None:
    """Train on class numbers or distributions. `tapered` lends a dense net the recipe's taper."""
    net.hybridize(static_alloc=True)
    params = net.collect_params()
    if recipe is None:
        trainer = gluon.Trainer(params, optimizer, options)
    else:
        trainer = gs.Trainer(params, optimizer, options, recipe=recipe, **more)
    pruner = None
    for step, (x, y) in enumerate(batches, 1):
        if step == 1:
            loss_function = gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=y.dtype.kind != "f")
            loss_function.hybridize(static_alloc=True)
        if tapered:
            params.setattr("lr_mult", taper(gs.Recipe(steps), step))
        with autograd.record():
            loss = loss_function(net(nd.array(x)), nd.array(y))
        loss.backward()
        trainer.step(len(x))
        if pruned_to:
            pruner = pruner or Pruner(net, pruned_to, steps)
            pruner.after(step)
        nd.waitall()
        after_step(step)
