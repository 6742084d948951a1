"""The function that one call of an op becomes: its arguments, its memory and its errors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, typeof, types

from numkern._cpu.runtime.memory import on_stack, read, write
from numkern._cpu.runtime.native import allocate, invoke, release, write_fields
from numkern._lanes import Mask, select
from numkern._lanes.statements import rolled, when
from numkern._lanes.values import FLOAT_TYPES, INT64, Word, branch
from numkern._runtime.numba_internals import Code, as_dtype, empty_array, unpack_tuple

from .arrays import Extents, NdArray, differ, either, unravelled
from .linking import linked_address


class _Worded(Exception):
    """Compiled code cannot format a message, so it passes the numbers that go in it.

    If there are several templates, the first number chooses one.
    """

    def __init__(self, template: str | tuple[str, ...], *numbers: int) -> None:
        if isinstance(template, tuple):
            template, numbers = template[numbers[0]], numbers[1:]
        super().__init__(template.format(*numbers))


class BadValue(_Worded, ValueError):
    pass


class BadIndex(_Worded, IndexError):
    pass


def shape_template(shape: Sequence[Word]) -> str:
    """A shape as part of a message's template, with a `{}` for each extent."""
    return f"({', '.join(['{}'] * len(shape))}{',' * (len(shape) == 1)})"


