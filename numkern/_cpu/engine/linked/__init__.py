"""The kernels as code that is linked into a user's `@njit` function.

The planner in `tiles` runs in Python and deals in addresses of one process, which a cached function could
not keep. Here the same stages are fused into *sweeps* over whole slices, and are called by name.
"""

from .calls import Plan, extents, launcher
from .driver import ANY_AXIS, BOTH_AXES
from .matrices import on_one_item
from .sweeps import Sweep

__all__ = ["ANY_AXIS", "BOTH_AXES", "Plan", "Sweep", "extents", "launcher", "on_one_item"]
