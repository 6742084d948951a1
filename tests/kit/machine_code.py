"""Compile a traced routine afresh, to read its code."""

from llvmlite import ir

from numkern._cpu.runtime import compiler
from numkern._runtime.first_use import undisturbed


def library_of(emit):
    """Numba's, which has `get_llvm_str` and `get_asm_str`. Code from the disk cache has neither."""
    with undisturbed():
        return compiler._trace(emit, emit.__name__, ir.IRBuilder).library
