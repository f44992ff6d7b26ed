"""One direction of one recurrent layer, composed of `dense` and stock element-wise operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mxnet import nd

from ..weight.storage import Slice
from .dense import dense

State = Sequence[nd.NDArray]


class Cell(NamedTuple):
    """One direction of one layer. `i2h` and `h2h` are each a weight and its bias."""

    mode: str
    i2h: Sequence[Slice]
    h2h: Sequence[Slice]
    projection: Slice | None
    clip: tuple[float, float] | None
    """The range of an LSTM's cell state."""
    clip_nan: bool


def recurrence(
    cell: Cell, x: nd.NDArray, state: State, lengths: nd.NDArray | None, reverse: bool
) -> tuple[nd.NDArray, State]:
    """The outputs for `x` of shape (time, batch, features), and the last state.

    Past its length, a sequence has outputs of zero, and its state stands still.
    """
    order = -1 if reverse else 1
    outputs = []
    # The input's share of the gates is one product over all time steps.
    inputs = unstack(dense(x, cell.i2h[0], cell.i2h[1], flatten=False))
    for time, driven in list(enumerate(inputs))[::order]:
        new = _step(cell, driven, dense(state[0], cell.h2h[0], cell.h2h[1], flatten=True), state)
        output = new[0]
        if lengths is not None:
            live = (lengths > time).astype("float32")
            output = nd.where(live, output, nd.zeros_like(output))
            new = [nd.where(live, *pair) for pair in zip(new, state)]
        outputs.append(output)
        state = new
    return nd.stack(*outputs[::order]), state


def unstack(x: nd.NDArray) -> list[nd.NDArray]:
    parts = nd.split(x, num_outputs=len(x), axis=0, squeeze_axis=True)
    return parts if isinstance(parts, list) else [parts]


def _step(cell: Cell, driven: nd.NDArray, fed_back: nd.NDArray, state: State) -> State:
    mode = cell.mode
    if mode == "lstm":
        enter, keep, candidate, leave = nd.split(driven + fed_back, num_outputs=4)
        memory = keep.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
        if cell.clip is not None:
            if cell.clip_nan:
                memory = nd.where(memory == memory, memory, nd.full(memory.shape, cell.clip[0]))
            memory = memory.clip(*cell.clip)
        hidden = leave.sigmoid() * memory.tanh()
        return hidden if cell.projection is None else dense(
            hidden, cell.projection, None, True
        ), memory
    if mode == "gru":
        x_reset, x_keep, x_new = nd.split(driven, num_outputs=3)
        h_reset, h_keep, h_new = nd.split(fed_back, num_outputs=3)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return (new + (x_keep + h_keep).sigmoid() * (state[0] - new),)
    total = driven + fed_back
    return (total.relu() if mode == "rnn_relu" else total.tanh(),)
