"""The ops and their derivatives inside users' `@njit` code."""

from . import gaussians  # noqa: F401
from .linearization import declare_linearize
from .ops import declare_ops
from .unsupported import declare_unsupported


def overload_all() -> None:
    """Tell Numba of every op that has been declared."""
    declare_ops()
    declare_linearize()
    declare_unsupported()
