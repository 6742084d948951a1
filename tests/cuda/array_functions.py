"""All that code for either device may do with an array, and so all that the emulated one does.

NumPy's functions hand a CuPy array on to CuPy's function of the same name, which does not always behave
alike. So before you add a function or an argument, read CuPy's source for it. Each lambda only states the
arguments that have been checked in that way, against CuPy 14.

Left out on purpose:
- `shape=` of the `*_like` functions, because CuPy takes `()` for None. Use `devices.filled`.
- `initial=` and `where=` of the reductions, and a ufunc's methods and options.
"""

import numpy as np

FUNCTIONS = {
    np.argsort: lambda a, axis: None,
    np.broadcast_to: lambda array, shape: None,  # CuPy takes no plain integer for the shape
    np.concatenate: lambda arrays, /, axis=0, *, dtype=None: None,
    np.diag: lambda v: None,
    np.diagonal: lambda a, offset, axis1, axis2: None,
    np.einsum: lambda subscripts, first, second, /: None,
    np.full_like: lambda a, fill_value: None,
    np.linalg.qr: lambda a, mode: None,
    np.moveaxis: lambda a, source, destination: None,
    np.stack: lambda arrays, axis=0, /: None,
    np.swapaxes: lambda a, axis1, axis2: None,
    np.take: lambda a, indices, axis: None,  # CuPy wraps an index that is out of range
    np.tril: lambda m, k=0: None,
    np.triu: lambda m, k=0: None,
    np.where: lambda condition, x, y, /: None,
    np.zeros_like: lambda a, /: None,
}

METHODS = {
    "__getitem__": lambda self, index: None,  # CuPy wraps an array's index that is out of range
    "__setitem__": lambda self, index, value: None,
    "all": lambda self, axis=None, *, keepdims=False: None,
    "any": lambda self, axis=None, *, keepdims=False: None,
    "astype": lambda self, dtype, *, order="K", copy=True: None,
    "copy": lambda self, *, order="C": None,
    "max": lambda self, axis=None, *, keepdims=False: None,
    "min": lambda self, axis=None, *, keepdims=False: None,
    "reshape": lambda self, *shape: None,
    "sum": lambda self, axis=None, dtype=None, *, keepdims=False: None,
    "swapaxes": lambda self, axis1, axis2: None,
    "transpose": lambda self, *axes: None,
}

# Most of these are reached through Python's operators.
UFUNCS = {
    *(np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute, np.matmul),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.bitwise_and, np.bitwise_or, np.invert, np.isfinite, np.isinf, np.isnan),
    *(np.maximum, np.minimum, np.sqrt, np.exp, np.log, np.frexp, np.ldexp),
}

# These only move bits, or go to cuBLAS. CuPy compiles the rest with float32 subnormals flushed to zero.
KEEP_SUBNORMALS = {"__getitem__", "__setitem__", "copy", "reshape", "transpose", "broadcast_to", "diag"}
KEEP_SUBNORMALS |= {"diagonal", "moveaxis", "swapaxes", "tril", "triu", "where", "matmul", "argsort", "take"}
