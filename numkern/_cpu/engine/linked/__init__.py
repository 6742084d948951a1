"""The kernels as routines that a user's `@njit` function calls, with no Python in between.

The planners run in Python and deal in addresses of one process, which a cached function could not keep. Here
a `Frame` writes the few instructions that check a call and list its arrays. All else is in routines that
numkern keeps in its own cache, and that the user's function calls by name.
"""

from .arrays import INDEX, Extents, NdArray, bits_of, differ, either, larger, unravelled
from .frames import BadIndex, BadValue, Frame, call_in_frame, refuse_index, shape_template
from .groups import Grouping, grouping_of, reorder
from .items import ResultUse
from .matrices import Target, on_items, result_cores, run_matrices
from .rows import run_rows, sorted_runs
from .slices import converted, copy, packed, run_sweep
from .sweeps import most_positions

__all__ = [
    "INDEX",
    "BadIndex",
    "BadValue",
    "Extents",
    "Frame",
    "Grouping",
    "NdArray",
    "ResultUse",
    "Target",
    "bits_of",
    "call_in_frame",
    "converted",
    "copy",
    "differ",
    "either",
    "grouping_of",
    "larger",
    "most_positions",
    "on_items",
    "packed",
    "refuse_index",
    "reorder",
    "result_cores",
    "run_matrices",
    "run_rows",
    "run_sweep",
    "shape_template",
    "sorted_runs",
    "unravelled",
]
