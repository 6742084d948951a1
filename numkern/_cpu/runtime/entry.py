"""The one way from Python into compiled code: a built-in function, like those of a C extension."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from numkern._lanes.values import INT64, Word, branch, call_llvm

from .compiler import traced_routine
from .native import Words, invoke, read_fields

_METH_FASTCALL = 0x80


class Launch(NamedTuple):
    """Asks for `routine(crew, threads, task, job, arrays, pieces)`, which gives 0 unless memory ran out."""

    routine: Any  # 0 to run the task directly, so that a small call compiles nothing more
    crew: Any
    task: Any
    job: Any
    pieces: Any


def run(launch: Launch, threads: Word, arrays: Word) -> Word:
    routine, crew, task, job, pieces = launch
    status: Word = branch(
        routine.equals(0),
        lambda: invoke(task, (job, arrays, 0, pieces)),
        lambda: invoke(routine, (crew, threads, task, job, arrays, pieces)),
    )
    return status


def _enter(none: Word, arguments: Word, count: Word) -> Word:
    """CPython passes a built-in function its `__self__`, which here is None, and an array of objects."""
    builder, objects = none.builder, Words(arguments)

    def python(name: str, *words: Word) -> Word:
        return Word(builder, call_llvm(builder, name, INT64, *(word.llvm for word in words)))

    def succeed() -> Word:
        call_llvm(builder, "Py_IncRef", ir.VoidType(), none.llvm)
        return none

    address, threads = (python("PyLong_AsSsize_t", objects[k]) for k in range(2))
    state = python("PyEval_SaveThread")
    status = run(read_fields(Launch, address), threads, objects[2])
    call_llvm(builder, "PyEval_RestoreThread", ir.VoidType(), state.llvm)
    result: Word = branch(status.equals(0), succeed, lambda: python("PyErr_NoMemory"))
    return result


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def entry() -> Callable[[int, int, tuple[Any, ...]], None]:
    """The function `(address of a Launch, threads, arrays)`. It releases the GIL, and checks nothing."""
    definition = _MethodDefinition(b"launch", traced_routine(_enter).address, _METH_FASTCALL, None)
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # the function reads it up to its own end
    function: Callable[..., None] = create(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), None, None
    )
    return function
