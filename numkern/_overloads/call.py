"""The checks on a call in `@njit` code: of its types while it compiles, and of its shapes when it runs."""

from __future__ import annotations

import functools
import math
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numpy.exceptions import AxisError

from .._cpu.engine.linked import ANY_AXIS, BOTH_AXES, Plan, Sweep, extents, launcher
from .._dispatch import Layout
from .._op_types.options import Number
from .._op_types.slices.op import SliceOp
from .._runtime.numba_internals import as_dtype

_REAL = types.Boolean | types.Integer | types.Float
_FLAGS = "reverse", "exclusive"
jit = functools.partial(numba.njit, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)

# A result's shape, by its own dimensions, the input's, and whether it is a reduction.
_SHAPES = {
    (0, 0, False): lambda rows, columns, axis: (),
    (0, 1, True): lambda rows, columns, axis: (),
    (0, 2, True): lambda rows, columns, axis: (),
    (1, 1, True): lambda rows, columns, axis: (1,),
    (1, 2, True): lambda rows, columns, axis: (rows if axis == 1 else columns,),
    (2, 2, True): lambda rows, columns, axis: (rows if axis == 1 else 1, columns if axis == 0 else 1),
    (1, 1, False): lambda rows, columns, axis: (columns,),
    (2, 2, False): lambda rows, columns, axis: (rows, columns),
}


def known(option: Any) -> Any:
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
    masked = "where" in names  # it comes last, and must not widen the others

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
        if several and (rows < 0 or columns < 0 or (masked and extents(inputs[:-1]) != (rows, columns))):
            raise ValueError(mismatch)
        chosen = no_axis
        if axis is not None:
            if axis < -ndim or axis >= ndim:
                raise AxisError(axis, ndim)
            chosen = 1 if ndim == 1 else numba.int64(axis) & 1
        return Plan(result_of(shape_of(rows, columns, chosen), out), rows, columns, chosen)

    return jit(plan)


@functools.cache
def derived(number: Number, precision: np.dtype) -> Any:
    derive, tiny, message = (
        jit(number.derive),
        float(np.finfo(precision).tiny),
        f"{number.option} must be {number.requirement}",
    )

    def checked(option: float) -> float:
        constant: float = derive(float(option), tiny)
        if math.isnan(constant):
            raise ValueError(message)
        return constant

    return jit(checked)


@functools.cache
def _mean_constants(over_slice: bool, first_axis: int | None) -> Any:
    """From a `Plan`, the constants `share` and `mean_of_nothing`."""
    by_rows, by_columns = first_axis == 0, first_axis == 1

    def constants(plan: Plan) -> tuple[float, float]:
        count = plan.rows if by_rows or (over_slice and plan.axis != 1) else 1
        count *= plan.columns if by_columns or (over_slice and plan.axis != 0) else 1
        return (1 / count, 0.0) if count else (1.0, math.nan)

    return jit(constants)


