"""A fragment is the entries of one operand that a thread holds in registers.

Loops over one are unrolled here, while the code is generated. Left to the optimiser, a long loop might
keep its index, and the fragment would move to local memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ..runtime.toolkit import models, register_model, types


class FragmentType(types.Type):
    def __init__(self, real: types.Type, count: int) -> None:
        self.real, self.count = real, count
        super().__init__(f"fragment_{real}_{count}")


@register_model(FragmentType)
class _FragmentModel(models.PrimitiveModel):
    def __init__(self, manager: Any, fragment: FragmentType) -> None:
        number = manager.lookup(fragment.real).get_value_type()
        super().__init__(manager, fragment, ir.ArrayType(number, fragment.count))


class Unroller:
    """Takes aggregates apart and puts them together, in a kernel whose precision is `real`."""

    def __init__(self, context: Any, builder: ir.IRBuilder, real: types.Type) -> None:
        self.context, self.builder, self.real = context, builder, real

    def unpack(self, aggregate: ir.Value) -> list[ir.Value]:
        return [self.builder.extract_value(aggregate, k) for k in range(len(aggregate.type.elements))]

    def pack(self, items: Sequence[ir.Value]) -> ir.Value:
        aggregate = ir.ArrayType(items[0].type, len(items))(ir.Undefined)
        for k, item in enumerate(items):
            aggregate = self.builder.insert_value(aggregate, item, k)
        return aggregate
