"""One direction of one recurrent layer, composed of `dense` and stock element-wise operators."""

from __future__ import annotations

from collections.abc import Sequence

from mxnet import nd

from ..weight.storage import Slice
from .dense import dense

State = Sequence[nd.NDArray]


def recurrence(
    mode: str,
    x: nd.NDArray,
    state: State,
    i2h: Sequence[Slice],
    h2h: Sequence[Slice],
    reverse: bool,
) -> tuple[nd.NDArray, State]:
    """The outputs for `x` of shape (time, batch, features), and the last state.

    `i2h` and `h2h` are each a weight and its bias.
    """
    order = -1 if reverse else 1
    outputs = []
    # The input's share of the gates is one product over all time steps.
    for driven in unstack(dense(x, i2h[0], i2h[1], flatten=False))[::order]:
        state = _step(mode, driven, dense(state[0], h2h[0], h2h[1], flatten=True), state)
        outputs.append(state[0])
    return nd.stack(*outputs[::order]), state


def unstack(x: nd.NDArray) -> list[nd.NDArray]:
    parts = nd.split(x, num_outputs=len(x), axis=0, squeeze_axis=True)
    return parts if isinstance(parts, list) else [parts]


def _step(mode: str, driven: nd.NDArray, fed_back: nd.NDArray, state: State) -> State:
    if mode == "lstm":
        enter, keep, candidate, leave = nd.split(driven + fed_back, num_outputs=4)
        cell = keep.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
        return leave.sigmoid() * cell.tanh(), cell
    if mode == "gru":
        x_reset, x_keep, x_new = nd.split(driven, num_outputs=3)
        h_reset, h_keep, h_new = nd.split(fed_back, num_outputs=3)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return (new + (x_keep + h_keep).sigmoid() * (state[0] - new),)
    total = driven + fed_back
    return (total.relu() if mode == "rnn_relu" else total.tanh(),)
