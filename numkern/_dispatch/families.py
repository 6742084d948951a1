"""Plan a task on slices for all plain calls of one pattern. `shortcuts.py` says what those are."""

from __future__ import annotations

import itertools
import math
import operator
import struct
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from .._cpu.planning import plan_any_size
from .._ir.blanks import Blank
from .._ir.slices import Launcher
from .arguments import layouts_from, layouts_key
from .launch import exact_plan
from .lowering import lower
from .shortcuts import Family, Shortcut, Values, like, picker
from .task import Shape, Task

Makers = list[Callable[[], Any]]
_SHARE = Blank(0, 2)  # it follows the number and the length of the slices
_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")


class Plans:
    """Of the task `describe(layouts, *options)`, learnt from the `arrays` of one call and its `extents`.

    Only the constant `share` of a mean may depend on the extents.
    """

    def __init__(
        self,
        describe: Callable[..., Task],
        options: tuple[Hashable, ...],
        arrays: dict[str, Any],
        extents: Shape,
    ) -> None:
        self.exact = partial(exact_plan, describe, options)
        task = describe(layouts := layouts_from((), layouts_key(arrays)), *options)
        constants = dict(task.constants) | ({"share": _SHARE} if task.averaged else {})
        work, self.inputs, results = lower(task._replace(constants=tuple(constants.items())), layouts)
        self.results = [(like(each.shape, extents), each.dtype) for each in results]
        in_order = all(array.flags.c_contiguous for array in arrays.values())
        self._launcher_for = plan_any_size(work) if in_order else None
        if self._launcher_for:  # then the slices run along the last axes
            lengths = list(itertools.accumulate(reversed(task.shape), operator.mul))
            split = len(task.shape) - 1 - lengths.index(work.axes[0].extent)
            self._kept, self._reduced = like(task.shape[:split], extents), like(task.shape[split:], extents)
            self._averaged = like((task.shape[k] for k in task.averaged), extents) if task.averaged else None

    def at(self, extents: Shape) -> tuple[Launcher, Makers] | None:
        """The launcher and the makers of its results, or None if these extents need an `exact` plan."""
        if self._launcher_for is None:
            return None
        slices, length = math.prod(self._kept(extents)), math.prod(self._reduced(extents))
        if (launch := self._launcher_for(slices, length)) is None:
            return None
        share = _BITS.unpack(_FLOAT.pack(1 / math.prod(self._averaged(extents)))) if self._averaged else ()
        makers: Makers = [partial(np.empty, shape(extents), dtype) for shape, dtype in self.results]
        return partial(launch, slices, length, *share), makers


def value_family(plans: Plans, places: dict[str, int]) -> Family:
    """What `dispatch` does for a task with one result. Its arrays have `places` among the values."""
    pick = picker(places[name] for name in plans.inputs)

    def family(values: Values, extents: Shape) -> Shortcut:
        launch, (make,) = plans.at(extents) or plans.exact({name: values[k] for name, k in places.items()})

        def shortcut(values: Values) -> Any:
            launch((*pick(values), result := make()))
            return result if result.ndim else result[()]

        return shortcut

    return family
