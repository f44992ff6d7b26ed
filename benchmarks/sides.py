"""One training loop for a seeded net and for its rivals: dense, narrower, and gradually pruned."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import numpy as np

import gluon_seeded as gs
from gluon_seeded.core import Matrix
from gluon_seeded.core.edits import at_positions
from gluon_seeded.training.recipe import taper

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
        self._params = [p for p in counted(net) if len(p.shape) > 1]
        self._size = sum(int(np.prod(p.shape)) for p in self._params)
        self._kept, self._steps = values - (count(net) - self._size), steps
        self._masks: dict[gluon.Parameter, nd.NDArray] = {}

    def after(self, step: int) -> None:
        for param, mask in self._masks.items():
            nd.elemwise_mul(param.data(), mask, out=param.data())
        progress = (step / self._steps - 0.1) / 0.5
        if step % max(1, self._steps // 100) == 0 and 0 <= progress < 1.1:
            kept = self._kept + int((self._size - self._kept) * max(0, 1 - progress) ** 3)
            arrays = [param.data().asnumpy() for param in self._params]
            floor = np.partition(abs(np.concatenate(arrays, axis=None)), -kept)[-kept]
            for param, array in zip(self._params, arrays):
                if isinstance(param, gs.SeededWeight):
                    param.restore(
                        at_positions(Matrix.dense(array), np.flatnonzero(abs(array) >= floor))
                    )
                else:
                    self._masks[param] = nd.array(abs(array) >= floor)
            self.after(0)


def train(
    net: gluon.Block,
    optimizer: str,
    options: dict[str, Any],
    batches: Iterable[Batch],
    steps: int,
    *,
    recipe: gs.Recipe | None = None,
    delta_decay: float | None = None,
    tapered: bool = False,
    pruned_to: int | None = None,
    after_step: Callable[[int], object] = lambda step: None,
) -> None:
    """Train on class numbers or distributions. `tapered` lends a dense net the recipe's taper."""
    net.hybridize(static_alloc=True)
    params = net.collect_params()
    if recipe is not None:
        trainer = gs.Trainer(params, optimizer, options, recipe=recipe, delta_decay=delta_decay)
    elif any(isinstance(param, gs.SeededWeight) for param in params.values()):
        trainer = gs.Trainer(params, optimizer, options, selection=gs.Fixed())
    else:
        trainer = gluon.Trainer(params, optimizer, options)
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
