"""A rule that looks at the gradient, to compare it with a stock net's."""

import numpy as np
from helpers import assert_close

import gluon_seeded as gs


class Spy(gs.Selection):
    """Records the dense gradient that a rule is shown, and changes nothing."""

    def __init__(self):
        self.seen = {}

    def is_due(self, step):
        return True

    def select(self, step, pool):
        for weight in pool:
            self.seen[weight.name] = dense = np.zeros(weight.shape, "f")
            for rows, tile in weight.tiles():
                dense[rows] = tile
        return [gs.Swap([], []) for _ in pool]


def assert_candidates(seeded, stock, run, **options):
    """After `run(net)`, the rule sees what the stock net has in its gradient arrays."""
    spy = Spy()
    trainer = gs.Trainer(seeded.collect_params(), "sgd", selection=spy, **options)
    run(seeded)
    run(stock)
    trainer.step(4)
    if "clip_global_norm" in options:
        tracked = [p.grad().asnumpy().flat[w.indices] for w, p in pairs(seeded, stock)]
        scale = options["clip_global_norm"] / np.linalg.norm(np.concatenate(tracked))
    else:
        scale = 1
    assert spy.seen
    for ours, theirs in pairs(seeded, stock):
        if ours.slice.movable:
            expected = theirs.grad().asnumpy().reshape(ours.shape[0], -1) / 4 * scale
            expected.flat[ours.indices] = 0
            assert_close(spy.seen[ours.name], expected)


def pairs(seeded, stock):
    return list(zip(seeded.collect_params().values(), stock.collect_params().values()))
