"""Numba's type for a Gaussian, and its way in and out of compiled code.

Full and diagonal Gaussians share the type, so that a loop can rebind one to the other.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    make_attribute_wrapper,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from ..._dispatch.devices import CPU
from ..._distributions.factors.dense import Dense
from ..._distributions.factors.diagonal import Diagonal
from ..._distributions.normal import DiagonalNormal, Gaussian, MultivariateNormal
from ..._runtime.numba_internals import as_dtype, borrowed, lower_constant, unpack_tuple

# `_spread` is the Cholesky factor. A diagonal Gaussian has two rows there: its variances, and its `scales`.
_FIELDS = "loc", "_spread", "_half_logdet", "_is_diagonal"


class GaussianType(types.Type):
    def __init__(self, dtype: np.dtype) -> None:
        self.precision, number = dtype, numba.from_dtype(dtype)
        vector, matrix = (types.Array(number, ndim, "C", readonly=True) for ndim in (1, 2))
        # Numba cannot hand a structure that holds a boolean to a parallel loop.
        self.fields = types.Tuple((vector, matrix, number, types.int64))
        super().__init__(f"numkern.Gaussian({dtype})")


@register_model(GaussianType)
class _Model(models.StructModel):
    """It is laid out as the tuple of its fields is."""

    def __init__(self, manager: Any, kind: GaussianType) -> None:
        super().__init__(
            manager,
            kind,
            [(name.lstrip("_"), field) for name, field in zip(_FIELDS, kind.fields, strict=True)],
        )


for _name in _FIELDS:
    make_attribute_wrapper(GaussianType, _name.lstrip("_"), _name)


@intrinsic
def assemble(typing: Any, *fields: Any) -> Any:
    """A Gaussian of these fields, which it keeps without a copy."""
    kind = GaussianType(as_dtype(fields[0].dtype))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(unpack_tuple(builder, arguments[0]), fields, kind.fields, strict=True)
        values = [context.cast(builder, *each) for each in given]
        return borrowed(context, builder, kind, context.make_tuple(builder, kind.fields, values))

    return kind(types.StarArgTuple(fields)), lower


@typeof_impl.register(Gaussian)
def _type_of(gaussian: Gaussian, context: Any) -> GaussianType:
    factor, dtype = gaussian._parameters.own.factor, gaussian._parameters.dtype
    if gaussian.batch_shape or dtype.itemsize < 4 or factor.device is not CPU:
        raise ValueError(
            f"a Gaussian in @njit code must be unbatched, on the CPU, and float32 or float64, not {gaussian}"
        )
    if not isinstance(factor, Dense | Diagonal):
        raise ValueError(f"a Gaussian in @njit code must be neither low-rank nor singular, as {gaussian} is")
    return GaussianType(dtype)


def _fields_of(gaussian: Gaussian) -> tuple[Any, ...]:
    loc, factor = gaussian._parameters.own
    spread = np.stack([factor.noise, factor.scales]) if isinstance(factor, Diagonal) else factor.tril
    arrays = (np.require(each, requirements=("C", "A")) for each in (loc, spread))
    return *arrays, factor.half_logdet[()], int(isinstance(factor, Diagonal))


def _from_fields(fields: tuple[Any, ...]) -> Gaussian:
    loc, spread, _, is_diagonal = fields
    return DiagonalNormal(loc, spread[0]) if is_diagonal else MultivariateNormal(loc, scale_tril=spread)


def _call_python(python: Any, function: Any, argument: Any) -> Any:
    callee = python.unserialize(python.serialize_object(function))
    result = python.call_function_objargs(callee, [argument])
    python.decref(callee)
    return result


@unbox(GaussianType)
def _unbox(kind: GaussianType, gaussian: Any, c: Any) -> Any:
    fields = _call_python(c.pyapi, _fields_of, gaussian)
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
def _constant(context: Any, builder: Any, kind: GaussianType, gaussian: Gaussian) -> Any:
    return context.get_constant_generic(builder, kind.fields, _fields_of(gaussian))
