"""Plan a task on slices for all plain calls of one pattern. `shortcuts.py` says what those are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from ..._ir.placeholders import picker
from ..._ir.slices import Launcher
from ..arrays.arguments import layouts_from, layouts_key
from .launch import exact_plan, named_picker
from .patterns import Maker, PatternPlan
from .shortcuts import Family, Shortcut, Values, like
from .task import Shape, Task


class Plans:
    """Plans of the task `describe(layouts, *options)`, learnt from one call's `arrays` and `extents`.

    Of its constants, only the `share` of a mean may depend on the extents.
    """

    def __init__(
        self,
        describe: Callable[..., Task],
        options: tuple[Hashable, ...],
        arrays: dict[str, Any],
        extents: Shape,
    ) -> None:
        self._exact = partial(exact_plan, describe, options)
        task = describe(layouts := layouts_from((), layouts_key(arrays)), *options)
        self._small = PatternPlan(task, layouts, extents)
        self.inputs, self.in_place = self._small.inputs, task.in_place
        self.pick, self._constants = named_picker(self.inputs), dict(task.constants)
        self._averaged = like((task.shape[k] for k in task.averaged), extents) if task.averaged else None

    def at(self, arrays: dict[str, Any], extents: Shape) -> tuple[Launcher, list[Maker]]:
        """For another call, the launcher and the makers of its results apart from `out`."""
        constants = self._constants
        if self._averaged and (count := math.prod(self._averaged(extents))):
            constants = constants | {"share": 1 / count}
        return self._small.at(arrays, extents, constants.values()) or self._exact(arrays)


def value_family(plans: Plans, places: dict[str, int], general: Shortcut) -> Family:
    """What `dispatch` does. The arrays have `places` among the values, and `general` takes any call."""
    pick, out_place = picker(places[name] for name in plans.inputs), places.get("out", -1)

    def family(values: Values, extents: Shape) -> Shortcut:
        launch, makers = plans.at({name: values[k] for name, k in places.items()}, extents)
        make: Maker = makers[0] if makers else tuple

        def to_one(values: Values) -> Any:
            launch(pick(values) + (result := make(),))  # noqa: RUF005 (unpacking would build a list first)
            return result if result.ndim else result[()]

        def to_several(values: Values) -> Any:
            launch((*pick(values), *(results := [make() for make in makers])))
            return tuple([result if result.ndim else result[()] for result in results])

        def to_out(values: Values) -> Any:
            inputs, out = pick(values), values[out_place]
            if not out.flags.writeable or makers:
                return general(values)
            for array in inputs:
                if not (plans.in_place and array is out) and np.may_share_memory(array, out):
                    return general(values)
            launch((*inputs, out))
            return out

        return to_out if "out" in places else to_one if len(makers) == 1 else to_several

    return family
