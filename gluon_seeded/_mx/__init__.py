"""Every use of MXNet's private API, and every workaround for its faults, each with its reason."""

import numpy as np

# MXNet reads `np.bool` as it loads. NumPy 1.26, the only one for Python 3.12, has dropped it.
if np.lib.NumpyVersion(np.__version__) >= "1.24.0":
    vars(np).setdefault("bool", bool)

import mxnet  # noqa: F401
