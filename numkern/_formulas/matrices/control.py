"""Loops, conditions and variables as Python statements. Each body is traced once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from llvmlite import ir

from numkern._lanes.values import INT32, Mask, Value, Word, each
from numkern._runtime.numba_internals import alloca_once

V = TypeVar("V", bound=Value)


class Local(Generic[V]):
    """A variable of the compiled code. A Python name would only be rebound once, while tracing."""

    def __init__(self, initial: V) -> None:
        self._kind, self._builder = type(initial), initial.builder
        self._cell = alloca_once(initial.builder, initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> V:
        return self._kind(self._builder, self._builder.load(self._cell))

    @value.setter
    def value(self, new: V) -> None:
        self._builder.store(new.llvm, self._cell)


def span(start: Word | int, stop: Word, step: int = 1) -> Iterator[Word]:
    """`range(start, stop, step)`, for a `start` that is not beyond `stop`."""
    for turn in each(divmod(stop - start + (step - 1), step)[0]):
        yield turn * step + start


def set_unrolling(jump_back: ir.Branch, turns: int) -> None:
    """Have the compiler put this many turns of a loop in its body."""
    module = jump_back.module
    hint = ["llvm.loop.unroll.count", INT32(turns)] if turns > 1 else ["llvm.loop.unroll.disable"]
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, module.add_metadata(hint)  # LLVM tells a loop by a node that holds itself
    jump_back.set_metadata("llvm.loop", loop)


def rolled(count: Word) -> Iterator[Word]:
    """`each`, for a body that has no registers to spare for being unrolled."""
    for index in each(count):
        yield index
        last_block = count.builder.block
    set_unrolling(last_block.terminator, 1)


def when(condition: Mask) -> Any:
    """For a `with` statement whose body runs if `condition`, a single truth value, holds."""
    return condition.builder.if_then(condition.llvm)