class Call:
    """The types that an op was called with. It checks them as the op does, on stand-ins for the values."""

    def __init__(self, op: SliceOp, given: dict[str, Any]) -> None:
        self._op, self._out = op, given.pop("out")
        present = (name for name in op.operands if name in op.required or known(given[name]) is not None)
        layouts = {name: self._layout(name, given[name]) for name in present}
        self.ndim = max(len(layout.shape) for layout in layouts.values())
        if known(given.get("groups")) is not None:
            raise self._error("groups is not supported: loop over the groups, and call the op on each")
        if not self.ndim and "axis" in given:
            raise self._error(f"{' or '.join(layouts)} must be an array of 1 or 2 dimensions")
        self._has_axis = known(given.get("axis")) is not None
        stand_ins = {name: self._stand_in(name, kind) for name, kind in given.items()}
        try:
            self.options = op.bind(**stand_ins)[1]
            self.slicing = op.examine(layouts, *self.options)
        except (TypeError, ValueError) as error:
            raise self._error(str(error)) from None
        if len(self.slicing.results) > 1:
            raise self._error("return_sign is not supported")

    def _error(self, message: str) -> Exception:
        error: Exception = TypingError(f"numkern.{self._op.name} in @njit code: {message}")
        return error

    def _layout(self, name: str, kind: Any) -> Layout:
        """A number leaves the precision to the arrays, as a Python number does."""
        if isinstance(kind, _REAL):
            return Layout((), (), as_dtype(types.unliteral(kind)), weak=True)
        if not (isinstance(kind, types.Array) and kind.ndim <= 2 and isinstance(kind.dtype, _REAL)):
            raise self._error(f"{name} must be a real array of 1 or 2 dimensions, not {kind}")
        return Layout((1,) * kind.ndim, (0,) * kind.ndim, as_dtype(kind.dtype))

    def _stand_in(self, name: str, kind: Any) -> Any:
        """Options that may vary at run time are checked by their type. The others select the code."""
        value = known(kind)
        if name in self._op.operands or value is None:
            return value
        if name == "axis":
            allowed, wanted, stand_in = int | types.Integer, "None or one integer", -1
        elif name in _FLAGS:
            allowed, wanted, stand_in = int | types.Boolean | types.Integer, "True or False", False
        elif any(name == number.option for number in self._op.numbers):
            allowed, wanted, stand_in = (
                int | float | _REAL,
                "a number",
                self._op.signature.parameters[name].default,
            )
        elif isinstance(value, types.Type):
            raise self._error(f"{name} must be a constant, not {kind}")
        else:
            return value
        if not isinstance(value, allowed) or (name == "axis" and isinstance(value, bool)):
            raise self._error(f"{name} must be {wanted}, not {kind}")
        return stand_in

    def _check_out(self, ndim: int) -> None:
        out, dtype = self._out, self.slicing.value_dtype
        if not (
            isinstance(out, types.Array)
            and out.mutable
            and (out.ndim, out.dtype) == (ndim, numba.from_dtype(dtype))
        ):
            raise self._error(f"out must be a writable {ndim}-D array of {dtype}, not {out}")

    def body(self) -> tuple[list[str], dict[str, Any]]:
        """Lines of `@njit` code in the op's own parameters, and the functions that they call."""
        op, slicing, has_out = self._op, self.slicing, known(self._out) is not None
        arguments, operands = zip(*slicing.operands, strict=True)
        if has_out:
            self._check_out(len(slicing.value_shape))
        no_axis = 1 if self.ndim < 2 else BOTH_AXES if slicing.axes else ANY_AXIS
        form = len(slicing.value_shape), self.ndim, slicing.reduces
        functions = {"plan": _planner(arguments, slicing.dtype, form, no_axis, has_out)}
        names, values = [number.constant for number in op.numbers], []
        for number in op.numbers:
            functions[f"derive_{number.option}"] = derived(number, slicing.precision)
            values.append(f"derive_{number.option}({number.option})")
        if (averaged := slicing.averaged) is not None:
            over_slice = averaged == slicing.axes and slicing.reduces
            functions["mean"] = _mean_constants(
                over_slice, None if over_slice or not averaged else 2 - self.ndim
            )
            names += ["share", "mean_of_nothing"][: 1 + slicing.reduces]
            values += ["mean(checked)[0]", "mean(checked)[1]"][: 1 + slicing.reduces]
        driven = self.ndim == 2 or has_out or slicing.scan is not None
        sweep = Sweep(slicing.kernel, operands, tuple(names), slicing.reduces)
        functions["launch"] = launcher(sweep, slicing.dtype, self.ndim, driven)
        flags = [f"bool({name})" if slicing.scan else "False" for name in _FLAGS]
        return [
            f"checked = plan(({', '.join(arguments)},), {'axis' if self._has_axis else None}, out)",
            f"return launch(({', '.join([*arguments, *values])},), checked, {', '.join(flags)})",
        ], functions
