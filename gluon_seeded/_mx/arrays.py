"""NDArrays as NumPy arrays, without a copy, and the two flavours of NDArray."""

from __future__ import annotations

import ctypes
import math
import zlib
from typing import Any

import numpy as np

import mxnet as mx
from mxnet import nd
from mxnet.base import _LIB, check_call

from . import memory

_FLOAT = np.dtype(np.float32).str


def is_host(ctx: mx.Context) -> bool:
    """Whether the kernels can reach this context's memory."""
    return ctx.device_type != "gpu"


def host_context(ctx: mx.Context) -> mx.Context:
    """Where slices that serve `ctx` are kept."""
    return ctx if is_host(ctx) else mx.cpu()


class _Memory:
    """An NDArray's buffer, which it keeps alive for as long as NumPy refers to it."""

    __slots__ = ("__array_interface__", "array")

    def __init__(self, array: nd.NDArray, shape: tuple[int, ...], dtype: Any) -> None:
        address = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
        self.array = array
        self.__array_interface__ = {
            "data": (address.value, False),
            "shape": shape,
            "typestr": _FLOAT if dtype is np.float32 else np.dtype(dtype).str,
            "version": 3,
        }


def view(array: nd.NDArray, shape: tuple[int, ...] | None = None, dtype: Any = None) -> np.ndarray:
    """The memory of a host array that we made, and that no operator is using.

    Never a user's array: a view undoes MKLDNN's layout in place, under operators that need it.
    Giving the shape and type saves asking MXNet for them.
    """
    shape, dtype = shape or array.shape, dtype or array.dtype
    return np.empty(shape, dtype) if 0 in shape else np.asarray(_Memory(array, shape, dtype))


def read_into(array: nd.NDArray, out: np.ndarray) -> np.ndarray:
    """`asnumpy`, for an array that is known to be float32 and of the shape of `out`."""
    if not out.size or isinstance(array, nd.sparse.BaseSparseNDArray):
        return array.asnumpy()
    address = ctypes.c_void_p(out.__array_interface__["data"][0])
    check_call(_LIB.MXNDArraySyncCopyToCPU(array.handle, address, ctypes.c_size_t(out.size)))
    return out


