"""How an op describes one kernel launch, in terms of the shapes that its user sees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._ir.stages import Kernel

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: np.dtype
    weak: bool = False  # a Python number, which takes the precision of the arrays beside it


Layouts = dict[str, Layout]


class Input(NamedTuple):
    name: str  # the kernel's name for it
    argument: str  # the call's
    lacks: Shape = ()  # axes of the task that the array does not have
    per_slice: bool = False
    start: int = 0  # where the task's `span` begins in this array


class Result(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    lacks: Shape = ()
    per_slice: bool = False
    start: int = 0


class Span(NamedTuple):
    """The part of its one axis that a task covers, and in which order."""

    length: int
    backward: bool = False


class Task(NamedTuple):
    kernel: Kernel
    shape: Shape  # that every operand broadcasts to
    axes: Shape | None  # that slices run along; None if the kernel has no use for slices
    precision: np.dtype
    inputs: tuple[Input, ...]
    results: tuple[Result, ...]  # `out=` stands for the first
    constants: tuple[tuple[str, float], ...] = ()
    span: Span | None = None
    averaged: Shape = ()  # the axes of a mean, if it is one. Their length gives the constant `share`.

    @property
    def in_place(self) -> bool:
        """Whether the first result may replace an input, entry for entry."""
        first = self.results[0]
        return not first.per_slice and all(each.start == first.start for each in self.inputs)
