"""Teach Numba the vector type, its operators, and functions written on it.

A `@traced` function is plain Python over the classes in `values`. Called from a kernel, it runs once
at compile time and leaves its instructions in place. Unlike an overload it needs no compilation of its
own, which keeps a first call short.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from numkern import _lanes
from numkern._lanes.values import FLOAT_TYPES, Mask, Number, Value, Vector, Word
from numkern._runtime.numba_internals import data_models

F = TypeVar("F", bound=Callable[..., Any])


class VectorType(types.Type):
    def __init__(self, precision: np.dtype, lanes: int) -> None:
        self.precision, self.lanes = precision, lanes
        super().__init__(f"vector_{precision}_{lanes}")


class MaskType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"mask_{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(
            manager, numba_type, ir.VectorType(FLOAT_TYPES[numba_type.precision], numba_type.lanes)
        )


@register_model(MaskType)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: MaskType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.IntType(1), numba_type.lanes))


def _wrap(builder: ir.IRBuilder, numba_type: types.Type, llvm: ir.Value) -> Any:
    if isinstance(numba_type, types.NoneType | types.Omitted):
        return None
    if isinstance(numba_type, types.BaseTuple):
        items = [_wrap(builder, item, builder.extract_value(llvm, i)) for i, item in enumerate(numba_type)]
        named = isinstance(numba_type, types.BaseNamedTuple)
        return numba_type.instance_class(*items) if named else tuple(items)
    if hasattr(numba_type, "wrap"):  # a type from outside this package
        return numba_type.wrap(builder, llvm)
    if isinstance(numba_type, VectorType):
        return Vector(builder, llvm)
    if isinstance(numba_type, MaskType):
        return Mask(builder, llvm)
    return {types.int64: Word, types.float64: Number}[types.unliteral(numba_type)](builder, llvm)


def _type_of(value: Any) -> types.Type:
    if value is None:
        return types.none
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in value], type(value))
    if isinstance(value, Vector):
        return VectorType(value.dtype, value.lanes)
    if isinstance(value, Mask):
        return (
            MaskType(value.llvm.type.count) if isinstance(value.llvm.type, ir.VectorType) else types.boolean
        )
    return getattr(value, "numba_type", types.int64)


def _unwrap(context: Any, builder: ir.IRBuilder, value: Value | tuple[Any, ...] | None) -> ir.Value:
    if value is None:
        return context.get_dummy_value()
    if isinstance(value, tuple):
        return context.make_tuple(
            builder, _type_of(value), [_unwrap(context, builder, item) for item in value]
        )
    return value.llvm


@functools.cache
def _result_type(function: Callable[..., Any], argument_types: tuple[types.Type, ...]) -> types.Type:
    """Found by a rehearsal in a function that is thrown away."""
    signature = ir.FunctionType(ir.VoidType(), [data_models[t].get_value_type() for t in argument_types])
    rehearsal = ir.Function(ir.Module(), signature, "rehearsal")
    builder = ir.IRBuilder(rehearsal.append_basic_block())
    return _type_of(function(*map(functools.partial(_wrap, builder), argument_types, rehearsal.args)))


def _lowering(function: Callable[..., Any]) -> Callable[..., ir.Value]:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        values = map(functools.partial(_wrap, builder), signature.args, arguments)
        return _unwrap(context, builder, function(*values))

    return lower


def _declare(function: Callable[..., Any], meaning: Callable[..., Any], accepts: Callable[..., bool]) -> None:
    def typer(*argument_types: types.Type) -> types.Type | None:
        return _result_type(meaning, argument_types) if accepts(*argument_types) else None

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)


def traced(function: F) -> F:
    """Make `function` callable from kernels too, with all its arguments given by position."""
    _declare(function, function, lambda *argument_types: True)
    lower_builtin(function, types.VarArg(types.Any))(_lowering(function))
    return function


def declare_operator(name: str, *signatures: tuple[type, ...], meaning: Any = None) -> None:
    """Give kernels an operator, `abs` or `len` on these Numba types. By default it means what Python does."""
    function = getattr(builtins if name in ("len", "abs") else operator, name)

    def accepts(*found: types.Type) -> bool:
        return any(len(found) == len(wanted) and all(map(isinstance, found, wanted)) for wanted in signatures)

    _declare(function, meaning or function, accepts)
    for signature in signatures:
        lower_builtin(function, *signature)(_lowering(meaning or function))


for _name in ("add", "iadd", "sub", "isub", "mul", "imul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"):
    declare_operator(_name, (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType))
for _name in ("and_", "or_"):
    declare_operator(_name, (MaskType, MaskType))
declare_operator("neg", (VectorType,))
declare_operator("invert", (MaskType,))
declare_operator("abs", (VectorType,))
for _function in (getattr(_lanes, _name) for _name in _lanes.__all__):
    if inspect.isfunction(_function):
        traced(_function)
