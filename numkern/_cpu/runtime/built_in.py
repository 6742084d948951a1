"""Make a traced routine a built-in function of Python, like those of a C extension."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numkern._lanes.values import INT64, Word, call_llvm

from .compiler import traced_routine
from .native import Words

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def built_in(emit: Callable[[Word, Word, Word], Word]) -> Callable[..., Any]:
    """`emit` takes the object None, an array of the arguments and their count, and gives an object."""
    definition = _MethodDefinition(emit.__name__.encode(), traced_routine(emit).address, _METH_FASTCALL, None)
    # The function reads its definition for as long as it lives, so that is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return create(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), None, None)


def call_python(builder: ir.IRBuilder, name: str, *words: Word) -> Word:
    """A function of CPython's C API that takes and gives pointers or sizes."""
    return Word(builder, call_llvm(builder, name, INT64, *(word.llvm for word in words)))


def new_reference(python_object: Word) -> Word:
    call_llvm(python_object.builder, "Py_IncRef", ir.VoidType(), python_object.llvm)
    return python_object


def words_on_stack(count: Word) -> Words:
    """Room that lasts until the routine returns."""
    return Words(Word(count.builder, count.builder.ptrtoint(count.builder.alloca(INT64, count.llvm), INT64)))
