"""Sort the entries of a lookup into runs that hit one row. The sort and a running sum are the library's."""

from __future__ import annotations

from typing import Any

import numpy as np

from numkern._formulas.tables.indices import Sort
from numkern._ir.rows import PADDING, Numbers, RowKernel, RowWork
from numkern._ir.slices import Launcher
from numkern._lanes import select
from numkern._lanes.statements import Variable, when

from ..engine.rows import plan_rows


class FlagRuns(RowKernel):
    """1 where a run starts in the sorted order."""

    ids: Numbers
    order: Numbers
    flags: Numbers

    def run(self) -> None:
        for k in self.thread.items():
            before = Variable(k.like(PADDING))
            with when(k > 0):
                before.value = self.ids.integer(self.order.integer(k - 1))
            row = self.ids.integer(self.order.integer(k))
            self.flags.set_integer(k, select(row.equals(before.value), 0, k.like(1)))


class ListRuns(Sort):
    sorted: Numbers
    begun: Numbers  # the running sum of the flags

    def run(self) -> None:
        for k in self.thread.items():
            run, position = Variable(k.like(0)), self.sorted.integer(k)
            with when(k > 0):
                run.value = self.begun.integer(k - 1)
            with when(self.begun.integer(k) > run.value):
                self.starts.set_integer(run.value, k)
                self.targets.set_integer(run.value, self.ids.integer(position))
            with when(k.equals(self.n.entries - 1)):
                self.found.set_integer(k.like(0), self.begun.integer(k))
            self.order.set_integer(k, position)


def plan_sort(work: RowWork, gpu: Any) -> Launcher:
    def step(kernel: type[RowKernel], *added: str, kept: int | None) -> Launcher:
        operands = *(work.operands[0]._replace(name=name) for name in added), *work.operands[:kept]
        return plan_rows(work._replace(kernel=kernel, operands=operands), gpu)

    flag, finish = step(FlagRuns, "order", "flags", kept=1), step(ListRuns, "sorted", "begun", kept=None)

    def launch(arrays: tuple[Any, ...]) -> None:
        order, flags = gpu.argsort(arrays[0]), gpu.scratch(work.n.entries, np.dtype(np.int64))
        flag((order, flags, arrays[0]))
        finish((order, gpu.cumsum(flags), *arrays))

    return launch
