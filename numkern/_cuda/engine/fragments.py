"""A fragment is the entries of one operand that a thread holds in registers.

Loops over one are unrolled here, while the code is generated. Left to the optimiser, a long loop might
keep its index, and the fragment would move to local memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from ..runtime.toolkit import device, intrinsic, models, register_model, types


class FragmentType(types.Type):
    def __init__(self, real: types.Type, count: int) -> None:
        self.real, self.count = real, count
        super().__init__(f"fragment_{real}_{count}")


@register_model(FragmentType)
class _FragmentModel(models.PrimitiveModel):
    def __init__(self, manager: Any, fragment: FragmentType) -> None:
        number = manager.lookup(fragment.real).get_value_type()
        super().__init__(manager, fragment, ir.ArrayType(number, fragment.count))


Fragment = Any
Operand: TypeAlias = list[ir.Value] | ir.Value | None  # a number for each entry, one for all, or absent


class Unroller:
    """Writes calls of device functions on the numbers of a precision `real`."""

    def __init__(self, context: Any, builder: ir.IRBuilder, real: types.Type) -> None:
        self.context, self.builder, self.real = context, builder, real

    def unpack(self, aggregate: ir.Value) -> list[ir.Value]:
        return [self.builder.extract_value(aggregate, k) for k in range(len(aggregate.type.elements))]

    def pack(self, items: Sequence[ir.Value]) -> ir.Value:
        aggregate = ir.ArrayType(items[0].type, len(items))(ir.Undefined)
        for k, item in enumerate(items):
            aggregate = self.builder.insert_value(aggregate, item, k)
        return aggregate

    def call(self, function: Any, operands: Sequence[Operand]) -> list[ir.Value]:
        """The function's results. It gets whole fragments."""
        context, builder = self.context, self.builder
        callee = (
            function
            if isinstance(function, types.Type)
            else context.typing_context.resolve_value_type(function)
        )
        given = tuple(map(self._type_of, operands))
        signature = context.typing_context.resolve_function_type(callee, given, {})
        values = [
            self.pack(each) if isinstance(each, list) else each or context.get_dummy_value()
            for each in operands
        ]
        returned, kind = context.get_function(callee, signature)(builder, values), signature.return_type
        results = (
            zip(self.unpack(returned), kind, strict=True)
            if isinstance(kind, types.BaseTuple)
            else [(returned, kind)]
        )
        return [context.cast(builder, value, value_type, self.real) for value, value_type in results]

    def _type_of(self, operand: Operand) -> types.Type:
        if isinstance(operand, list):
            return FragmentType(self.real, len(operand))
        return types.none if operand is None else self.real

    def map(self, function: Any, operands: Sequence[Operand], count: int) -> list[list[ir.Value]]:
        """A fragment for each of the function's results. It gets one entry at a time."""
        calls = [
            self.call(function, [each[k] if isinstance(each, list) else each for each in operands])
            for k in range(count)
        ]
        return [list(results) for results in zip(*calls, strict=True)]

    def add_up(self, terms: list[ir.Value]) -> ir.Value:
        return tree(self.builder.fadd, terms)


def tree(combine: Callable[[ir.Value, ir.Value], ir.Value], items: list[ir.Value]) -> ir.Value:
    half = len(items) // 2
    return combine(tree(combine, items[:half]), tree(combine, items[half:])) if half else items[0]


def _reducer(reduce: Callable[[Unroller, list[ir.Value]], ir.Value]) -> Any:
    def typed(typing_context: Any, function: Any, operands: Any) -> Any:
        fragment = next(each for each in operands if isinstance(each, FragmentType))
        returned = typing_context.resolve_function_type(
            function, (fragment.real,) * len(operands), {}
        ).return_type
        several = isinstance(returned, types.BaseTuple)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            code = Unroller(context, builder, fragment.real)
            given = [
                code.unpack(value) if kind == fragment else context.cast(builder, value, kind, fragment.real)
                for value, kind in zip(code.unpack(arguments[1]), operands, strict=True)
            ]
            results = [reduce(code, terms) for terms in code.map(function, given, fragment.count)]
            return code.pack(results) if several else results[0]

        return (types.UniTuple(fragment.real, len(returned)) if several else fragment.real)(
            function, operands
        ), lower

    return intrinsic(typed)


@device
def larger(x: float, y: float) -> float:
    """On the device this is `fmax`, in which NaN loses."""
    return max(x, y)


# Each takes a device function and a tuple of fragments and numbers, and reduces the function's results.
total = _reducer(Unroller.add_up)
highest = _reducer(lambda code, terms: tree(lambda x, y: code.call(larger, (x, y))[0], terms))
