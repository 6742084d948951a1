"""Unbatched full and diagonal Gaussians inside `@njit` code, on the formulas that batches use.

Importing these modules registers them with Numba.
"""

from . import algebra, building, reading

__all__ = ["algebra", "building", "reading"]
