"""How an op describes one kernel launch, in terms of the shapes that its user sees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: np.dtype
    weak: bool = False  # a Python number, which takes the precision of the arrays beside it


Layouts = dict[str, Layout]


class Input(NamedTuple):
    name: str  # the kernel's name for it
    argument: str  # the user's; if there is no such argument, the kernel goes without
    lacks: Shape = ()  # axes of the task that the array does not have
    per_slice: bool = False


class Result(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    lacks: Shape = ()
    per_slice: bool = False


class Task(NamedTuple):
    kernel: str  # "family.name", the same in each back end
    shape: Shape  # that every operand broadcasts to
    axes: Shape  # that slices run along
    precision: np.dtype
    inputs: tuple[Input, ...]
    results: tuple[Result, ...]  # `out=` stands for the first
