"""The kernels in NumPy: the definition of the C ones, and the fallback without a compiler."""

from .columns import (
    accumulate,
    adam,
    adam_step,
    add_gaps,
    commit,
    narrow,
    tally,
    tracked_values,
    widen,
)
from .compression import compress, expand
from .elements import gate, passed, peaks, read_file, transpose
from .entries import fill, take_rows
from .norms import batch_norm, batch_norm_backward, layer_norm, layer_norm_backward, normalize
from .products import in_bands, matmul, outer, sampled, sparse_matmul, tiles
from .recurrent import lstm, lstm_backward, lstm_run, lstm_run_back, sigmoid
from .windows import depthwise, depthwise_backward, max_pool, unpool

__all__ = [
    "accumulate",
    "adam",
    "adam_step",
    "add_gaps",
    "batch_norm",
    "batch_norm_backward",
    "commit",
    "compress",
    "depthwise",
    "depthwise_backward",
    "expand",
    "fill",
    "gate",
    "in_bands",
    "layer_norm",
    "layer_norm_backward",
    "lstm",
    "lstm_backward",
    "lstm_run",
    "lstm_run_back",
    "matmul",
    "max_pool",
    "narrow",
    "normalize",
    "outer",
    "passed",
    "peaks",
    "read_file",
    "sampled",
    "sigmoid",
    "sparse_matmul",
    "take_rows",
    "tally",
    "tiles",
    "tracked_values",
    "transpose",
    "unpool",
    "widen",
]
