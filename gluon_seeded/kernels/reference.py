"""The kernels in NumPy: the definition of the C ones, and the fallback without a compiler.

An activation is a (features, batch) matrix, given as any strided array: its first axes are the
features, and its others the batch. With `groups`, the rows of W form that many equal blocks, and
block g meets features `g * cols` to `(g + 1) * cols` of the input.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import numpy as np

from .interface import NORM_ROWS, TILE, Adam, Weight, count_below, spans

_PRODUCT_TILE = 8 * TILE  # BLAS repacks the activations for each tile, so these are larger


def fill(w: Weight, start: int, out: np.ndarray) -> None:
    """out = W.flat[start : start + len(out)]"""
    w.base.fill(start, out)
    entries = slice(*count_below(w.positions, np.array([start, start + len(out)])))
    if w.positions is None:
        out += w.delta[entries]
    else:
        out[w.positions[entries].astype(np.int64) - start] += w.delta[entries]


def take_rows(w: Weight, ids: np.ndarray, out: np.ndarray) -> None:
    """out = W[ids]"""
    for part in spans(0, len(ids), TILE // w.cols):
        flat = out[part].reshape(-1)
        positions = (ids[part, None] * w.cols + np.arange(w.cols)).reshape(-1)
        w.base.gather(positions, flat)
        entries, places = w.entries_in_rows(ids[part])
        flat[places] += w.delta[entries]


def tracked_values(w: Weight, out: np.ndarray) -> None:
    """out = W.flat[positions]"""
    if w.positions is None:
        w.base.fill(0, out)
    else:
        w.base.gather(w.positions, out)
    out += w.delta


def commit(
    w: Weight, updated: np.ndarray, ages: np.ndarray, gains: np.ndarray, keep: float
) -> None:
    """delta = keep * delta + gains[age] * (updated - W.flat[positions]); then count the update.

    Ages past the end of `gains` take its last value. No gains at all means 1.
    """
    change = np.empty_like(updated)
    tracked_values(w, change)
    np.subtract(updated, change, out=change)
    if len(gains):
        change *= gains.take(ages, mode="clip")
    w.delta[:] *= np.float32(keep)
    w.delta[:] += change
    ages += ages < np.iinfo(ages.dtype).max


def adam(
    values: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, numbers: Adam
) -> None:
    """`nd.adam_update`, in place, and rounded as it rounds."""
    lr, wd, scale, limit, beta1, beta2, epsilon = np.array(numbers, np.float32)
    one, gradient = np.float32(1), (gradient * scale + values * wd).clip(-limit, limit)
    mean[:] = beta1 * mean + (one - beta1) * gradient
    square[:] = beta2 * square + (one - beta2) * gradient * gradient
    values -= lr * mean / (np.sqrt(square) + epsilon)


def accumulate(
    gradient: np.ndarray, scale: float, squares: np.ndarray, keep: float, sums: np.ndarray | None
) -> None:
    """squares = keep * squares + (scale * gradient)^2, and sums += scale * gradient"""
    scaled = gradient * np.float32(scale)
    if sums is not None:
        sums += scaled
    squares *= np.float32(keep)
    squares += np.square(scaled, out=scaled)


def gate(x: np.ndarray, bits: np.ndarray, out: np.ndarray | None) -> None:
    """bits = where x is positive, from each byte's lowest bit on; and out = max(x, 0)"""
    bits[:] = np.packbits(x > 0, bitorder="little")
    if out is not None:
        np.maximum(x, 0, out=out)


def passed(dy: np.ndarray, bits: np.ndarray, out: np.ndarray) -> None:
    """out = the gradient of the input of a ReLU that has this `gate`"""
    np.multiply(dy, np.unpackbits(bits, count=len(dy), bitorder="little"), out=out)


def peaks(values: np.ndarray, floor: float, hits: np.ndarray) -> int:
    """Start `hits` with the indices of what is NaN or larger than ±floor, and count them."""
    found = np.flatnonzero(~(np.abs(values) <= np.float32(floor)))
    hits[: len(found)] = found
    return len(found)


def transpose(x: np.ndarray, out: np.ndarray) -> None:
    """out = x.T"""
    out[:] = x.T


