"""A call of an op in `@njit` code: what is checked while it compiles, and what each kind of op must write."""

from __future__ import annotations

import abc
import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from .._cpu.engine.linked import Extents, Frame, NdArray
from .._dispatch import Layout, Layouts
from .._dispatch.arrays.dtypes import floating
from .._lanes import Mask
from .._lanes.values import Word
from .._op_types.op import Op
from .._op_types.options import NumberOption, as_axes, as_flag, as_integer, as_integer_or_none
from .._runtime.numba_internals import as_dtype

REAL = types.Boolean | types.Integer | types.Float
jit = functools.partial(numba.njit, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)

Arrays = dict[str, NdArray]


def known(option: Any) -> Any:
    """An option's value if it is known while compiling, and otherwise its type."""
    if isinstance(option, types.BaseAnonymousTuple):
        items = tuple(map(known, option))
        return option if any(isinstance(item, types.Type) for item in items) else items
    if isinstance(option, types.Literal):
        return option.literal_value
    if isinstance(option, types.Omitted):
        return option.value
    return None if isinstance(option, types.NoneType) else option


def refusal(name: str, message: str) -> Exception:
    return TypingError(f"numkern.{name} in @njit code: {message}")


class ResultType(NamedTuple):
    dtype: np.dtype
    ndim: int

    @property
    def array_type(self) -> Any:
        return types.Array(numba.from_dtype(self.dtype), self.ndim, "C")

    @property
    def type(self) -> Any:
        """Without `out`, a result of no dimensions is a number."""
        return self.array_type if self.ndim else numba.from_dtype(self.dtype)


class TypedCall(abc.ABC):
    """An op with the types of its arguments. It checks them as the op does, on stand-ins for the values."""

    varying_flags: tuple[str, ...] = ()  # the others choose which code is compiled
    results: list[ResultType]
    differentiable: tuple[str, ...]

    def __init__(self, op: Op, kinds: dict[str, Any], tolerant: bool) -> None:
        self.op, self.kinds, self.tolerant, self.differentiable = op, kinds, tolerant, op.differentiable
        given = [name for name in op.arrays if name in op.required or self.has(name)]
        self.layouts = {name: self.layout(name, kinds[name]) for name in given}
        try:
            self.options: dict[str, Any] = {
                name: check(name, self._stand_in(name)) for name, check in op.options.items()
            }
            self.examine(self.layouts)
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from None

    @abc.abstractmethod
    def examine(self, layouts: Layouts) -> None:
        """Set `results`, and raise what the op would. Every extent in the `layouts` is 1."""

    @abc.abstractmethod
    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter: ...

    def error(self, message: str) -> Exception:
        return refusal(self.op.name, message)

    def has(self, name: str) -> bool:
        return known(self.kinds.get(name)) is not None

    def layout(self, name: str, kind: Any) -> Layout:
        """A number leaves the precision to the arrays, as a Python number does."""
        if isinstance(kind, REAL):
            return Layout((), (), as_dtype(types.unliteral(kind)), weak=True)
        if not (isinstance(kind, types.Array) and isinstance(kind.dtype, REAL)):
            raise self.error(f"{name} must be a real array or a number, not {kind}")
        return Layout((1,) * kind.ndim, (0,) * kind.ndim, as_dtype(kind.dtype))

    def gradient(self, name: str) -> ResultType:
        return ResultType(floating(self.layouts[name].dtype), len(self.layouts[name].shape))

    def check_out(self, out: Any, result: ResultType) -> None:
        wanted = result.ndim, numba.from_dtype(result.dtype)
        if not (isinstance(out, types.Array) and out.mutable and (out.ndim, out.dtype) == wanted):
            raise self.error(f"out must be a writable {result.ndim}-D array of {result.dtype}, not {out}")

    def _stand_in(self, name: str) -> Any:
        """An option that may vary at run time is checked by its type, and any value must be allowed for."""
        kind, check = self.kinds[name], self.op.options[name]
        if isinstance(kind, types.Omitted | types.NoneType):
            return known(kind)
        stand_in: object
        if check is as_axes and isinstance(kind, types.BaseTuple):
            fits = all(isinstance(each, types.Integer) for each in kind)
            wanted, stand_in = "None, an integer or a tuple of integers", tuple(range(len(kind)))
        elif check in (as_axes, as_integer, as_integer_or_none):
            fits, wanted, stand_in = isinstance(kind, types.Integer), "an integer", -1
        elif check is as_flag and name in self.varying_flags:
            fits, wanted, stand_in = isinstance(kind, types.Boolean | types.Integer), "True or False", True
        elif isinstance(check, NumberOption):
            fits, wanted, stand_in = isinstance(kind, REAL), "a number", 0.5
        else:
            fits, wanted, stand_in = not isinstance(known(kind), types.Type), "a constant", known(kind)
        if not fits:
            raise self.error(f"{name} must be {wanted}, not {kind}")
        return stand_in


class Emitter(abc.ABC):
    """Writes the instructions of a `TypedCall`. Making one writes the checks of the arguments' shapes.

    Each method fills arrays that overlap no input, unless they coincide with it where `in_place` holds or,
    for the value and `jvp`, `value_in_place`. `g` broadcasts to the value, and `v` has a tangent for each of
    `wrt`.
    """

    shapes: list[Extents]  # of the results
    may_fail = False  # whether it may raise after it has begun to write them

    def __init__(self, call: TypedCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        self.frame, self._kinds, self._values = frame, call.kinds, values
        given = (name for name in call.layouts if isinstance(call.kinds[name], types.Array | REAL))
        self.arrays = {name: frame.array(call.kinds[name], values[name]) for name in given}
        self.in_place = self.value_in_place = frame.zero > 0

    def state_bytes(self) -> Word:
        """Of the room in which a linearization lets the value leave its work for the derivatives."""
        return self.frame.zero

    def use_state(self, address: Word, is_there: Mask) -> None:  # noqa: B027 (most kinds keep none)
        """Have `value` fill that room, and let a derivative read it if it `is_there` already."""

    def integers(self, option: str) -> list[Word] | None:
        """The words of an option that is an integer, a flag or a tuple."""
        kind = self._kinds[option]
        if isinstance(kind, types.Omitted | types.NoneType):
            return None if known(kind) is None else [self.frame.zero.like(int(known(kind)))]
        return self.frame.integers(kind, self._values[option])

    def flag(self, option: str) -> Mask:
        (word,) = self.integers(option) or [self.frame.zero]
        return ~word.equals(0)

    @abc.abstractmethod
    def value(self, results: list[NdArray]) -> None: ...

    def jvp(self, v: Arrays, result: NdArray) -> None:
        raise NotImplementedError

    def gradients(self, g: NdArray, v: Arrays | None, results: Arrays) -> None:
        """The vjp, or with `v` the hvp."""
        raise NotImplementedError
