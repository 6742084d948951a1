"""Where the cores of a matrix kernel lie, and which of their sizes are compiled into it.

Small work shares one kernel for all sizes. Large work gets a kernel for the lengths of its short axes. Its
loops can then be unrolled, and its scratch can stay in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from llvmlite import ir

from numkern._formulas.matrices import Storage
from numkern._ir.matrices import MatrixOperand, MatrixWork, Shape, packed_strides
from numkern._lanes import Vector
from numkern._lanes.values import FLOAT_TYPES, Scalar, Word

from ..runtime.toolkit import Fixed
from .instructions import States, global_pointer, in_precision
from .wide import ThreadBlock

LARGE_COST = 2**22
_LONGEST_FIXED = 32
_TIME_AXES = "t", "u"  # whose lengths change from call to call
_MOST_LOCAL_BYTES = 2**12  # the driver reserves this much for every thread that the GPU can run

# After a core's address come its extents and strides, and the strides from one item to the next.
Fields = tuple[int | Fixed, ...]


@dataclass(frozen=True)
class CoreStorage(Storage):
    """Everything about an operand or a scratch core that the code depends on."""

    rows = block = 1  # other threads hide a sum's latency, and registers are scarce

    precision: np.dtype
    dtype: np.dtype  # in memory
    widened: bool
    ndim: int
    written: bool
    local_size: int = 0  # of scratch in a thread's own memory, whose addresses count entries and not bytes
    # These two are set while the kernel is traced.
    lane_group: ThreadBlock | None = field(default=None, repr=False)
    local: States | None = field(default=None, repr=False)

    def _pointer(self, address: Word) -> ir.Value:
        if self.local:
            return address.builder.gep(self.local.first, [address.llvm])
        return global_pointer(address, FLOAT_TYPES[self.dtype])

    def zero(self, builder: ir.IRBuilder) -> Vector:
        return Scalar(builder, FLOAT_TYPES[self.precision](0))

    def read(self, address: Word) -> Vector:
        return in_precision(address.builder, address.builder.load(self._pointer(address)), self.precision)

    def write(self, address: Word, x: Vector) -> None:
        address.builder.store(x.llvm, self._pointer(address))


class Cores:
    """The operands of some work, and then its scratch."""

    def __init__(self, work: MatrixWork) -> None:
        self._work, self.is_large = work, work.cost >= LARGE_COST
        self._open_axes = {
            axis for axis, size in work.sizes.items() if size > _LONGEST_FIXED or axis in _TIME_AXES
        }
        self._scratch = list(zip(work.kernel.scratch, work.scratch_shapes(CoreStorage.block), strict=True))
        self._local_sizes = self._choose_local()
        self.global_sizes = [
            0 if local else math.prod(shape)
            for (_, shape), local in zip(self._scratch, self._local_sizes, strict=True)
        ]

    def _choose_local(self) -> list[int]:
        """The size of each scratch core that is a thread's own, and 0 for the others."""
        may_be_local = self.is_large and not self._work.kernel.is_wide
        sizes = [
            math.prod(shape) if may_be_local and self._open_axes.isdisjoint(axes) else 0
            for axes, shape in self._scratch
        ]
        while sum(sizes) * self._work.precision.itemsize > _MOST_LOCAL_BYTES:
            sizes[sizes.index(max(sizes))] = 0
        return sizes

    def storages(self) -> tuple[CoreStorage, ...]:
        precision = self._work.precision
        return tuple(
            CoreStorage(precision, each.dtype, each.dtype != precision, len(each.core), each.written)
            for each in self._work.operands
        ) + tuple(
            CoreStorage(precision, precision, False, len(axes), True, local)
            for (axes, _), local in zip(self._scratch, self._local_sizes, strict=True)
        )

    def _core_fields(self, axes: Sequence[str], core: Shape, strides: Shape, itemsize: int) -> Fields:
        """A stride is fixed if the fixed extents give it, as they do in an array without gaps."""
        if not self.is_large:
            return *core, *strides
        extents: list[int | Fixed] = []
        usual = {itemsize}
        for axis, extent in zip(axes, core, strict=True):
            if axis in self._open_axes:
                extents.append(extent)
            else:
                extents.append(Fixed(extent))
                usual |= {stride * extent for stride in usual}
        return *extents, *(Fixed(stride) if stride in usual else stride for stride in strides)

    def _operand_fields(self, axes: Sequence[str], operand: MatrixOperand, padding: int) -> Fields:
        core = self._core_fields(axes, operand.core, operand.core_strides, operand.dtype.itemsize)
        return *core, *(0,) * padding, *operand.strides

    def _scratch_fields(self, axes: Sequence[str], shape: Shape, is_local: bool, slots: int) -> Fields:
        size = self._work.precision.itemsize
        if is_local:
            return tuple(map(Fixed, (*shape, *packed_strides(shape, 1), 0)))
        if self._work.kernel.is_wide:
            return *self._core_fields(axes, shape, packed_strides(shape, size), size), math.prod(shape) * size
        # Neighbouring threads' numbers are neighbours in memory.
        return *self._core_fields(axes, shape, (), size), *packed_strides(shape, slots * size), size

    def layouts(self, padding: int, slots: int) -> tuple[Fields, ...]:
        """For a batch that has `padding` more axes in front, and `slots` copies of the scratch."""
        kernel = self._work.kernel
        operands = zip(kernel.inputs + kernel.results, self._work.operands, strict=True)
        scratch = zip(self._scratch, self._local_sizes, strict=True)
        return *((0, *self._operand_fields(axes, each, padding)) for axes, each in operands), *(
            (Fixed(0) if local else 0, *self._scratch_fields(axes, shape, local > 0, slots))
            for (axes, shape), local in scratch
        )

    def constants(self) -> tuple[float | Fixed, ...]:
        """Small whole ones are flags, or the widths of a band."""
        fixed = range(_LONGEST_FIXED + 1 if self.is_large else 0)
        return tuple(Fixed(x) if x in fixed else x for x in map(float, self._work.constants))
