"""Run a kernel's stages over arrays of any layout, a cache-sized tile at a time.

A tile is a few slices by a stretch of their length. Its *lines* are contiguous and are what vectors
run over: either each line is a slice ("along"), or it holds one entry of each slice ("across").
Operands that are not laid out that way, or have another dtype, pass through a small buffer, so each
stage is compiled once for a precision and a direction.

A *bundle* is the slices that share tiles, and a *block* is one tile of a bundle.
"""

from .groups import (
    Along,
    Entries,
    Group,
    Sum,
    accumulate,
    any_slice,
    fetch_ahead,
    fetch_all,
    highest,
    load,
    new_sum,
    padded,
    store,
    total,
)
from .kernel import Kernel, entrywise, fold, scan, slicewise, summed

__all__ = [
    "Along",
    "Entries",
    "Group",
    "Kernel",
    "Sum",
    "accumulate",
    "any_slice",
    "entrywise",
    "fetch_ahead",
    "fetch_all",
    "fold",
    "highest",
    "load",
    "new_sum",
    "padded",
    "scan",
    "slicewise",
    "store",
    "summed",
    "total",
]
