"""The one way from Python into a kernel: a built-in function.

It takes a *form*, which is a launch's tables with their blanks left open, and the numbers to fill in. It
fills in a copy on its own stack, so any number of threads may use one form at once.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from llvmlite import ir

from numkern._ir.blanks import Blank, OpenLauncher, Rule
from numkern._lanes.statements import rolled
from numkern._lanes.values import Word, branch, call_llvm

from .built_in import built_in, call_python, new_reference, words_on_stack
from .native import WORD, Table, Words, invoke, read_fields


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


def _quotient(number: Word, divisor: Word) -> Word:
    """Most blanks need no division, which is slow."""
    quotient: Word = branch(divisor > 1, lambda: divmod(number, divisor)[0], lambda: number)
    return quotient


def _filled(form: _Form, numbers: Words) -> Launch:
    copy = words_on_stack(form.word_count)
    numbers[-1] = copy.address
    for k in rolled(form.word_count):
        copy[k] = Words(form.words)[k]
    for k in rolled(form.blank_count):
        number, scale, shift, divisor, factor = read_fields(Rule, form.rules, k)
        copy[Words(form.places)[k]] = _quotient(numbers[number] * scale + shift, divisor) * factor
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
    """The function `(form's address, *numbers, arrays)`."""
    builder, objects, integers = none.builder, Words(arguments), words_on_stack(count)
    for k in rolled(count - 1):
        integers[k] = call_python(builder, "PyLong_AsSsize_t", objects[k])
    launch = _filled(read_fields(_Form, integers[0]), Words(integers.address + WORD))
    state = call_python(builder, "PyEval_SaveThread")
    status = run(launch, objects[count - 1])
    call_llvm(builder, "PyEval_RestoreThread", ir.VoidType(), state.llvm)
    result: Word = branch(
        status.equals(0), lambda: new_reference(none), lambda: call_python(builder, "PyErr_NoMemory")
    )
    return result


class _Address(int):
    """Of a table, which it keeps alive."""

    table: Table


def entry(launch: Launch) -> OpenLauncher:
    """A function `(*numbers, arrays)` that runs no Python, releases the GIL, and checks nothing."""
    form = _form(Table([launch]))
    address = _Address(form.address)
    address.table = form
    return functools.partial(built_in(_enter), address)
