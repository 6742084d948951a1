"""The one way from Python into a kernel: a built-in function.

It takes a *template*, which is a launch's tables with their placeholders, and the numbers to put in their
place. It fills in a copy on its own stack, so any number of threads may use one template at once.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from numkern._ir.placeholders import OpenLauncher, Placeholder, Substitution
from numkern._lanes.statements import rolled, when
from numkern._lanes.values import Word, branch
from numkern._runtime.float_mode import enter_default_mode, restore_mode

from .built_in import built_in, call_python, new_reference, words_on_stack
from .interrupts import HEADER_BYTES, MAIN_THREAD_ADDRESS, release_gil, take_gil, was_interrupted
from .native import WORD, Table, Words, invoke, read_fields


class Launch(NamedTuple):
    """Asks for `routine(team, threads, task, job, arrays, pieces)`, which gives 0 if it finished."""

    routine: Any  # 0 to run the task directly, so that a small call compiles nothing more
    team: Any
    threads: Any
    task: Any
    job: Any
    pieces: Any


# Each launch copies the template, with every table that has placeholders. A pointer to such a table is itself
# a placeholder: the copy's address plus an offset. That address has this index among the launch's numbers.
_COPY_ADDRESS = -1


class _Template(NamedTuple):
    words: Any  # a `Launch`, and after it each table that has placeholders
    word_count: Any
    places: Any  # the index of each placeholder among the words
    substitutions: Any  # one for each placeholder
    placeholder_count: Any
    main_thread: Any  # the address at which the main thread's identifier is kept


def _template(launch: Table) -> Table:
    words, substitutions = list(launch.cells), {}
    for place, cell in enumerate(words):  # the loop also visits the words that it appends
        if isinstance(cell, Placeholder):
            substitutions[place] = cell.substitution
        elif isinstance(cell, Table) and cell.has_placeholders:
            substitutions[place] = Substitution(_COPY_ADDRESS, shift=len(words) * WORD)
            words += cell.cells
    placeholders = Table([substitutions]), Table(substitutions.values()), len(substitutions)
    return Table([_Template(Table([words]), len(words), *placeholders, MAIN_THREAD_ADDRESS)])


def _quotient(number: Word, divisor: Word) -> Word:
    """Most placeholders need no division, which is slow."""
    return branch(divisor > 1, lambda: divmod(number, divisor)[0], lambda: number)


def _filled(template: _Template, numbers: Words) -> Launch:
    copy = words_on_stack(template.word_count)
    numbers[_COPY_ADDRESS] = copy.address
    for k in rolled(template.word_count):
        copy[k] = Words(template.words)[k]
    for k in rolled(template.placeholder_count):
        number, scale, shift, divisor, factor = read_fields(Substitution, template.substitutions, k)
        copy[Words(template.places)[k]] = _quotient(numbers[number] * scale + shift, divisor) * factor
    return read_fields(Launch, copy.address)


def run(launch: Launch, arrays: Word) -> Word:
    routine, team, threads, task, job, pieces = launch
    return branch(
        routine.equals(0),
        lambda: invoke(task, (job, arrays, 0, pieces)),
        lambda: invoke(routine, (team, threads, task, job, arrays, pieces)),
    )


def _addresses(arrays: Word) -> Word:
    """From a tuple of NumPy arrays to a table of where their numbers start, with room for a header before it.

    This is `PyArray_DATA(PyTuple_GET_ITEM(arrays, k))`. C extensions inline both macros, so the offsets are
    part of the ABI. Passing arrays as Numba's arguments would compile once for each dtype, rank and layout.
    """
    count, items = Words(arrays + object.__basicsize__)[0], Words(arrays + tuple.__basicsize__)
    table = Words(words_on_stack(count + HEADER_BYTES // WORD).address + HEADER_BYTES)
    for k in rolled(count):
        table[k] = Words(items[k] + object.__basicsize__)[0]
    return table.address


def _enter(none: Word, arguments: Word, count: Word) -> Word:
    """The function `(template's address, *numbers, arrays)`."""
    builder, objects, integers = none.builder, Words(arguments), words_on_stack(count)
    for k in rolled(count - 1):
        integers[k] = call_python(builder, "PyLong_AsSsize_t", objects[k])
    template, arrays = read_fields(_Template, integers[0]), _addresses(objects[count - 1])
    launch, callers_mode = _filled(template, Words(integers.address + WORD)), enter_default_mode(builder)
    release_gil(arrays, Words(template.main_thread)[0])
    status = run(launch, arrays)
    take_gil(arrays)
    restore_mode(builder, callers_mode)
    with when(was_interrupted(arrays), likely=False):
        builder.ret(none.like(0).llvm)
    return branch(
        status.equals(0), lambda: new_reference(none), lambda: call_python(builder, "PyErr_NoMemory")
    )


class _Address(int):
    """The address of a table, which it keeps alive."""

    table: Table


def entry(launch: Launch) -> OpenLauncher:
    """A function `(*numbers, arrays)` that releases the GIL and checks nothing. Ctrl-C stops it."""
    template = _template(Table([launch]))
    address = _Address(template.address)
    address.table = template
    return functools.partial(built_in(_enter), address)
