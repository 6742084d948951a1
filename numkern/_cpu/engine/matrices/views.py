"""The matrices and vectors that a formula indexes. Each entry is a `Vector`, with an item in each lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from numkern._cpu.runtime.tracing import declare_operator, traced
from numkern._lanes.values import FLOAT_TYPES, INT64, Mask, Value, Vector, Word

from ..formats import read_as, write_as

# A cache line. On AVX2 that is two registers, which leaves room to sum four rows at once.
ENTRY_BYTES = 64


class Form(NamedTuple):
    """All of a view that shapes the code."""

    precision: np.dtype
    ndim: int
    shared: np.dtype | None  # the dtype in memory if the lanes share each number, and None in a buffer
    widened: bool = False  # whether the numbers came in less than the precision of the work
    parts: int = 1  # that an entry is cut into, of which the view has one

    @property
    def lanes(self) -> int:
        return ENTRY_BYTES // self.parts // self.precision.itemsize


class View(Value):
    """An address, then the extents, then the strides."""

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value, form: Form) -> None:
        super().__init__(builder, llvm)
        self.form, self.numba_type = form, _ViewType(form)
        self.address, *rest = (Word(builder, builder.extract_value(llvm, k)) for k in range(llvm.type.count))
        self.shape, self.strides = rest[: form.ndim], rest[form.ndim :]

    @classmethod
    def at(cls, form: Form, address: Word, shape: Sequence[Word], strides: Sequence[Any]) -> View:
        llvm = ir.ArrayType(INT64, 1 + 2 * len(shape))(ir.Undefined)
        for k, field in enumerate((address, *shape, *strides)):
            llvm = address.builder.insert_value(llvm, address.like(field).llvm, k)
        return cls(address.builder, llvm, form._replace(ndim=len(shape)))

    def _address_of(self, index: Any) -> tuple[Word, int]:
        address, indices = self.address, index if isinstance(index, tuple) else (index,)
        for position, stride in zip(indices, self.strides, strict=False):
            address = address + stride * position
        return address, len(indices)

    def __getitem__(self, index: Any) -> Any:
        (address, taken), form = self._address_of(index), self.form
        if taken < form.ndim:
            return View.at(form, address, self.shape[taken:], self.strides[taken:])
        if form.shared is None:
            return read_as(address, form.lanes, form.precision, form.precision)
        return read_as(address, 1, form.shared, form.precision).pick([0] * form.lanes)

    def __setitem__(self, index: Any, x: Vector) -> None:
        shared = self.form.shared
        write_as(self._address_of(index)[0], x if shared is None else x.pick([0]), shared or x.dtype)

    def part(self, number: Word, parts: int) -> View:
        """Only some of the lanes."""
        offset = number * (ENTRY_BYTES // parts if self.form.shared is None else 0)
        return View.at(self.form._replace(parts=parts), self.address + offset, self.shape, self.strides)

    def __len__(self) -> int:
        """Only a kernel can ask: see `_length`."""
        raise TypeError("a traced view's length is shape[0]")


class _ViewType(types.Type):
    def __init__(self, form: Form) -> None:
        self.form = form
        super().__init__("view_" + "_".join(map(str, form)))

    def wrap(self, builder: ir.IRBuilder, llvm: ir.Value) -> View:
        return View(builder, llvm, self.form)


@register_model(_ViewType)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _ViewType) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(INT64, 1 + 2 * numba_type.form.ndim))


def _length(view: View) -> Word:
    return view.shape[0]


declare_operator("getitem", (_ViewType, types.Type))
declare_operator("setitem", (_ViewType, types.Type, types.Type))
declare_operator("len", (_ViewType,), meaning=_length)


@traced
def zero_like(view: View) -> Vector:
    return Vector(view.builder, ir.VectorType(FLOAT_TYPES[view.form.precision], view.form.lanes)(None))


@traced
def is_widened(view: View) -> Mask:
    """Whether it holds float32 numbers in float64 work. The compiler drops the branch not taken."""
    return Mask(view.builder, ir.IntType(1)(view.form.widened))


@traced
def transposed(matrix: View) -> View:
    return View.at(matrix.form, matrix.address, matrix.shape[::-1], matrix.strides[::-1])


@traced
def flipped(view: View) -> View:
    """Backwards along every axis."""
    last = view._address_of(tuple(extent - 1 for extent in view.shape))[0]
    return View.at(view.form, last, view.shape, [0 - stride for stride in view.strides])


@traced
def diagonal(matrix: View) -> View:
    return View.at(matrix.form, matrix.address, matrix.shape[:1], [matrix.strides[0] + matrix.strides[1]])


@traced
def rows_from(view: View, first: Any) -> View:
    """`view[first:]`."""
    return View.at(
        view.form, view._address_of(first)[0], [view.shape[0] - first, *view.shape[1:]], view.strides
    )
