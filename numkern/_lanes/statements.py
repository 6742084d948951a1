"""Variables, `if` and loops for traced code. Its Python runs once, while the code it leaves may repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from llvmlite import ir

from .._runtime.numba_internals import alloca_once
from .values import INT32, Mask, Value, Word, each, loop_body

V = TypeVar("V", bound=Value)


class Variable(Generic[V]):
    """A value that a loop or a branch may replace. The compiler keeps it in registers."""

    def __init__(self, initial: V) -> None:
        self._like, self._cell = initial, alloca_once(initial.builder, initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> V:
        return type(self._like)(self._like.builder, self._like.builder.load(self._cell))

    @value.setter
    def value(self, new: V) -> None:
        new.builder.store(new.llvm, self._cell)


class Variables(Generic[V]):
    """Room on the stack for `count` values of the type of `like`."""

    def __init__(self, like: V, count: int) -> None:
        with like.builder.goto_entry_block():
            self._like, self._cells = like, like.builder.alloca(ir.ArrayType(like.llvm.type, count))

    def __getitem__(self, k: Word) -> V:
        return type(self._like)(k.builder, k.builder.load(k.builder.gep(self._cells, [INT32(0), k.llvm])))

    def __setitem__(self, k: Word, new: V) -> None:
        k.builder.store(new.llvm, k.builder.gep(self._cells, [INT32(0), k.llvm]))


def when(condition: Mask, likely: bool | None = None) -> AbstractContextManager[Any]:
    """For a `with` statement whose body runs only if the condition, a single truth value, holds."""
    return condition.builder.if_then(condition.llvm, likely)


def set_unrolling(jump_back: ir.Branch, turns: int | None) -> None:
    """Have the compiler put this many turns of a loop in its body. With None it may unroll a fixed count."""
    module = jump_back.module
    hint: list[Any] = ["llvm.loop.unroll.runtime.disable"]
    if turns is not None:
        hint = ["llvm.loop.unroll.count", INT32(turns)] if turns > 1 else ["llvm.loop.unroll.disable"]
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, module.add_metadata(hint)  # LLVM tells a loop by a node that holds itself
    jump_back.set_metadata("llvm.loop", loop)


def repeat_while(
    builder: ir.IRBuilder, condition: Callable[[], Mask], turns: Word | None = None
) -> Iterator[None]:
    """For a `for` statement whose body repeats while the condition holds. `turns` is an estimate."""
    watched = loop_body(builder, turns)
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().llvm, body, after)
    builder.position_at_end(body)
    with watched:
        yield
    back = builder.branch(test)
    if builder.module.triple.startswith("nvptx"):
        set_unrolling(back, 1)  # more would cost a GPU registers, and so threads
    builder.position_at_end(after)


def steps(start: Word | int, stop: Word, step: int = 1) -> Iterator[Word]:
    """Like `range`, with a positive step."""
    builder, index = stop.builder, Variable(stop.like(start))
    turns = Word(builder, builder.sdiv((stop - start).llvm, stop.like(step).llvm)) + 1
    for _ in repeat_while(builder, lambda: index.value < stop, turns):
        yield index.value
        index.value += step


def span(start: Word | int, stop: Word, step: int = 1) -> Iterator[Word]:
    """`steps`, for a `start` that is not beyond `stop`. It counts its turns, so it may be unrolled."""
    for turn in each(divmod(stop - start + (step - 1), step)[0]):
        yield turn * step + start


def rolled(count: Word) -> Iterator[Word]:
    """`each`, for a body that has no registers to spare for being unrolled."""
    jump_back = yield from each(count)
    set_unrolling(jump_back, 1)
