"""The argument `groups` in `@njit` code: labels, or a `Groups` that was made in Python."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from .._cpu.engine.linked import Frame, Grouping, grouping_of
from .._cpu.runtime.native import Words
from .._lanes.values import INT64, Word
from .._op_types.groups import Groups
from .._runtime.numba_internals import lower_constant, unpack_tuple

_INTEGERS = types.Array(types.int64, 1, "C", readonly=True)
_PARTS = types.Tuple([_INTEGERS, _INTEGERS, types.int64])
_IN_ORDER = np.empty(0, np.int64)


class GroupsType(types.Type):
    """Numba's type for a `Groups`. It is held as the tuple that `_parts` gives."""

    def __init__(self) -> None:
        super().__init__("numkern.Groups")


def _parts(groups: Groups) -> tuple[np.ndarray, np.ndarray, int]:
    return groups._lengths, _IN_ORDER if groups._order is None else groups._order, groups.size


register_model(GroupsType)(lambda manager, kind: models.TupleModel(manager, _PARTS))
typeof_impl.register(Groups)(lambda groups, context: GroupsType())


@unbox(GroupsType)
def _unbox(kind: GroupsType, groups: ir.Value, boxing: Any) -> NativeValue:
    python = boxing.pyapi
    function = python.unserialize(python.serialize_object(_parts))
    parts = python.call_function_objargs(function, [groups])
    native = boxing.unbox(_PARTS, parts)
    python.decref(function)
    python.decref(parts)
    return native


@lower_constant(GroupsType)
def _constant(context: Any, builder: ir.IRBuilder, kind: GroupsType, groups: Groups) -> ir.Value:
    *arrays, size = _parts(groups)
    held = [context.make_constant_array(builder, _INTEGERS, array) for array in arrays]
    return context.make_tuple(builder, _PARTS, [*held, INT64(size)])


def check_groups(kind: Any) -> None:
    labels = isinstance(kind, types.Array) and kind.ndim == 1 and isinstance(kind.dtype, types.Integer)
    if not (labels or isinstance(kind, GroupsType)):
        raise TypeError(f"groups must be a Groups or a 1-D array of integers, not {kind}")


def as_grouping(frame: Frame, kind: Any, value: ir.Value) -> Grouping:
    if not isinstance(kind, GroupsType):
        return grouping_of(frame, frame.array(kind, value))
    *arrays, size = unpack_tuple(frame.builder, value, len(_PARTS))
    lengths, order = (frame.array(_INTEGERS, each) for each in arrays)
    places = Words(lengths.address), Words(order.address)
    return Grouping(lengths.size, Word(frame.builder, size), *places, order.size > 0)
