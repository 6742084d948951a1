"""Raw memory and calls by address, which let one compiled routine serve arrays of any type and shape."""

from __future__ import annotations

import array
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from llvmlite import ir

from numkern._ir.placeholders import Placeholder
from numkern._lanes.statements import when
from numkern._lanes.values import INT32, INT64, LoopWatcher, Word, call_llvm

from .checked_access import ALLOCATE, RELEASE, announce, checked_size
from .memory import read_word

T = TypeVar("T")
WORD = 8
_LEAST_FOR_HUGE_PAGES, _MADV_HUGEPAGE = 2**22, 14
_POINTER = ir.IntType(8).as_pointer()


class Table:
    """Rows of 64-bit integers at a fixed address. A cell may be another table, which it then keeps alive."""

    def __init__(self, rows: Iterable[Iterable[int | Table]]) -> None:
        self.cells = [cell for row in rows for cell in row]
        self._inner: list[Table] = []
        self.has_placeholders = False
        words: list[Any] = self.cells.copy()
        for place, cell in enumerate(words):
            if type(cell) is Table:
                self._inner.append(cell)
                words[place] = cell.address
                self.has_placeholders |= cell.has_placeholders
            elif type(cell) is Placeholder:
                self.has_placeholders = True
        self._array = array.array("q", words)
        self.address: int = self._array.buffer_info()[0]

    def spans(self) -> Iterator[tuple[int, int]]:
        """Where this table starts and ends, and each one that it holds."""
        yield self.address, self.address + WORD * len(self.cells)
        for table in self._inner:
            yield from table.spans()


class Words:
    """The integers from `address` on, to index. The bounds checks leave them alone."""

    def __init__(self, address: Word) -> None:
        self.address = address

    def __getitem__(self, index: Word | int) -> Word:
        return read_word(self.address + index * WORD)

    def __setitem__(self, index: Word | int, value: Word | int) -> None:
        builder, address = self.address.builder, self.address + index * WORD
        builder.store(address.like(value).llvm, builder.inttoptr(address.llvm, INT64.as_pointer()))


def read_fields(fields: Callable[..., T], address: Word, row: Word | int = 0) -> T:
    """A row of the table of named tuples at `address`."""
    count = len(fields._fields)  # type: ignore[attr-defined]
    cells = Words(address + row * (count * WORD))
    return fields(*(cells[k] for k in range(count)))


def write_fields(address: Word, fields: Iterable[Word | int]) -> None:
    for k, field in enumerate(fields):
        Words(address)[k] = field


class Watcher(LoopWatcher):
    """A builder that is also told of calls of other routines, and of the work space that it holds."""

    def watch_call(self) -> None:
        raise NotImplementedError

    def watch_allocation(self, address: Word) -> None:
        raise NotImplementedError

    def watch_release(self, address: Word) -> None:
        raise NotImplementedError


def invoke(address: Word, arguments: tuple[Word | int, ...]) -> Word:
    """Call the routine at `address`."""
    builder = address.builder
    if isinstance(builder, Watcher):
        builder.watch_call()
    function = builder.inttoptr(address.llvm, ir.FunctionType(INT64, [INT64] * len(arguments)).as_pointer())
    return Word(builder, builder.call(function, [address.like(argument).llvm for argument in arguments]))


def allocate(size: Word) -> Word:
    """`malloc`: the address of `size` bytes, or 0."""
    builder = size.builder
    address = Word(builder, builder.ptrtoint(call_llvm(builder, "malloc", _POINTER, size.llvm), INT64))
    announce(ALLOCATE, address, size)
    return address


def release(address: Word) -> None:
    if isinstance(address.builder, Watcher):
        address.builder.watch_release(address)
    announce(RELEASE, address)
    call_llvm(address.builder, "free", ir.VoidType(), address.builder.inttoptr(address.llvm, _POINTER))


def work_space(size: Word) -> Word:
    """`allocate`, and return 1 from the routine if there is no memory."""
    address = allocate(size)
    with when(address.equals(0), likely=False):
        size.builder.ret(INT64(1))
    if sys.platform == "linux":  # as NumPy does: a fault for each small page can take longer than the work
        with when(size > _LEAST_FOR_HUGE_PAGES, likely=False):
            first = (address + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
            pages = first.llvm, (size - (first - address)).llvm
            call_llvm(size.builder, "madvise", INT32, *pages, INT32(_MADV_HUGEPAGE))
    if isinstance(size.builder, Watcher):
        size.builder.watch_allocation(address)
    return address


def copy_bytes(target: Word, source: Word, size: Word) -> None:
    pointers = [size.builder.inttoptr(address.llvm, _POINTER) for address in (target, source)]
    count = checked_size(target, source, size)
    call_llvm(size.builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, count, ir.IntType(1)(0))


def array_data(arrays: Word, index: Word | int) -> Word:
    """Where the numbers of a launch's array number `index` start."""
    return read_word(arrays + index * WORD)
