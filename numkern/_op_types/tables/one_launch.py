"""A new array on the CPU is dropped if an index is bad, so one launch can both check and look up."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._cpu.planning import SERIAL_BYTES
from ..._dispatch import Layouts, dispatch
from ..._dispatch.arrays.arguments import layouts_from, layouts_key
from ..._dispatch.plans.launch import exact_plan
from ..._dispatch.plans.rows import RowTask, plan_any_count
from ..._dispatch.plans.shortcuts import Family, Shortcut, Values, remember, with_shortcuts
from ..._dispatch.plans.task import Shape
from ..._ir.blanks import picker
from .lookups import SAMPLE, Lookups

_ARRAYS = "weight", "indices", "offsets", SAMPLE


def one_launch(examine: Callable[..., Lookups], task_of: Callable[..., RowTask]) -> Callable[..., Any]:
    """The function `(weight, indices, offsets, per_sample_weights, *options)`, which may raise `FaultError`.

    It runs `task_of(examine(layouts, *options), *options)`.
    """

    def describe(layouts: Layouts, *options: Any) -> RowTask:
        return task_of(examine(layouts, *options), *options)

    def call(*values: Any) -> Any:
        given = dict(zip(_ARRAYS, values, strict=False))
        return dispatch(describe, values[len(_ARRAYS) :], given, _ARRAYS[:2], None)

    def family_of(*values: Any) -> Family | None:
        places = {name: k for k, name in enumerate(_ARRAYS) if values[k] is not None}
        if any(type(values[k]) is not np.ndarray or values[k].dtype.hasobject for k in places.values()):
            return None
        return _Family(examine, task_of, describe, places, values)

    return with_shortcuts(call, family_of)


class _Family:
    """Small calls on one table share a plan, whatever their numbers of indices and bags."""

    def __init__(
        self,
        examine: Callable[..., Lookups],
        task_of: Callable[..., RowTask],
        describe: Callable[..., RowTask],
        places: dict[str, int],
        values: Values,
    ) -> None:
        self._examine, self._task_of, self._describe = examine, task_of, describe
        self._names, self._pick, self._options = (
            tuple(places),
            picker(places.values()),
            values[len(_ARRAYS) :],
        )
        self._in_order = all(x.flags.c_contiguous and x.size for x in self._pick(values))
        self._lookups: dict[Shape, Lookups] = {}  # for each table, since the checks depend on its length
        self._launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    def _arrays(self, values: Values) -> dict[str, Any]:
        return dict(zip(self._names, self._pick(values), strict=True))

    def _layouts(self, values: Values) -> Layouts:
        return layouts_from((), layouts_key(self._arrays(values)))

    def _shared_plan(self, values: Values) -> tuple[Callable[..., None], Callable[[], Any], Any] | None:
        weight, indices, offsets = values[:3]
        if not self._in_order or indices.size * weight.shape[1] * weight.itemsize >= SERIAL_BYTES:
            return None
        if (like := self._lookups.get(weight.shape)) is None:
            remember(
                self._lookups, weight.shape, like := self._examine(self._layouts(values), *self._options)
            )
        bags = None if like.bags is None else len(indices if offsets is None else offsets)
        task = self._task_of(
            Lookups(indices.shape, like.table, like.dtype, like.padding, bags), *self._options
        )
        if (launch := self._launchers.get(key := (task.kernel, task.n.columns))) is None:
            launch = self._launchers[key] = plan_any_count(task, self._layouts(values))
        return launch, partial(np.empty, task.results[0].shape, like.dtype), task.n

    def __call__(self, values: Values, extents: Shape) -> Shortcut:
        launch: Callable[..., None]
        if shared := self._shared_plan(values):
            launch, make, numbers = shared
        else:
            (launch, (make,)), numbers = exact_plan(self._describe, self._options, self._arrays(values)), ()
        pick = self._pick

        def shortcut(values: Values) -> Any:
            launch((*pick(values), result := make()), *numbers)
            return result

        return shortcut
