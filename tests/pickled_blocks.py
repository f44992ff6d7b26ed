"""Users' classes that the pickles in fixtures/ name, so this module must keep its name."""

import gluon_seeded as gs

from mxnet import gluon, nd


class Projection(gluon.Block):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(8, 8))

    def forward(self, x):
        return nd.dot(x, self.weight.data()).tanh()


class Doubled(gluon.nn.Dense):
    def hybrid_forward(self, F, x, weight, bias):
        return 2 * super().hybrid_forward(F, x, weight, bias)


class Halved(gs.nn.Dense):
    def hybrid_forward(self, F, x, weight, bias):
        return super().hybrid_forward(F, x, weight, bias) / 2


def negated(block, x):
    """A `forward` for one block."""
    return -block[0](x)
