"""The processor's floating-point mode, which each thread has for itself and a new thread inherits.

Other libraries change it: XLA's threads and `torch.set_flush_denormal` flush subnormal numbers to zero.
numkern computes and compiles in IEEE 754's default mode, and then puts the caller's back.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

from llvmlite import binding, ir

from .numba_internals import Code, alloca_once, code_in, compiler_lock, library_from, processor

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_ON_X86, _ON_ARM = processor[0].startswith("x86"), processor[0].startswith(("aarch64", "arm64"))
# x86's register also collects flags for the exceptions that have occurred, which are no part of the mode.
_MODE_BITS, _DEFAULT = (0xFFC0, 0x1F80) if _ON_X86 else (-1, 0)

binding.initialize_native_asmparser()


def _on_mxcsr(builder: ir.IRBuilder, instruction: str, cell: ir.Value) -> None:
    builder.asm(
        ir.FunctionType(ir.VoidType(), [cell.type]), f"{instruction} ($0)", "r,~{memory}", [cell], True
    )


def _read(builder: ir.IRBuilder) -> ir.Value:
    if _ON_X86:
        _on_mxcsr(builder, "stmxcsr", cell := alloca_once(builder, _INT32))
        return builder.zext(builder.load(cell), _INT64)
    if _ON_ARM:
        return builder.asm(ir.FunctionType(_INT64, []), "mrs $0, fpcr", "=r", [], True)
    return _INT64(_DEFAULT)


def _write(builder: ir.IRBuilder, mode: ir.Value) -> None:
    if _ON_X86:
        builder.store(builder.trunc(mode, _INT32), cell := alloca_once(builder, _INT32))
        _on_mxcsr(builder, "ldmxcsr", cell)
    elif _ON_ARM:
        builder.asm(ir.FunctionType(ir.VoidType(), [_INT64]), "msr fpcr, $0", "r,~{memory}", [mode], True)


def _write_if_unusual(builder: ir.IRBuilder, callers: ir.Value, mode: ir.Value) -> None:
    """Writing stalls the processor, and nearly every caller is in the default mode already."""
    unusual = builder.icmp_unsigned("!=", builder.and_(callers, _INT64(_MODE_BITS)), _INT64(_DEFAULT))
    with builder.if_then(unusual, likely=False):
        _write(builder, mode)


def enter_default_mode(builder: ir.IRBuilder) -> ir.Value:
    """Write instructions that switch to the default mode. Gives the mode for `restore_mode`."""
    _write_if_unusual(builder, callers := _read(builder), _INT64(_DEFAULT))
    return callers


def restore_mode(builder: ir.IRBuilder, callers: ir.Value) -> None:
    _write_if_unusual(builder, callers, callers)


@functools.cache
def _switch() -> tuple[Callable[[int], int], Code]:
    """A function that sets the mode and returns the one before, with the code that it needs kept alive."""
    name = "numkern_switch_mode"

    def fill(module: ir.Module) -> None:
        function = ir.Function(module, ir.FunctionType(_INT64, [_INT64]), name)
        builder = ir.IRBuilder(function.append_basic_block())
        before = _read(builder)
        _write(builder, function.args[0])
        builder.ret(before)

    with compiler_lock:
        code = code_in(library_from(name, fill), name)
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address), code


@contextlib.contextmanager
def default_mode() -> Iterator[None]:
    """For arithmetic in Python, such as a formula's constants, which go into code that is kept on disk."""
    switch, _ = _switch()
    callers = switch(_DEFAULT)
    try:
        yield
    finally:
        switch(callers)