class Frame:
    """Writes the body of a function that has Numba's calling convention.

    A caller's `fastmath` marks these instructions too. So they deal only in words, and leave arithmetic on
    the user's numbers to the routines that they call.
    """

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder, self.zero = context, builder, Word(builder, INT64(0))
        self.checks_shapes = True  # off while it reads arguments that an earlier call has checked
        self._cleanups: list[Callable[[], None]] = []
        self._new_arrays: list[tuple[Any, ir.Value]] = []

    def integer(self, kind: Any, value: ir.Value) -> Word:
        return Word(self.builder, self.context.cast(self.builder, value, kind, types.int64))

    def integers(self, kind: Any, value: ir.Value) -> list[Word]:
        """Of a tuple, or of a single one."""
        if not isinstance(kind, types.BaseTuple):
            return [self.integer(kind, value)]
        return list(map(self.integer, kind, unpack_tuple(self.builder, value, len(kind))))

    def array(self, kind: Any, value: ir.Value | NdArray) -> NdArray:
        """Of an array, or of a number, which has no dimensions."""
        if isinstance(value, NdArray):  # another op in this function has made it
            return value
        if not isinstance(kind, types.Array):
            plain = types.unliteral(kind)
            stored = self.context.get_value_as_data(self.builder, plain, value)
            write(address := on_stack(self.builder, stored.type), stored)
            return NdArray.packed(address, (), as_dtype(plain))
        array = self.context.make_array(kind)(self.context, self.builder, value)
        shape, strides = (
            tuple(Word(self.builder, each) for each in unpack_tuple(self.builder, words, kind.ndim))
            for words in (array.shape, array.strides)
        )
        address, dtype = Word(self.builder, self.builder.ptrtoint(array.data, INT64)), as_dtype(kind.dtype)
        if kind.layout == "C":
            return NdArray.packed(address, shape, dtype)
        return NdArray(address, shape, strides, dtype)

    def number(self, dtype: np.dtype, value: ir.Value | float | None = None) -> NdArray:
        """Room for one number, with a float64 or a constant in it if that is given."""
        room = NdArray.packed(on_stack(self.builder, INT64), (), dtype)
        if isinstance(value, ir.Value):
            write(room.address, self.builder.fptrunc(value, FLOAT_TYPES[dtype]))
        elif value is not None:
            write(room.address, self.context.get_constant(from_dtype(dtype), value))
        return room

    def read(self, number: NdArray) -> ir.Value:
        return read(number.address, self.context.get_data_type(from_dtype(number.dtype)))

    def table(self, cells: Sequence[Word | int]) -> Word:
        write_fields(address := on_stack(self.builder, ir.ArrayType(INT64, len(cells))), cells)
        return address

    def new_array(self, shape: Extents, dtype: np.dtype) -> tuple[ir.Value, NdArray]:
        """A Numba array for the function to return. Ask for it outside any branch or loop."""
        kind = types.Array(from_dtype(dtype), len(shape), "C")
        value = empty_array(self.context, self.builder, kind, [extent.llvm for extent in shape])
        self._new_arrays.append((kind, value))
        return value, self.array(kind, value)

    def new_result(self, shape: Extents, dtype: np.dtype) -> tuple[ir.Value | None, NdArray]:
        """`new_array`, or with no dimensions a number, which has no value until it is `read`."""
        return self.new_array(shape, dtype) if shape else (None, self.number(dtype))

    def temporary(self, shape: Extents, dtype: np.dtype, needed: Mask | None = None) -> NdArray:
        """An array that lasts until its `scope` ends. Where it is not `needed`, it has no memory."""
        if not shape:
            return self.number(dtype)
        nbytes, too_many = self.zero.like(dtype.itemsize), self.zero > 0
        for extent in shape:
            product = self.builder.smul_with_overflow(nbytes.llvm, extent.llvm)
            nbytes = Word(self.builder, self.builder.extract_value(product, 0))
            too_many |= Mask(self.builder, self.builder.extract_value(product, 1))

        def allocated() -> Word:
            address: Word = allocate(select(too_many, -1, nbytes | 1))  # for 0 bytes, malloc may give 0
            self.needs_memory(address.equals(0))
            return address

        address = allocated() if needed is None else branch(needed, allocated, lambda: self.zero)
        self._cleanups.append(lambda: release(address))
        return NdArray.packed(address, shape, dtype)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Releases the temporaries that are made inside. A branch or a loop that makes any needs its own."""
        outside = len(self._cleanups)
        yield
        while len(self._cleanups) > outside:
            self._cleanups.pop()()

    def address_of(self, code: Code, count: int = 3) -> Word:
        return linked_address(self.context, self.builder, code, count)

    def call(self, code: Code, *words: Word | int) -> Word:
        return invoke(self.address_of(code, len(words)), words)

    def call_compiled(self, function: Any, *arguments: tuple[Any, ir.Value]) -> tuple[Any, ir.Value]:
        """Call an `@njit` function on types and values. Its result lasts until the `scope` ends."""
        context, (kinds, values) = self.context, zip(*arguments, strict=True)
        signature = typeof(function).get_call_type(context.typing_context, kinds, {})
        result = context.get_function(typeof(function), signature)(self.builder, values)
        self._cleanups.append(lambda: context.nrt.decref(self.builder, signature.return_type, result))
        return signature.return_type, result

    def refuse(self, condition: Mask, error: type[Exception], *arguments: object) -> None:
        """Raise `error(*arguments)` if the condition holds."""
        context, builder = self.context, self.builder
        with when(condition, likely=False):
            for cleanup in self._cleanups:
                cleanup()
            for kind, value in self._new_arrays:
                context.nrt.decref(builder, kind, value)
            kinds = [types.int64 if isinstance(each, Word) else None for each in arguments]
            values = tuple(each.llvm if isinstance(each, Word) else each for each in arguments)
            if any(kinds):
                context.call_conv.return_dynamic_user_exc(builder, error, values, kinds)
            else:
                context.call_conv.return_user_exc(builder, error, values)

    def misfit(self, condition: Mask, error: type[Exception], *arguments: object) -> None:
        """`refuse`, for a condition that depends on nothing but shapes and options."""
        if self.checks_shapes:
            self.refuse(condition, error, *arguments)

    def needs_memory(self, lacking: Mask) -> None:
        self.refuse(lacking, MemoryError, "there is no memory to work in")

    def check_shape(self, name: str, found: Extents, whose: str, wanted: Extents) -> None:
        """The two have as many dimensions."""
        if found:
            template = f"{name} has shape {shape_template(found)}, but {whose} shape {shape_template(wanted)}"
            self.misfit(differ(found, wanted, self.zero), BadValue, template, *found, *wanted)

    def check_broadcast(self, name: str, found: Extents, whose: str, wanted: Extents) -> None:
        if found:
            pairs = zip(reversed(found), reversed(wanted), strict=False)
            misfit = either((~(own.equals(1) | own.equals(other)) for own, other in pairs), self.zero)
            template = f"{name} of shape {shape_template(found)} does not broadcast to "
            template += f"{whose} shape {shape_template(wanted)}"
            self.misfit(misfit, BadValue, template, *found, *wanted)

    def broadcast_shape(self, shapes: dict[str, Extents], what: str = "shapes") -> Extents:
        shapes, common, misfits = {name: shape for name, shape in shapes.items() if shape}, [], []
        for k in range(-max(map(len, shapes.values()), default=0), 0):
            extent, *others = (shape[k] for shape in shapes.values() if len(shape) >= -k)
            for other in others:
                misfits.append(~(extent.equals(1) | other.equals(1) | other.equals(extent)))
                extent = select(extent.equals(1), other, extent)
            common.append(extent)
        if misfits:
            found = " and ".join(map(shape_template, shapes.values()))
            template = f"the {what} of {' and '.join(shapes)}, {found}, do not broadcast together"
            self.misfit(either(misfits, self.zero), BadValue, template, *sum(shapes.values(), ()))
        return tuple(common)


def refuse_index(
    frame: Frame, name: str, indices: NdArray, bound: Word, whole: str, exempt: Word | int = 0
) -> None:
    """Raise for the first entry of a packed array that a kernel has found to be outside `[0, bound)`.

    `whole` has a `{}` for the bound. An entry that equals `exempt` is not the one.
    """
    template = f"{name}[{', '.join(['{}'] * indices.ndim) or '()'}] is {{}}, which is outside {whole}"
    for place in rolled(indices.size):
        index = indices.integer(place)
        with when(((index < 0) | ~(index < bound)) & ~(index.equals(exempt) & (bound > 0))):
            frame.refuse(place > -1, BadIndex, template, *unravelled(place, indices.shape), index, bound)
    frame.refuse(bound > -1, BadIndex, f"{name} changed while it was being read")


def call_in_frame(
    context: Any,
    builder: ir.IRBuilder,
    signature: Any,
    arguments: Sequence[ir.Value],
    emit: Callable[..., Any],
) -> ir.Value:
    """Call the function that `emit(frame, *values)` writes, and give what that returns.

    It is a function of its own so that a `try` in the user's catches its errors.
    """
    convention, result, kinds = context.call_conv, signature.return_type, signature.args
    name = builder.module.get_unique_name("numkern_call")
    function = ir.Function(builder.module, convention.get_function_type(result, kinds), name)
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    frame = Frame(context, ir.IRBuilder(function.append_basic_block()))
    values = convention.decode_arguments(frame.builder, kinds, function)  # None for one that was left out
    with frame.scope():
        value = emit(frame, *(each or context.get_dummy_value() for each in values))
    convention.return_value(frame.builder, context.get_return_value(frame.builder, result, value))
    status, returned = convention.call_function(builder, function, result, kinds, arguments)
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    return returned