def matmul(
    w: Weight, x: np.ndarray, out: np.ndarray, groups: int, transposed: bool, *more: Any
) -> None:
    """out = W @ x, or W.T @ x. `in_bands` has the other arguments."""
    buffer = np.empty(min(w.rows * w.cols, max(_PRODUCT_TILE, w.cols)), np.float32)

    def multiply(band: np.ndarray, product: np.ndarray) -> None:
        for rows, features in tiles(w, 0, w.rows, groups):
            flat = buffer[: (rows.stop - rows.start) * w.cols]
            fill(w, rows.start * w.cols, flat)
            tile = flat.reshape(-1, w.cols)
            if transposed:
                product[features] += tile.T @ band[rows]
            else:
                np.matmul(tile, band[features], out=product[rows])

    in_bands(multiply, w, x, out, groups, transposed, *more)


def sparse_matmul(
    w: Weight, x: np.ndarray, out: np.ndarray, groups: int, transposed: bool, *more: Any
) -> None:
    """`matmul` for a base of zero"""

    def multiply(band: np.ndarray, product: np.ndarray) -> None:
        assert w.positions is not None
        band = np.ascontiguousarray(band)
        for part in spans(0, len(w.delta), TILE // band.shape[1]):
            rows, features = _coordinates(w, w.positions[part], groups)
            sources, targets = (rows, features) if transposed else (features, rows)
            order = np.argsort(targets, kind="stable")
            distinct, starts = np.unique(targets[order], return_index=True)
            terms = band[sources[order]] * w.delta[part][order, None]
            product[distinct] += np.add.reduceat(terms, starts)

    in_bands(multiply, w, x, out, groups, transposed, *more)


def in_bands(
    multiply: Callable[[np.ndarray, np.ndarray], None],
    w: Weight,
    x: np.ndarray,
    out: np.ndarray,
    groups: int,
    transposed: bool,
    bias: np.ndarray | None,
    relu: bool,
    taps: int,
) -> None:
    """Run `multiply(band, zeros)` on plain matrices, then add `bias`, then rectify.

    With `taps`, the result is added to `out`, and each run of that many of its rows may overlap.
    """
    sizes = (w.rows, groups * w.cols) if transposed else (groups * w.cols, w.rows)
    for band, target, axes in _bands(x, out, *sizes):
        product = np.zeros((sizes[1], band.shape[1]), np.float32)
        multiply(band, product)
        if bias is not None:
            product += bias[:, None]
        result = (np.maximum(product, 0, out=product) if relu else product).reshape(target.shape)
        if not taps:
            target[...] = result
        for tap in np.ndindex(target.shape[1:axes]) if taps else []:
            target[(slice(None), *tap)] += result[(slice(None), *tap)]


def _bands(
    x: np.ndarray, other: np.ndarray, *features: int
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Parts of two activations' batch: the first's as a matrix, and the other's as a view, with
    the count of its axes that are features. Reshaping copies an unfolded image, so they are small.
    """
    if not x.size:
        return
    x, other = x[..., None], other[..., None]
    first, second = (
        max(n for n in range(1, a.ndim) if math.prod(a.shape[:n]) == count)
        for a, count in zip((x, other), features)
    )
    line = math.prod(x.shape[first + 1 :])
    # A band builds the weight again, so it needs enough columns to repay that.
    for span in spans(0, x.shape[first], max(4 * TILE // max(features), 128) // line):
        band = x[(slice(None),) * first + (span,)].reshape(features[0], -1)
        yield band, other[(slice(None),) * second + (span,)], second


def _coordinates(w: Weight, positions: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Each position's row, and the input feature that it meets."""
    rows, cols = np.divmod(positions.astype(np.int64), w.cols)
    return rows, cols + rows // (w.rows // groups) * w.cols if groups > 1 else cols


def sampled(
    targets: Sequence[tuple[Weight, np.ndarray]], dy: np.ndarray, x: np.ndarray, groups: int
) -> None:
    """out += (dy @ x.T).flat[w.positions], for each (w, out). Each w has positions."""
    w = targets[0][0]
    for left, view, _ in _bands(dy, x, w.rows, groups * w.cols):
        left, right = map(np.ascontiguousarray, (left, view.reshape(-1, left.shape[1])))
        for w, out in targets:
            assert w.positions is not None
            for part in spans(0, len(out), TILE // left.shape[1]):
                rows, cols = _coordinates(w, w.positions[part], groups)
                out[part] += np.einsum("kn,kn->k", left.take(rows, 0), right.take(cols, 0))


def outer(
    w: Weight, dy: np.ndarray, x: np.ndarray, start: int, out: np.ndarray, groups: int, add: bool
) -> None:
    """out = (dy @ x.T)[start : start + len(out)], or +="""
    if not add:
        out[:] = 0
    for left, view, _ in _bands(dy, x, w.rows, groups * w.cols):
        right = view.reshape(-1, left.shape[1])
        for rows, features in tiles(w, start, start + len(out), groups):
            out[rows.start - start : rows.stop - start] += left[rows] @ right[features].T


def depthwise(
    filters: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    bias: np.ndarray | None,
    relu: bool,
) -> None:
    """out[n, c, p] = bias[c] + the sum over t of filters[c, t] * x[n, c, table[p, t]]

    The pixel past the last is zero.
    """
    padded = np.pad(x, ((0, 0), (0, 0), (0, 1)))
    out[...] = 0 if bias is None else bias[:, None]
    for weights, pixels in zip(filters.T, table.T):
        out += weights[:, None] * padded.take(pixels, 2)
    if relu:
        np.maximum(out, 0, out=out)


def depthwise_backward(
    filters: np.ndarray,
    table: np.ndarray,
    x: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill the gradients of `x` and `filters`. Under one tap, only the padding comes twice."""
    padded = np.pad(x, ((0, 0), (0, 0), (0, 1)))
    total = np.zeros_like(padded)
    for tap, pixels in enumerate(table.T):
        slopes[:, tap] = np.einsum("ncp,ncp->c", dy, padded.take(pixels, 2))
        total[:, :, pixels] += filters[:, tap, None] * dy
    if dx is not None:
        dx[...] = total[:, :, :-1]


def max_pool(table: np.ndarray, x: np.ndarray, out: np.ndarray, winners: np.ndarray) -> None:
    """out[n, p, j] = the largest x[n, table[p, t], j], and winners[n, p, j] = the first such t"""
    padded = np.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=-np.inf)
    out[...], winners[...] = padded.take(table[:, 0], 1), 0
    for tap in range(1, table.shape[1]):
        values = padded.take(table[:, tap], 1)
        winners[(values > out) | np.isnan(values)] = tap
        np.maximum(out, values, out=out)


def unpool(table: np.ndarray, winners: np.ndarray, dy: np.ndarray, dx: np.ndarray) -> None:
    """dx = the gradient of `max_pool`'s input"""
    total = np.zeros((len(dx), dx.shape[1] + 1, dx.shape[2]), np.float32)
    for tap, pixels in enumerate(table.T):
        total[:, pixels] += np.where(winners == tap, dy, 0)
    dx[...] = total[:, :-1]


def batch_norm(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    bounds: tuple[float, float],
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """`normalize`, by each channel's own mean and variance, which go in `moments`."""
    moments[:] = x.mean((0, 2)), x.var((0, 2))
    normalize(x, gamma, beta, epsilon, bounds, moments, out)


def normalize(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    bounds: tuple[float, float],
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Normalize x[:, c, :] for each c, by the mean and variance in `moments`.

    Results below the lower bound become 0, and those above the upper one become that.
    """
    np.multiply(_standardized(x, moments, epsilon), gamma[:, None], out=out)
    out += beta[:, None]
    out[out < bounds[0]] = 0
    np.minimum(out, bounds[1], out=out)


def batch_norm_backward(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    bounds: tuple[float, float],
    moments: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill `dx`, and `slopes` with the gradients of gamma and beta."""
    unit = _standardized(x, moments, epsilon)
    unbounded = unit * gamma[:, None] + beta[:, None]
    dy = np.where((unbounded < bounds[0]) | (unbounded > bounds[1]), np.float32(0), dy)
    slopes[:] = (dy * unit).sum((0, 2)), dy.sum((0, 2))
    if dx is not None:
        slope, shift = slopes[:, :, None] / np.float32(x.size / len(gamma))
        dx[...] = (dy - shift - unit * slope) * (gamma / np.sqrt(moments[1] + epsilon))[:, None]


def layer_norm(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Normalize each row, whose mean and variance go in `moments`."""
    moments[:] = x.mean(1), x.var(1)
    out[...] = _standardized(x, moments, epsilon) * gamma + beta


def layer_norm_backward(
    x: np.ndarray,
    gamma: np.ndarray,
    epsilon: float,
    moments: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray | None,
    slopes: np.ndarray,
) -> None:
    """Fill `dx`, and `slopes` with the gradients of gamma and beta for each block of rows."""
    unit, starts = _standardized(x, moments, epsilon), np.arange(0, len(x), NORM_ROWS)
    slopes[:, 0], slopes[:, 1] = np.add.reduceat(dy * unit, starts), np.add.reduceat(dy, starts)
    if dx is not None:
        head = dy * gamma
        slope, shift = (head * unit).mean(1, keepdims=True), head.mean(1, keepdims=True)
        dx[...] = (head - shift - unit * slope) / np.sqrt(moments[1] + epsilon)[:, None]


def _standardized(x: np.ndarray, moments: np.ndarray, epsilon: float) -> np.ndarray:
    return (x - moments[0, :, None]) / np.sqrt(moments[1, :, None] + epsilon)


def sigmoid(values: np.ndarray) -> None:
    """In place. Unlike the form with `exp`, it cannot overflow."""
    values *= 0.5
    np.tanh(values, out=values)
    values *= 0.5
    values += 0.5


def lstm(
    gates: np.ndarray,
    old: np.ndarray,
    squashed: np.ndarray,
    fed: np.ndarray,
    hidden: np.ndarray,
    memory: np.ndarray,
) -> None:
    """One step from the `old` memory. `gates` are four blocks of inputs, and become activations."""
    enter, keep, candidate, leave = gates.reshape(4, *old.shape)
    gates += fed
    for gate in (enter, keep, leave):
        sigmoid(gate)
    np.tanh(candidate, out=candidate)
    np.add(keep * old, enter * candidate, out=memory)
    np.multiply(leave, np.tanh(memory, out=squashed), out=hidden)


def lstm_backward(
    gates: np.ndarray,
    old: np.ndarray,
    squashed: np.ndarray,
    d_hidden: np.ndarray,
    d_memory: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = the gradient of the gates' inputs. `d_memory` becomes that of the old memory."""
    enter, keep, candidate, leave = gates.reshape(4, *old.shape)
    out, through = out.reshape(4, *old.shape), d_hidden * leave
    d_memory += through * (1 - squashed * squashed)
    entered = d_memory * enter
    d_memory *= keep
    out[0], out[1] = entered * candidate * (1 - enter), d_memory * old * (1 - keep)
    out[2], out[3] = entered * (1 - candidate * candidate), through * squashed * (1 - leave)


def lstm_run(
    turned: np.ndarray,
    gates: np.ndarray,
    memory: np.ndarray,
    squashed: np.ndarray,
    hidden: np.ndarray,
) -> None:
    """`lstm` for each step, fed by `hidden[t] @ turned`. Arrays are (step, batch, units).

    `memory` and `hidden` have one step more, and their first is given.
    """
    for t in range(len(gates)):
        fed = hidden[t] @ turned
        lstm(gates[t].T, memory[t].T, squashed[t].T, fed.T, hidden[t + 1].T, memory[t + 1].T)


def lstm_run_back(
    weight: np.ndarray,
    gates: np.ndarray,
    memory: np.ndarray,
    squashed: np.ndarray,
    d_outputs: np.ndarray,
    carried: np.ndarray,
    out: np.ndarray,
) -> None:
    """`carried` holds the gradients of the last state's two parts, and ends as the first's."""
    for t in reversed(range(len(gates))):
        d_hidden = carried[0] + d_outputs[t]
        lstm_backward(gates[t].T, memory[t].T, squashed[t].T, d_hidden.T, carried[1].T, out[t].T)
        carried[0] = out[t] @ weight


def read_file(descriptor: int, offset: int, out: np.ndarray) -> bool:
    """Fill a vector of bytes from a file, and say whether there were that many."""
    for span in spans(0, len(out), 4 * TILE):
        try:
            data = os.pread(descriptor, span.stop - span.start, offset + span.start)
        except OSError:
            return False
        if len(data) < span.stop - span.start:
            return False
        out[span] = np.frombuffer(data, np.uint8)
    return True


def tiles(w: Weight, start: int, stop: int, groups: int) -> Iterator[tuple[slice, slice]]:
    """Runs of rows that lie within one group, each with that group's input features."""
    height = w.rows // groups
    for group in range(start // height, -(-stop // height)):
        first, last = max(start, group * height), min(stop, (group + 1) * height)
        for rows in spans(first, last, _PRODUCT_TILE // w.cols):
            yield rows, slice(group * w.cols, (group + 1) * w.cols)
