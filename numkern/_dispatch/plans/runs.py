"""Call a kernel on consecutive runs along the last axis of arrays on the CPU."""

from __future__ import annotations

import functools
import math

import numpy as np

from ..._cpu import planning
from ..._ir.runs import SHORT_RUN, RunOperand, RunPass, RunTables, RunWork
from ..._ir.stages import Kernel
from ..arrays.arguments import PLANS_KEPT
from .recording import constant, launched

_PIECE_ENTRIES = 2**13  # a thread takes about this many at a time
_LONGEST = 2**16  # a run stays on one thread, so a longer one would keep the others waiting

_plan = functools.lru_cache(PLANS_KEPT)(planning.plan_runs)


def runs_of(lengths: np.ndarray) -> RunTables | None:
    """None if they cannot be shared out evenly."""
    if not 0 < (longest := int(lengths.max(initial=0))) <= _LONGEST:
        return None
    bounds, numbers = np.concatenate([[0], np.cumsum(lengths)]), np.arange(len(lengths))
    pieces = (bounds[:-1] + numbers) // _PIECE_ENTRIES  # an empty run is work too
    classes = pieces * (SHORT_RUN + 2) + np.minimum(lengths, SHORT_RUN + 1)
    order = np.sort(classes * len(lengths) + numbers) % len(lengths)
    return RunTables(bounds, order, np.searchsorted(pieces, np.arange(pieces[-1] + 2)), longest)


def fill(
    kernel: Kernel, passes: tuple[RunPass, ...], runs: RunTables, operands: dict[RunOperand, np.ndarray]
) -> None:
    """The last operand, from the others. All are in C order and of one dtype, and their shapes must fit."""
    *_, result = arrays = tuple(operands.values())
    *tables, longest = runs
    sizes = math.prod(result.shape[:-1]), int(runs.bounds[-1]), len(runs.order), len(runs.firsts) - 1
    launch = _plan(RunWork(kernel, result.dtype, tuple(operands), passes, *sizes, longest))
    launch(arrays := (*map(constant, tables), *arrays))
    launched(launch, arrays)
