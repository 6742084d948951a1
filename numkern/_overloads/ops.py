"""The array ops as functions that `@njit` code can call, and which `TypedCall` serves each kind of op."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from .._cpu.engine.linked import Frame
from .._op_types.batched.op import BatchedOp
from .._op_types.batched.sampling import SamplingOp
from .._op_types.op import OPS, Op
from .._op_types.slices.loss import LossOp
from .._op_types.slices.op import SliceOp
from .._op_types.slices.scan import ScanOp
from .._op_types.tables.op import TableOp
from .._runtime.numba_internals import declare_global
from .batched import BatchedCall
from .call import TypedCall, refusal
from .callables import KnownFunction, bound
from .losses import LossCall
from .results import new_results, stored_results
from .sampling import SamplingCall
from .scans import ScanCall
from .slices import SliceCall
from .tables import TableCall

_CALLS: dict[type[Op], type[TypedCall]] = {
    SliceOp: SliceCall,
    ScanOp: ScanCall,
    LossOp: LossCall,
    BatchedOp: BatchedCall,
    SamplingOp: SamplingCall,
    TableOp: TableCall,
}


def one_or_tuple(kinds: list[Any]) -> Any:
    return kinds[0] if len(kinds) == 1 else types.Tuple(kinds)


class OpType(KnownFunction):
    """If it is `tolerant`, a numerical fault gives NaN instead of raising."""

    def __init__(self, op_name: str, tolerant: bool) -> None:
        self.op_name, self.tolerant = op_name, tolerant
        super().__init__(f"numkern.{op_name}{'(tolerant)' * tolerant}")

    @property
    def op(self) -> Op:
        return OPS[self.op_name]

    def call(self, kinds: Any) -> TypedCall:
        """From the types of all the op's parameters."""
        return _call(self, tuple(kinds))

    def typed(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kinds = bound(self.op_name, self.op.signature, args, keywords)
        call = self.call(kinds.values())
        if not call.has("out"):
            return one_or_tuple([result.type for result in call.results]), kinds
        if len(call.results) > 1:
            raise call.error("out cannot be used where there are several results")
        call.check_out(kinds["out"], call.results[0])
        return kinds["out"], kinds

    def emit(self, frame: Frame, signature: Any, values: tuple[ir.Value, ...]) -> ir.Value:
        call = self.call(signature.args)
        given = dict(zip(call.kinds, values, strict=True))
        point = call.at(frame, given)
        if call.has("out"):
            outs, inputs = [(call.kinds["out"], given["out"])], list(point.arrays.values())
            return stored_results(
                frame, outs, point.shapes, point.value, inputs, point.value_in_place, point.may_fail
            )[0]
        made = new_results(frame, call.results, point.shapes, point.value)
        return (
            made[0]
            if len(made) == 1
            else frame.context.make_tuple(frame.builder, signature.return_type, made)
        )


@functools.lru_cache(256)  # Numba types a call several times
def _call(callee: OpType, kinds: tuple[Any, ...]) -> TypedCall:
    op = callee.op
    for kind in type(op).__mro__:
        if kind in _CALLS:
            return _CALLS[kind](op, dict(zip(op.signature.parameters, kinds, strict=True)), callee.tolerant)
    raise refusal(op.name, "it is not supported")


def declare(function: Callable[..., Any], callee: KnownFunction) -> None:
    declare_global(function, callee)
    callee.register()


@functools.cache
def lenient(function: Callable[..., Any]) -> Callable[..., Any]:
    """The op with NaN for each item that has a numerical fault, to call or to linearize in `@njit` code."""
    op = OPS[function.__name__]

    def tolerant(*args: Any, **keywords: Any) -> Any:
        return op.tolerant.evaluate(op.tolerant.bind(*args, **keywords))

    declare(tolerant, OpType(op.name, True))
    return tolerant


def declare_ops() -> None:
    for op in OPS.values():
        declare(op.function, OpType(op.name, False))
