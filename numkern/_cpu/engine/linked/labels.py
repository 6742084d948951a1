"""From a loss's labels to what its kernels take: each label's mark, and what its slice counts for."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import write
from numkern._cpu.runtime.native import read_fields
from numkern._formulas.slices.sums import empty_sum
from numkern._lanes import Mask, Vector, select
from numkern._lanes.statements import Variable, when
from numkern._lanes.values import FLOAT64, Word, each, zeros
from numkern._runtime.numba_internals import Code

from ..formats import read_as, write_as
from .arrays import NdArray, read_integer
from .frames import BadValue, Frame, refuse_index
from .linking import linked_routine
from .slices import packed
from .sweeps import first_mark


class _Job(NamedTuple):
    labels: Any
    count: Any
    classes: Any
    ignores: Any  # whether any label is ignored
    ignored: Any
    weights: Any
    weight_stride: Any
    is_mean: Any
    marks: Any
    shares: Any


@functools.cache
def _routine(dtype: np.dtype, weights: np.dtype | None, only_in_total: bool, precision: np.dtype) -> Code:
    """It returns 0, or 1 more than the place of the first label that is outside the classes."""

    def weigh(address: Word) -> None:
        job, builder, size = read_fields(_Job, address), address.builder, precision.itemsize
        zero = zeros(builder, FLOAT64, 1)

        def checked(k: Word) -> tuple[Word, Mask]:
            """An ignored label reads as 0. Each read is checked, as another thread may change the labels."""
            label = read_integer(job.labels + k * dtype.itemsize, dtype)
            kept = ~((job.ignores > 0) & label.equals(job.ignored))
            with when(kept & ((label < 0) | ~(label < job.classes)), likely=False):
                builder.ret((k + 1).llvm)
            return select(kept, label, 0), kept

        def weight_of(label: Word, dtype: np.dtype) -> Vector:
            return read_as(job.weights + label * job.weight_stride, 1, dtype, FLOAT64)

        total = Variable(zero.like(1))
        with when(job.is_mean > 0):
            count, weight = Variable(address.like(0)), empty_sum(zero)
            for k in each(job.count):
                label, kept = checked(k)
                if weights is None:
                    count.value += select(kept, 1, k.like(0))
                else:
                    with when(kept):
                        weight.add(weight_of(label, weights))
            total.value = zero.like(count.value) if weights is None else weight.rounded()

        def over_total(weight: Vector) -> Vector:
            """A mean over a total of 0 is 0."""
            return select((total.value == 0) | (weight == 0), 0, weight / total.value)

        plain_share = over_total(zero.like(1))
        for k in each(job.count):
            (label, kept), share = checked(k), Variable(zero)
            with when(kept):
                is_plain = weights is None or only_in_total
                share.value = plain_share if is_plain else over_total(weight_of(label, weights))
            write(
                job.marks + k * size,
                builder.trunc((label + first_mark(precision)).llvm, ir.IntType(8 * size)),
            )
            write_as(job.shares + k * size, share.value, precision)

    return linked_routine(weigh, "", dtype, weights, only_in_total, precision)


def weigh_labels(
    frame: Frame,
    labels: NdArray,
    classes: Word,
    ignored: Word | None,
    weights: NdArray | None,
    only_in_total: bool,
    is_mean: bool,
    precision: np.dtype,
) -> tuple[NdArray, NdArray]:
    """The marks and the shares. If the kernel applies the `weights` itself, they count `only_in_total`."""
    most = int(np.finfo(precision).max.view(f"i{precision.itemsize}")) - first_mark(precision)
    frame.refuse(classes > most, BadValue, f"input has too many classes for {precision}")
    labels = packed(frame, labels, labels.dtype)
    marks, shares = (frame.temporary(labels.shape, precision) for _ in range(2))
    ignores = frame.zero.like(int(ignored is not None))
    if ignored is not None and labels.dtype.kind == "u":  # or a huge label would pass for a negative one
        ignores = select(ignored < 0, 0, ignores)
    table = (0, 0) if weights is None else (weights.address, *weights.strides)
    cells = labels.address, labels.size, classes, ignores, 0 if ignored is None else ignored, *table
    job = _Job._make((*cells, int(is_mean), marks.address, shares.address))
    code = _routine(labels.dtype, None if weights is None else weights.dtype, only_in_total, precision)
    with when((fault := frame.call(code, frame.table(job))) > 0, likely=False):
        refuse_index(frame, "target", labels, fault - 1, "the {} classes", classes)
    return marks, shares
