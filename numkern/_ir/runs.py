"""Work on slices of unequal lengths that follow one another along the rows of an array: *runs*."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .stages import Kernel

SHORT_RUN = 64  # entries. Runs up to this length are taken many at a time.


class RunTables(NamedTuple):
    """Where the runs lie, and how they are cut into *pieces* of about equal work that stay in the cache."""

    bounds: np.ndarray  # where each run starts, and where the last ends
    order: np.ndarray  # the runs' numbers, with each piece's short ones first and sorted by length
    firsts: np.ndarray  # where each piece starts in `order`, and where the last ends
    longest: int


class RunOperand(NamedTuple):
    """A matrix in C order, in the precision of the work. A row has all the entries, or all the runs."""

    name: str
    per_run: bool


class RunPass(NamedTuple):
    """Once through a run. Later passes may read what it makes, and the last makes the result."""

    makes: tuple[str, ...]
    backward: bool = False


class RunWork(NamedTuple):
    """One kernel on runs of known layout.

    Its arrays are the `RunTables`, then the operands. At -inf, the first operand drops an entry.
    """

    kernel: Kernel
    precision: np.dtype
    operands: tuple[RunOperand, ...]  # the result is the last
    passes: tuple[RunPass, ...]
    rows: int
    entries: int  # this and the next two are for one row
    runs: int
    pieces: int
    longest: int
