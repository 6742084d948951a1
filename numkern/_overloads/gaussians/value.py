"""Numba's type for a Gaussian, and its way in and out of compiled code.

Full, diagonal and singular Gaussians share their fields, so that a loop can rebind one to another.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    lower_cast,
    make_attribute_wrapper,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from ..._dispatch.devices import CPU
from ..._distributions.factors.batches import wide
from ..._distributions.factors.diagonal import Diagonal
from ..._distributions.factors.low_rank import LowRank
from ..._distributions.normal import DiagonalNormal, Gaussian, MultivariateNormal, from_origins
from ..._distributions.singular import roots
from ..._distributions.singular.factor import Degenerate
from ..._runtime.numba_internals import as_dtype, borrowed, lower_constant, unpack_tuple

# A Gaussian's `_kind` says what its `_spread` holds.
FULL = 0  # the Cholesky factor
DIAGONAL = 1  # two rows: the variances, and `Diagonal.scales`
SINGULAR = 2  # the parts of a `roots.Root`: three square matrices, one under the other, and then the leeway
_FIELDS = "loc", "_spread", "_half_logdet", "_kind"


class GaussianType(types.Type):
    """Numba's type for a Gaussian.

    Only code that has a Gaussian which `may_be_singular` compiles the algebra for that.
    """

    def __init__(self, dtype: np.dtype, may_be_singular: bool = False) -> None:
        self.precision, self.may_be_singular, number = dtype, may_be_singular, numba.from_dtype(dtype)
        vector, matrix = (types.Array(number, ndim, "C", readonly=True) for ndim in (1, 2))
        self.fields = types.Tuple((vector, matrix, number, types.int64))
        super().__init__(f"numkern.Gaussian({dtype}{', may be singular' * may_be_singular})")

    def unify(self, context: Any, other: Any) -> GaussianType | None:
        if isinstance(other, GaussianType) and other.precision == self.precision:
            return GaussianType(self.precision, may_be_singular=True)
        return None


@lower_cast(GaussianType, GaussianType)
def _cast(context: Any, builder: ir.IRBuilder, source: GaussianType, target: GaussianType, value: Any) -> Any:
    return value


@register_model(GaussianType)
class _GaussianModel(models.StructModel):
    """It is laid out as the tuple of its fields is."""

    def __init__(self, manager: Any, kind: GaussianType) -> None:
        super().__init__(
            manager,
            kind,
            [(name.lstrip("_"), field) for name, field in zip(_FIELDS, kind.fields, strict=True)],
        )


for _name in _FIELDS:
    make_attribute_wrapper(GaussianType, _name.lstrip("_"), _name)


def _assembler(may_be_singular: bool) -> Any:
    def assemble(typing: Any, *fields: Any) -> Any:
        """A Gaussian of these fields, which it keeps without a copy."""
        kind = GaussianType(as_dtype(fields[0].dtype), may_be_singular)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            given = zip(unpack_tuple(builder, arguments[0]), fields, kind.fields, strict=True)
            values = [context.cast(builder, *each) for each in given]
            return borrowed(context, builder, kind, context.make_tuple(builder, kind.fields, values))

        return kind(types.StarArgTuple(fields)), lower

    return intrinsic(assemble)


assemble, assemble_any_rank = _assembler(False), _assembler(True)


@typeof_impl.register(Gaussian)
def _type_of(gaussian: Gaussian, context: Any) -> GaussianType:
    factor, dtype = gaussian._parameters.own.factor, gaussian._parameters.dtype
    if gaussian.batch_shape or dtype.itemsize < 4 or factor.device is not CPU:
        raise ValueError(
            f"a Gaussian in @njit code must be unbatched, on the CPU, and float32 or float64, not {gaussian}"
        )
    if isinstance(factor, LowRank):
        raise ValueError(f"a Gaussian in @njit code must not be low-rank, as {gaussian} is")
    return GaussianType(dtype, isinstance(factor, Degenerate))


def fields_of(gaussian: Gaussian) -> tuple[Any, ...]:
    loc, factor = gaussian._parameters.own
    if isinstance(factor, Degenerate):
        with CPU.computing():
            *squares, leeway, _ = roots.root_of(factor, loc.dtype)
            kind, spread = SINGULAR, np.concatenate([*squares, leeway.T], dtype=loc.dtype)
    elif isinstance(factor, Diagonal):
        kind, spread = DIAGONAL, np.stack([factor.noise, factor.scales])
    else:
        kind, spread = FULL, factor.tril
    arrays = (np.require(each, requirements=("C", "A")) for each in (loc, spread))
    return *arrays, loc.dtype.type(factor.half_logdet), kind


def _from_fields(fields: tuple[Any, ...]) -> Gaussian:
    loc, spread, _, kind = fields
    if kind != SINGULAR:
        return (
            DiagonalNormal(loc, spread[0]) if kind == DIAGONAL else MultivariateNormal(loc, scale_tril=spread)
        )
    with CPU.computing():
        matrix, basis, errors = np.split(wide(spread[:-1]), 3)
        root = roots.Root(matrix, basis, errors, wide(spread[-1:].T))
        return from_origins(loc.copy(), roots.reduced(root, loc.dtype)._asdict())


def _call_python(python: Any, function: Any, argument: Any) -> Any:
    callee = python.unserialize(python.serialize_object(function))
    result = python.call_function_objargs(callee, [argument])
    python.decref(callee)
    return result


@unbox(GaussianType)
def _unbox(kind: GaussianType, gaussian: Any, c: Any) -> Any:
    fields = _call_python(c.pyapi, fields_of, gaussian)
    with c.builder.goto_entry_block():
        found = c.builder.alloca(c.context.get_value_type(kind))
    with c.builder.if_then(c.builder.icmp_unsigned("!=", fields, fields.type(None))):
        c.builder.store(c.unbox(kind.fields, fields).value, found)
        c.pyapi.decref(fields)
    return NativeValue(c.builder.load(found), is_error=c.pyapi.c_api_error())


@box(GaussianType)
def _box(kind: GaussianType, value: Any, c: Any) -> Any:
    fields = c.box(kind.fields, value)
    gaussian = _call_python(c.pyapi, _from_fields, fields)
    c.pyapi.decref(fields)
    return gaussian


@lower_constant(GaussianType)
def _constant(context: Any, builder: ir.IRBuilder, kind: GaussianType, gaussian: Gaussian) -> Any:
    return context.get_constant_generic(builder, kind.fields, fields_of(gaussian))
