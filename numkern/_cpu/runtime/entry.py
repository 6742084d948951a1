"""The one way from Python into compiled code: a built-in function, like those of a C extension.

It takes a *form*, which is a launch's tables with their blanks left open, and the numbers to fill in. It
fills in a copy on its own stack, so any number of threads may use one form at once.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from numkern._ir.blanks import Blank, OpenLauncher, Rule
from numkern._lanes.statements import rolled
from numkern._lanes.values import INT64, Word, branch, call_llvm

from .compiler import traced_routine
from .native import WORD, Table, Words, invoke, read_fields

_METH_FASTCALL = 0x80


class Launch(NamedTuple):
    """Asks for `routine(crew, threads, task, job, arrays, pieces)`, which gives 0 unless memory ran out."""

    routine: Any  # 0 to run the task directly, so that a small call compiles nothing more
    crew: Any
    threads: Any
    task: Any
    job: Any
    pieces: Any


class _Form(NamedTuple):
    words: Any  # a `Launch`, and after it each table that has blanks
    word_count: Any
    places: Any  # of the blanks among the words
    rules: Any  # where the number -1 is the copy's own address
    blank_count: Any


def _form(launch: Table) -> Table:
    words, rules = list(launch.cells), {}
    for place, cell in enumerate(words):  # which grow meanwhile
        if isinstance(cell, Blank):
            rules[place] = cell.rule
        elif isinstance(cell, Table) and cell.has_blanks:
            rules[place] = Rule(-1, shift=len(words) * WORD)
            words += cell.cells
    return Table([_Form(Table([words]), len(words), Table([rules]), Table(rules.values()), len(rules))])


def _room(count: Word) -> Words:
    return Words(Word(count.builder, count.builder.ptrtoint(count.builder.alloca(INT64, count.llvm), INT64)))


def _filled(form: _Form, numbers: Words) -> Launch:
    copy = _room(form.word_count)
    numbers[-1] = copy.address
    for k in rolled(form.word_count):
        copy[k] = Words(form.words)[k]
    for k in rolled(form.blank_count):
        number, scale, shift, divisor, factor = read_fields(Rule, form.rules, k)
        copy[Words(form.places)[k]] = divmod(numbers[number] * scale + shift, divisor)[0] * factor
    return read_fields(Launch, copy.address)


def run(launch: Launch, arrays: Word) -> Word:
    routine, crew, threads, task, job, pieces = launch
    status: Word = branch(
        routine.equals(0),
        lambda: invoke(task, (job, arrays, 0, pieces)),
        lambda: invoke(routine, (crew, threads, task, job, arrays, pieces)),
    )
    return status


def _enter(none: Word, arguments: Word, count: Word) -> Word:
    """The function `(form's address, *numbers, arrays)`. CPython first passes its `__self__`: None."""
    builder, objects, integers = none.builder, Words(arguments), _room(count)

    def python(name: str, *words: Word) -> Word:
        return Word(builder, call_llvm(builder, name, INT64, *(word.llvm for word in words)))

    def succeed() -> Word:
        call_llvm(builder, "Py_IncRef", ir.VoidType(), none.llvm)
        return none

    for k in rolled(count - 1):
        integers[k] = python("PyLong_AsSsize_t", objects[k])
    launch = _filled(read_fields(_Form, integers[0]), Words(integers.address + WORD))
    state = python("PyEval_SaveThread")
    status = run(launch, objects[count - 1])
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
def _built_in() -> Callable[..., None]:
    definition = _MethodDefinition(b"launch", traced_routine(_enter).address, _METH_FASTCALL, None)
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # the function reads it up to its own end
    function: Callable[..., None] = create(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), None, None
    )
    return function


def entry(launch: Launch) -> OpenLauncher:
    """A function `(*numbers, arrays)` that runs no Python, releases the GIL, and checks nothing."""
    form = _form(Table([launch]))
    enter = functools.partial(_built_in(), form.address)
    vars(enter)["keeps_alive"] = form
    return enter
