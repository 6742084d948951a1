"""With NUMBA_BOUNDSCHECK=1, each access first asks the checker of the running call (`bounds_check.py`).

An access that is refused touches nothing. Without the switch, each function here emits no instruction.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import config

from numkern._lanes.values import INT64, Word, branch, call_llvm
from numkern._runtime.numba_internals import alloca_once, declared_function

CHECKED = bool(config.BOUNDSCHECK)
READ, WRITE, ALLOCATE, RELEASE = range(4)
_QUESTION = ir.FunctionType(INT64, [INT64] * 4)  # (checker, action, address, size)


def current_checker(module: ir.Module) -> ir.Value:
    """A global that holds the checker's address, or 0. It is weak, so all compiled code shares one."""
    if "numkern_checker" not in module.globals:
        variable = ir.GlobalVariable(module, INT64, "numkern_checker")
        variable.linkage, variable.initializer = "weak", INT64(0)
    return module.globals["numkern_checker"]


def _asker(module: ir.Module) -> ir.Function:
    """The first word of a checker is the routine that answers. With no checker, everything is allowed."""
    function = declared_function(module, ir.FunctionType(INT64, [INT64] * 3), "numkern_ask")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        checker = Word(builder, builder.load(current_checker(module)))

        def ask() -> Word:
            answer = builder.load(builder.inttoptr(checker.llvm, _QUESTION.as_pointer().as_pointer()))
            return Word(builder, builder.call(answer, [checker.llvm, *function.args]))

        builder.ret(branch(checker.equals(0), lambda: checker.like(1), ask).llvm)
    return function


def _ask(action: int, address: Word, size: Any) -> ir.Value:
    builder = address.builder
    answer = builder.call(_asker(builder.module), [INT64(action), address.llvm, address.like(size).llvm])
    return builder.trunc(answer, ir.IntType(1))


def _size_of(builder: ir.IRBuilder, llvm_type: ir.Type) -> Word:
    """Without the padding that would align the next one."""
    if isinstance(llvm_type, ir.VectorType):
        return _size_of(builder, llvm_type.element) * int(llvm_type.count)
    return Word(builder, builder.ptrtoint(builder.gep(llvm_type.as_pointer()(None), [INT64(1)]), INT64))


def announce(action: int, address: Word, size: Any = 0) -> None:
    """Tell the checker that work space begins or ends."""
    if CHECKED:
        _ask(action, address, size)


def checked_pointer(action: int, address: Word, llvm_type: ir.Type) -> ir.Value:
    """A pointer to `address`, or to spare room if that is refused."""
    builder = address.builder
    pointer = builder.inttoptr(address.llvm, llvm_type.as_pointer())
    if not CHECKED:
        return pointer
    allowed = _ask(action, address, _size_of(builder, llvm_type))
    return builder.select(allowed, pointer, alloca_once(builder, llvm_type))


def checked_mask(action: int, address: Word, vector: ir.VectorType, mask: ir.Value) -> ir.Value:
    """`mask`, or no lane at all if the stretch from its first to its last is refused."""
    if not CHECKED:
        return mask
    builder, itemsize = address.builder, _size_of(address.builder, vector.element)
    lanes = builder.zext(builder.bitcast(mask, ir.IntType(vector.count)), INT64)
    below, above = (
        Word(builder, call_llvm(builder, f"llvm.{count}.i64", INT64, lanes, ir.IntType(1)(0)))
        for count in ("cttz", "ctlz")
    )
    allowed = _ask(action, address + below * itemsize, (64 - above - below) * itemsize)
    return builder.select(allowed, mask, mask.type(None))


def checked_size(target: Word, source: Word, size: Word) -> ir.Value:
    """The size of a copy, or 0 if that is refused."""
    if not CHECKED:
        return size.llvm
    allowed = size.builder.and_(_ask(READ, source, size), _ask(WRITE, target, size))
    return size.builder.select(allowed, size.llvm, INT64(0))
