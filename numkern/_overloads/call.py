"""The checks on a call in `@njit` code: of its types while it compiles, and of its shapes when it runs."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numpy.exceptions import AxisError

from .._cpu.engine.linked import ANY_AXIS, BOTH_AXES, Plan, extents, launcher
from .._dispatch import Layout
from .._dispatch.dtypes import promote
from .._runtime.numba_internals import as_dtype

_REAL = types.Boolean | types.Integer | types.Float
_jit = functools.partial(numba.njit, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)

# A result's shape, by its own dimensions, the input's, and whether it is a reduction.
_SHAPES = {
    (0, 1, True): lambda rows, columns, axis: (),
    (0, 2, True): lambda rows, columns, axis: (),
    (1, 1, True): lambda rows, columns, axis: (1,),
    (1, 2, True): lambda rows, columns, axis: (rows if axis == 1 else columns,),
    (2, 2, True): lambda rows, columns, axis: (rows if axis == 1 else 1, columns if axis == 0 else 1),
    (1, 1, False): lambda rows, columns, axis: (columns,),
    (2, 2, False): lambda rows, columns, axis: (rows, columns),
}


def _known(option: Any) -> Any:
    """An option's value if it is known while compiling, and otherwise its type."""
    if isinstance(option, types.Literal):
        return option.literal_value
    if isinstance(option, types.Omitted):
        return option.value
    return None if isinstance(option, types.NoneType) else option


@functools.cache
def _planner(
    names: tuple[str, ...], dtype: np.dtype, form: tuple[int, int, bool], no_axis: int, has_out: bool
) -> Any:
    """A function `(inputs, axis, out)` for `@njit` code, which checks them and gives a `Plan`."""
    result_ndim, ndim, _ = form
    shape_of = numba.njit(inline="always")(_SHAPES[form])
    several = len(names) > 1
    mismatch = f"the shapes of {' and '.join(names)} do not broadcast together"

    def given(shape: tuple[int, ...], out: Any) -> Any:
        if out.shape != shape:
            raise ValueError("out does not have the result's shape")
        return out

    def new(shape: tuple[int, ...], out: None) -> Any:
        return np.empty(shape, dtype)

    def number(shape: tuple[int, ...], out: None) -> None:
        return None

    result_of = numba.njit(inline="always")(given if has_out else new if result_ndim else number)

    def plan(inputs: tuple[Any, ...], axis: int | None, out: Any) -> Plan:
        rows, columns = extents(inputs)
        # Where nothing can raise, Numba drops the reference counts, which cost as much as a short row.
        if several and (rows < 0 or columns < 0):
            raise ValueError(mismatch)
        chosen = no_axis
        if axis is not None:
            if axis < -ndim or axis >= ndim:
                raise AxisError(axis, ndim)
            chosen = 1 if ndim == 1 else numba.int64(axis) & 1
        return Plan(result_of(shape_of(rows, columns, chosen), out), rows, columns, chosen)

    return _jit(plan)


class Call:
    """The types that an op was called with. An optional input that is None is left out."""

    def __init__(self, op: str, inputs: dict[str, Any], axis: Any, out: Any) -> None:
        self._op, self._out = op, _known(out)
        self.inputs = {name: kind for name, kind in inputs.items() if name != "b" or _known(kind) is not None}
        layouts = [self._layout(name, kind) for name, kind in self.inputs.items()]
        self.ndim = max(len(layout.shape) for layout in layouts)
        if not self.ndim:
            raise self.error(f"{' or '.join(self.inputs)} must be an array of 1 or 2 dimensions")
        self._dtype, self.has_axis = promote(layouts), _known(axis) is not None
        if self.has_axis and not isinstance(types.unliteral(axis), types.Integer):
            raise self.error(f"axis must be None or one integer, not {axis}")

    def error(self, message: str) -> Exception:
        error: Exception = TypingError(f"numkern.{self._op} in @njit code: {message}")
        return error

    def _layout(self, name: str, kind: Any) -> Layout:
        """A number leaves the precision to the arrays, as a Python number does."""
        if isinstance(kind, _REAL):
            return Layout((), (), as_dtype(types.unliteral(kind)), weak=True)
        if not (isinstance(kind, types.Array) and kind.ndim <= 2 and isinstance(kind.dtype, _REAL)):
            raise self.error(f"{name} must be a real array of 1 or 2 dimensions, not {kind}")
        return Layout((1,) * kind.ndim, (0,) * kind.ndim, as_dtype(kind.dtype))

    def refuse(self, name: str, option: Any, default: Any) -> None:
        if _known(option) is not default:
            raise self.error(f"{name} is not supported")

    def choice(self, name: str, option: Any, allowed: tuple[Any, ...] = (False, True)) -> Any:
        """The value of an option that selects the code."""
        if (value := _known(option)) not in allowed:
            raise self.error(
                f"{name} must be a constant, one of {', '.join(map(repr, allowed))}, not {value!r}"
            )
        return value

    def check_flags(self, **flags: Any) -> None:
        for name, flag in flags.items():
            if not isinstance(_known(flag), int | types.Boolean | types.Integer):
                raise self.error(f"{name} must be True or False, not {flag}")

    def _check_out(self, ndim: int) -> None:
        out = self._out
        if not (
            isinstance(out, types.Array)
            and out.mutable
            and (out.ndim, out.dtype) == (ndim, numba.from_dtype(self._dtype))
        ):
            raise self.error(f"out must be a writable {ndim}-D array of {self._dtype}, not {out}")

    def _functions(
        self, body: str, ndim: int, reduces: bool, no_axis: int, scanning: bool
    ) -> tuple[Any, Any]:
        if has_out := self._out is not None:
            self._check_out(ndim)
        form, no_axis = (ndim, self.ndim, reduces), no_axis if self.ndim == 2 else 1
        plan = _planner(tuple(self.inputs), self._dtype, form, no_axis, has_out)
        return plan, launcher(body, self._dtype, self.ndim, self.ndim == 2 or has_out or scanning)

    def reduction(self, body: str, keepdims: bool) -> tuple[Any, Any]:
        """The functions that plan and launch a `body` with one result for each slice."""
        ndim = self.ndim if keepdims else self.ndim - 1 if self.has_axis else 0
        return self._functions(body, ndim, True, BOTH_AXES, False)

    def entrywise(self, body: str, sliced: bool = True, scanning: bool = False) -> tuple[Any, Any]:
        """The same, with one for each entry."""
        return self._functions(body, self.ndim, False, BOTH_AXES if sliced else ANY_AXIS, scanning)
