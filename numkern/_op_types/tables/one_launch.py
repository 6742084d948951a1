"""Check and look up in one launch on the CPU. That is safe for a new result, which a bad index discards."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ..._cpu.planning import SERIAL_BYTES
from ..._dispatch import Layouts
from ..._dispatch.arrays.arguments import layouts_from, layouts_key
from ..._dispatch.plans.launch import exact_plan
from ..._dispatch.plans.rows import FaultError, RowTask, plan_any_count
from ..._dispatch.plans.shortcuts import Shortcut, Values, remember
from ..._dispatch.plans.task import Shape
from ..._formulas.tables.embedding import Gather, Max, Pool
from ..._ir.placeholders import picker
from .lookups import Lookups, TableOptions, examine
from .pooling import needs_chunks


def fits_one_launch(arrays: dict[str, Any], options: TableOptions) -> bool:
    weight, indices = arrays["weight"], arrays["indices"]
    if type(weight) is not ndarray or not weight.size:
        return False
    if options.mode is None:
        return True
    return type(indices) is ndarray and (
        options.mode == "max"
        or not needs_chunks(indices.size, indices.shape[1] if indices.ndim == 2 else 0, arrays.get("offsets"))
    )


def _checking_task(lookups: Lookups, options: TableOptions) -> RowTask:
    if options.mode is None:
        return lookups.for_value(options).checking_task(Gather)
    return lookups.checking_task(Max if options.mode == "max" else Pool, mean=int(options.mode == "mean"))


def describe_checking(layouts: Layouts, *options: Any) -> RowTask:
    """Its launch raises `FaultError` at a bad index or offset."""
    return _checking_task(examine(layouts, *options), TableOptions(*options))


class OneLaunch:
    """The value's family of shortcuts. Small calls on one table share a plan, whatever their lengths."""

    def __init__(self, options: TableOptions, places: dict[str, int], general: Shortcut) -> None:
        self._options, self._names, self._pick = options, tuple(places), picker(places.values())
        self._general = general
        self._lookups: dict[Shape, Lookups] = {}  # for each table, since the checks depend on its length
        self._launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    def _plan(self, arrays: dict[str, Any]) -> tuple[Callable[..., None], Callable[[], Any], Any]:
        """The launcher, the maker of the result, and the numbers that the launcher still needs."""
        weight, indices = arrays["weight"], arrays["indices"]
        in_order = all(x.flags.c_contiguous and x.size for x in arrays.values())
        if not in_order or indices.size * weight.shape[1] * weight.itemsize >= SERIAL_BYTES:
            exact, (make,) = exact_plan(describe_checking, self._options, arrays)
            return exact, make, ()
        if (like := self._lookups.get(weight.shape)) is None:
            like = examine(layouts_from((), layouts_key(arrays)), *self._options)
            remember(self._lookups, weight.shape, like)
        bags = None if like.bags is None else len(arrays.get("offsets", indices))
        task = _checking_task(
            Lookups(indices.shape, like.table, like.dtype, like.padding, bags), self._options
        )
        if (launch := self._launchers.get(key := (task.kernel, task.n.columns))) is None:
            launch = self._launchers[key] = plan_any_count(task, layouts_from((), layouts_key(arrays)))
        return launch, partial(np.empty, task.results[0].shape, like.dtype), task.n

    def __call__(self, values: Values, extents: Shape) -> Shortcut:
        pick, names, general, options = self._pick, self._names, self._general, self._options
        arrays = dict(zip(names, pick(values), strict=True))
        # Whether long input fits may depend on its offsets' values, so there each call is asked.
        always_fits = fits_one_launch(arrays | {"offsets": None}, options)
        if not always_fits and not ("offsets" in arrays and arrays["weight"].size):
            return general
        launch, make, numbers = self._plan(arrays)

        def shortcut(values: Values) -> Any:
            given = pick(values)
            if not (always_fits or fits_one_launch(dict(zip(names, given, strict=True)), options)):
                return general(values)
            try:
                launch((*given, result := make()), *numbers)
            except FaultError:
                result = None
            return general(values) if result is None else result

        return shortcut
