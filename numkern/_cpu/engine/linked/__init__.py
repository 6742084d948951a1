"""The kernels as routines that a user's `@njit` function calls, with no Python in between.

The planners run in Python and deal in addresses of one process, which a cached function could not keep. Here
a `Frame` writes the few instructions that check a call and list its arrays. All else is in routines that
numkern keeps in its own cache, and that the user's function calls by name.
"""

from .arrays import Extents, NdArray, differ, either
from .frames import BadIndex, BadValue, Frame, call_in_frame
from .labels import weigh_labels
from .matrices import on_one_item
from .slices import converted, copy, packed, run_sweep

__all__ = [
    "BadIndex",
    "BadValue",
    "Extents",
    "Frame",
    "NdArray",
    "call_in_frame",
    "converted",
    "copy",
    "differ",
    "either",
    "on_one_item",
    "packed",
    "run_sweep",
    "weigh_labels",
]
