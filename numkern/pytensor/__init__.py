"""numkern's array ops for PyTensor's symbolic tensors, and so for PyMC, under the same names."""

import typing as _typing

try:
    from . import _numba  # noqa: F401
    from ._op import FUNCTIONS as _FUNCTIONS
except (ImportError, AttributeError) as _error:
    raise ImportError(
        f"numkern.pytensor needs PyTensor 3, which numkern's pytensor extra installs ({_error})"
    ) from _error
from .._op_types.groups import Groups

globals().update(_FUNCTIONS)

__all__ = ["Groups", *_FUNCTIONS]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