def checksum(values: np.ndarray) -> tuple[int, int]:
    """To notice a write. A sum sees any one change, and a sample those that cancel in the sum."""
    data = values.reshape(-1).view(np.uint8)
    return int(data[: len(data) // 8 * 8].view(np.uint64).sum()), sample(values)


def sample(values: np.ndarray) -> int:
    """A hash of a few thousand of the values, and of the last."""
    flat = values.reshape(-1)
    return zlib.crc32(flat[:: len(flat) // 4096 | 1].tobytes() + flat[-1:].tobytes())


def wait_until_unused(array: nd.NDArray) -> None:
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))


def writable(array: nd.NDArray) -> np.ndarray:
    """`view`, once every operator queued on the array has finished."""
    wait_until_unused(array)
    return view(array)


def is_plain(x: Any) -> bool:
    """Whether this is a dense float32 array on the host, as the kernels need."""
    is_dense = isinstance(x, nd.NDArray) and not isinstance(x, nd.sparse.BaseSparseNDArray)
    return is_dense and x.dtype == np.float32 and is_host(x.ctx)


def plain_shape(x: nd.NDArray) -> tuple[int, ...] | None:
    """Its shape, if a node can take it. To ask is slow, so a vector's is noted on its handle."""
    shape = getattr(x.handle, "plain_shape", None)
    if shape is None and is_plain(x) and has_dense_gradient(x):
        shape = x.shape
        x.handle.plain_shape = shape if len(shape) == 1 else None
    return shape


def has_dense_gradient(x: nd.NDArray) -> bool:
    """Our nodes write no other kind."""
    return not isinstance(x.grad, nd.sparse.BaseSparseNDArray)


def finished(array: nd.NDArray, shape: tuple[int, ...]) -> np.ndarray:
    """`view`, for a float32 array, once the operators that write to it have ended.

    A vector may be a user's, since MKLDNN never reorders one.
    """
    array.wait_to_read()
    return view(array, shape, np.float32)


class Shared:
    """A host vector that both MXNet's operators and NumPy use, viewed once and for all."""

    def __init__(self, array: nd.NDArray, memory: np.ndarray | None = None) -> None:
        # A view that did not wait would race with a queued operator to allocate the memory.
        self.array, self._memory = array, writable(array) if memory is None else memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.array,)

    def finished(self) -> np.ndarray:
        """Its memory, once the operators that write to it have ended."""
        self.array.wait_to_read()
        return self._memory


def share_alike(*given: nd.NDArray) -> list[Shared]:
    """Arrays as `finished` takes them, or nothing unless all are plain vectors of one size."""
    shape = given[0].shape
    fits = len(shape) == 1 and all(is_plain(array) and array.shape == shape for array in given)
    return [Shared(array, finished(array, shape)) for array in given] if fits and shape[0] else []


def empty(shape: tuple[int, ...], ctx: mx.Context, dtype: Any = np.float32) -> nd.NDArray:
    """An uninitialized array. Unlike `nd.empty`, it takes an extent of 0 to mean 0."""
    if 0 in shape:
        with mx.np_shape(True):
            return nd.empty(shape, ctx, dtype)
    return nd.empty(shape, ctx, dtype)


def allocate(shape: tuple[int, ...], ctx: mx.Context) -> tuple[nd.NDArray, np.ndarray]:
    """A float32 host array for `ctx`, and its memory, which holds no graph that the array joins."""
    ctx = host_context(ctx)
    if 0 < math.prod(shape) < 2**31:  # `nd.empty` is several times slower
        handle, extents = ctypes.c_void_p(), (ctypes.c_uint * len(shape))(*shape)
        place = ctx.device_typeid, ctx.device_id
        check_call(_LIB.MXNDArrayCreateEx(extents, len(shape), *place, 0, 0, ctypes.byref(handle)))
        owner = nd.NDArray(handle)
    else:
        owner = empty(shape, ctx)
    memory.use_huge_pages(values := view(owner, shape, np.float32))
    return nd.NDArray(new_handle(owner)), values


def moved(array: nd.NDArray, ctx: mx.Context) -> nd.NDArray:
    """What `allocate` gave, once it is filled, in its context."""
    if is_host(ctx):
        return array
    with mx.autograd.pause():
        return array.copyto(ctx)


def from_numpy(values: np.ndarray, ctx: mx.Context) -> nd.NDArray:
    """A copy that keeps its dtype. `nd.array` would not, and `nd.from_numpy` aborts at exit."""
    if values.dtype == np.float32:
        array, memory = allocate(values.shape, ctx)
        memory[...] = values
        return moved(array, ctx)
    array = empty(values.shape, host_context(ctx), values.dtype)
    view(array, values.shape, values.dtype)[...] = values
    return array.as_in_context(ctx)


def like(array: nd.NDArray, values: np.ndarray) -> nd.NDArray:
    """These values in an array's context and storage. Sparse optimizers need every row present."""
    if array.stype != "row_sparse":
        return from_numpy(values, array.ctx)
    parts = values, np.arange(len(values))
    return nd.sparse.row_sparse_array(parts, values.shape, array.ctx, values.dtype)


def flavoured(array: nd.NDArray) -> nd.NDArray:
    """The array as users expect it: an `mx.np` one under `npx.set_np()`."""
    return array.as_np_ndarray() if mx.is_np_array() else array


def is_fresh(variable: nd.NDArray) -> bool:
    """Whether backward has written this variable's gradient since the flag was last cleared."""
    return bool(variable._fresh_grad)


def set_fresh(variable: nd.NDArray, fresh: bool) -> None:
    variable._fresh_grad = fresh


def new_handle(array: nd.NDArray) -> ctypes.c_void_p:
    """Another handle on the same memory, and on the same place in autograd's graph."""
    handle = ctypes.c_void_p()
    check_call(_LIB.MXShallowCopyNDArray(array.handle, ctypes.byref(handle)))
    return handle


def alias(array: nd.NDArray, held: nd.NDArray | None = None) -> nd.NDArray:
    """Another object for the same array, in the user's flavour. That is `held`, if it is given."""
    fresh = (mx.np.ndarray if mx.is_np_array() else nd.NDArray)(new_handle(array))
    if held is None:
        return fresh
    become(held, fresh)
    return held


def become(array: nd.NDArray, other: nd.NDArray) -> None:
    """Have all who hold one object see another array, which is spent."""
    array.handle, other.handle = other.handle, array.handle
