"""The key by which a repeated call is looked up. In Python, building it would take half of a small call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern._lanes.statements import Variable, rolled, when
from numkern._lanes.values import INT32, Word, branch

from .built_in import built_in, call_python, new_reference, words_on_stack
from .native import WORD, Words, read_fields

_MOST_WORDS = 256
_HEAD = object.__basicsize__  # an object's head ends with its type


class _ArrayObject(NamedTuple):
    """What follows the head of a NumPy array. C extensions inline these offsets, which fixes them."""

    data: Any
    ndim: Any  # an int of 32 bits, which the rest of the word pads
    shape: Any
    strides: Any
    base: Any
    dtype: Any


def _fingerprint(none: Word, arguments: Word, count: Word) -> Word:
    builder, (ndarray, args) = none.builder, (Words(arguments)[k] for k in range(2))
    key, used = words_on_stack(count.like(_MOST_WORDS)), Variable(count.like(0))

    def put(*words: Word) -> None:
        with when(used.value > _MOST_WORDS - len(words), likely=False):
            builder.ret(new_reference(none).llvm)
        for word in words:
            key[used.value] = word
            used.value += 1

    def put_layout(array: Word) -> None:
        fields = read_fields(_ArrayObject, array + _HEAD)
        ndim = builder.load(builder.inttoptr((array + _HEAD + WORD).llvm, INT32.as_pointer()))
        put(fields.dtype, rank := Word(builder, builder.sext(ndim, count.llvm.type)))
        for axis in rolled(rank):
            put(Words(fields.shape)[axis], Words(fields.strides)[axis])

    def put_argument(argument: Word) -> None:
        branch(
            Words(argument + _HEAD)[-1].equals(ndarray), lambda: put_layout(argument), lambda: put(argument)
        )

    for k in rolled(Words(args + _HEAD)[0]):
        put_argument(Words(args + tuple.__basicsize__)[k])
    return call_python(builder, "PyBytes_FromStringAndSize", key.address, used.value * WORD)


def fingerprinter() -> Callable[[tuple[Any, ...]], bytes | None]:
    """A function from a call's arguments to their key, or to None if that would be too long.

    A key holds the shape and strides of each NumPy array, and the `id` of its dtype and of each other
    argument. So it means the same only for as long as those are kept alive.
    """
    return functools.partial(built_in(_fingerprint), np.ndarray)
