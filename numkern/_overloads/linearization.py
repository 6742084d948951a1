"""`linearize` in `@njit` code, and the value and methods of what it returns.

A linearization holds the op's arguments, and room for the value, which is computed when it is first read.
A derivative starts again from the arguments, unless the value has left it some state.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import (
    box,
    infer_getattr,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    models,
    register_model,
)

from .._cpu.engine.linked import INDEX, Frame, NdArray, call_in_frame
from .._cpu.runtime.native import WORD, Words
from .._lanes.statements import when
from .._op_types.linearize import Linearization, checked_wrt, linearize
from .._runtime.numba_internals import AttributeTemplate, Signature, borrowed, unpack_tuple
from .call import Arrays, Emitter, TypedCall, known, refusal
from .callables import Callee, KnownFunction, bound, lowering
from .ops import OpType, declare
from .results import new_results, stored_results

# It holds whether the value has been computed, and then what that has left for the derivatives.
_STATE = types.Array(types.int64, 1, "C")
_METHODS = {name: inspect.signature(getattr(Linearization, name)) for name in ("vjp", "jvp", "hvp")}


class LinearizationType(types.Type):
    """Numba's type for a `Linearization`. `kinds` are the types of the op's parameters."""

    def __init__(self, callee: OpType, kinds: tuple[Any, ...], wrt: str | tuple[str, ...]) -> None:
        self.callee, self.kinds, self.wrt = callee, kinds, wrt
        super().__init__(f"Linearization({callee}, {', '.join(map(str, kinds))}, wrt={wrt!r})")

    @property
    def call(self) -> TypedCall:
        return self.callee.call(self.kinds)

    @property
    def names(self) -> tuple[str, ...]:
        return self.wrt if isinstance(self.wrt, tuple) else (self.wrt,)

    @property
    def parts(self) -> Any:
        """Of the tuple that holds it: the arguments, the value and the state."""
        held = (types.none if isinstance(kind, types.Omitted) else kind for kind in self.kinds)
        return types.Tuple([*held, self.call.results[0].array_type, _STATE])

    def unify(self, context: Any, other: Any) -> LinearizationType | None:
        """In a loop Numba first guesses an argument's type, and then widens it."""
        if not isinstance(other, LinearizationType) or (self.callee, self.wrt) != (other.callee, other.wrt):
            return None
        kinds = tuple(map(context.unify_pairs, self.kinds, other.kinds))
        if any(kind is None for kind in kinds) or self.call.results != other.call.results:
            return None
        return LinearizationType(self.callee, kinds, self.wrt)

    def unpacked(self, frame: Frame, value: ir.Value) -> tuple[Emitter, ir.Value, Words]:
        """The op at its arguments, the room for the value, and the state."""
        *values, kept, state = unpack_tuple(frame.builder, frame.builder.extract_value(value, 0))
        # `linearize` has checked them, and in compiled code no array changes its shape.
        frame.checks_shapes = False
        point = self.call.at(frame, dict(zip(self.call.kinds, values, strict=True)))
        frame.checks_shapes = True
        words = Words(frame.array(_STATE, state).address)
        point.use_state(words.address + WORD, words[0] > 0)
        return point, kept, words


def _holding(context: Any, builder: ir.IRBuilder, kind: Any, parts: ir.Value) -> ir.Value:
    return builder.insert_value(context.get_value_type(kind)(ir.Undefined), parts, 0)


class _Linearize(KnownFunction):
    def typed(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        callee, wrt = args[0] if args else None, keywords.pop("wrt", types.Omitted(None))
        if not isinstance(callee, OpType):
            raise refusal("linearize", f"f must be one of numkern's array ops, not {callee}")
        kinds = bound(callee.op_name, callee.op.signature, args[1:], keywords)
        return self._result(callee, tuple(kinds.values()), wrt), {"f": callee, **kinds, "wrt": wrt}

    @staticmethod
    def _result(callee: OpType, kinds: tuple[Any, ...], wrt: Any) -> LinearizationType:
        call = callee.call(kinds)
        if call.has("out"):
            raise call.error("linearize takes no out=; pass it to vjp, jvp or hvp")
        if isinstance(known(wrt), types.Type):
            raise call.error(f"wrt must be a constant name or tuple of names, not {wrt}")
        try:
            names = checked_wrt(known(wrt), call.op.function, call.differentiable, call.layouts, True)
        except (ValueError, NotImplementedError) as error:
            raise call.error(str(error)) from None
        if len(call.results) > 1:
            raise call.error("linearize does not take return_sign=True: a sign has no derivative")
        return LinearizationType(callee, kinds, names)

    def emit(self, frame: Frame, signature: Any, values: tuple[ir.Value, ...]) -> ir.Value:
        kind, context, builder = signature.return_type, frame.context, frame.builder
        call, arguments = kind.call, values[1:-1]
        point = call.at(frame, dict(zip(call.kinds, arguments, strict=True)))
        kept, _ = frame.new_array(point.shapes[0], call.results[0].dtype)
        state, words = frame.new_array((divmod(point.state_bytes() + (2 * WORD - 1), WORD)[0],), INDEX)
        Words(words.address)[0] = 0
        held = [borrowed(context, builder, *pair) for pair in zip(kind.parts, arguments, strict=False)]
        return _holding(context, builder, kind, context.make_tuple(builder, kind.parts, [*held, kept, state]))


def _value(kind: LinearizationType, frame: Frame, value: ir.Value) -> ir.Value:
    (point, kept, computed), result = kind.unpacked(frame, value), kind.call.results[0]
    array = frame.array(result.array_type, kept)
    with when(computed[0].equals(0)), frame.scope():
        if kind.call.has("groups"):  # the labels settle the shape, and they may have changed
            frame.check_shape("value", array.shape, "groups now needs", point.shapes[0])
        point.value([array])
        computed[0] = 1
    return (
        borrowed(frame.context, frame.builder, result.array_type, kept) if result.ndim else frame.read(array)
    )


class _Method(Callee):
    """`vjp`, `jvp` or `hvp` of a linearization."""

    def __init__(self, owner: LinearizationType, method: str) -> None:
        self.owner, self.method = owner, method
        super().__init__(f"{owner}.{method}")

    @property
    def parts(self) -> Any:
        return self.owner.parts

    def receiver(self) -> Any:
        return self

    def _each(self, label: str, kind: Any) -> list[Any]:
        """The types of what is given for each of `wrt`."""
        wrt = self.owner.wrt
        if not isinstance(wrt, tuple):
            return [kind]
        if not isinstance(kind, types.BaseTuple) or len(kind) != len(wrt):
            wanted = f"a tuple of {len(wrt)} arrays, one for each of wrt={wrt}"
            raise self.owner.call.error(f"{label} must be {wanted}, not {kind}")
        return list(kind)

    def _values(self, frame: Frame, kind: Any, value: ir.Value) -> list[tuple[Any, ir.Value]]:
        if not isinstance(self.owner.wrt, tuple):
            return [(kind, value)]
        return list(zip(kind, unpack_tuple(frame.builder, value), strict=True))

    def _check_directions(self, kinds: dict[str, Any]) -> None:
        call = self.owner.call
        if known(kinds["stacked"]) is not False:
            raise call.error("stacked is not supported: loop over the directions")
        if self.method == "hvp" and call.op.order < 2:
            raise call.error("it has no hvp")
        if (
            known(kinds.get("g")) is not None
            and len(call.layout("g", kinds["g"]).shape) > call.results[0].ndim
        ):
            raise call.error(f"g must broadcast to the {call.results[0].ndim}-D value, but is {kinds['g']}")
        for name, kind in zip(
            self.owner.names, self._each("v", kinds["v"]) if "v" in kinds else (), strict=False
        ):
            if call.layout("v", kind).shape != call.layouts[name].shape:
                raise call.error(
                    f"v must have the shape of {name}, which is {call.kinds[name]}, but is {kind}"
                )

    def typed(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        call, is_forward = self.owner.call, self.method == "jvp"
        kinds = bound(f"Linearization.{self.method}", _METHODS[self.method], (self, *args), keywords)
        del kinds["self"]
        self._check_directions(kinds)
        results = call.results if is_forward else list(map(call.gradient, self.owner.names))
        if known(out := kinds["out"]) is None:
            found = [result.type for result in results]
        else:
            found = [out] if is_forward else self._each("out", out)
            for kind, result in zip(found, results, strict=True):
                call.check_out(kind, result)
        return types.Tuple(found) if isinstance(self.owner.wrt, tuple) and not is_forward else found[0], kinds

    def _cotangent(self, frame: Frame, point: Emitter, kind: Any, value: ir.Value) -> NdArray:
        if known(kind) is None:
            return frame.number(self.owner.call.results[0].dtype, 1.0)
        g = frame.array(kind, value)
        frame.check_broadcast("g", g.shape, "the value's", point.shapes[0])
        return g

    def _tangents(self, frame: Frame, point: Emitter, kind: Any, value: ir.Value) -> Arrays:
        given = zip(self.owner.names, self._values(frame, kind, value), strict=True)
        tangents = {name: frame.array(*pair) for name, pair in given}
        for name, v in tangents.items():
            frame.check_shape("v", v.shape, f"{name} has", point.arrays[name].shape)
        return tangents

    def emit(self, frame: Frame, signature: Any, values: tuple[ir.Value, ...]) -> ir.Value:
        call, names, point = self.owner.call, self.owner.names, self.owner.unpacked(frame, values[0])[0]
        given = dict(
            zip(_METHODS[self.method].parameters, zip(signature.args, values, strict=True), strict=True)
        )
        g = self._cotangent(frame, point, *given["g"]) if "g" in given else None
        v = self._tangents(frame, point, *given["v"]) if "v" in given else {}
        if g is None:
            results, shapes, in_place = call.results, point.shapes, point.value_in_place
        else:
            results, in_place = list(map(call.gradient, names)), point.in_place
            shapes = [point.arrays[name].shape for name in names]

        def fill(targets: list[NdArray]) -> None:
            if g is None:
                point.jvp(v, targets[0])
            else:
                point.gradients(g, v or None, dict(zip(names, targets, strict=True)))

        if known(given["out"][0]) is None:
            made = new_results(frame, results, shapes, fill)
        else:
            outs = [given["out"]] if g is None else self._values(frame, *given["out"])
            inputs = [*point.arrays.values(), *v.values(), *([] if g is None else [g])]
            made = stored_results(frame, outs, shapes, fill, inputs, in_place, point.may_fail)
        if isinstance(signature.return_type, types.BaseTuple):
            return frame.context.make_tuple(frame.builder, signature.return_type, made)
        return made[0]


@register_model(LinearizationType)
@register_model(_Method)
class _LinearizationModel(models.StructModel):
    def __init__(self, manager: Any, kind: LinearizationType | _Method) -> None:
        super().__init__(manager, kind, [("parts", kind.parts)])


@infer_getattr
class _Attributes(AttributeTemplate):
    key = LinearizationType

    def generic_resolve(self, kind: LinearizationType, name: str) -> Any:
        if name == "value":
            return kind.call.results[0].type
        return _Method(kind, name) if name in _METHODS else None


@lower_getattr_generic(LinearizationType)
def _attribute(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value, name: str) -> ir.Value:
    if name != "value":
        return borrowed(context, builder, kind, value)
    signature = Signature(kind.call.results[0].type, (kind,), None)
    return call_in_frame(context, builder, signature, [value], functools.partial(_value, kind))


@lower_cast(LinearizationType, LinearizationType)
def _widened(context: Any, builder: ir.IRBuilder, given: Any, wanted: Any, value: ir.Value) -> ir.Value:
    parts = context.cast(builder, builder.extract_value(value, 0), given.parts, wanted.parts)
    return _holding(context, builder, wanted, parts)


@box(LinearizationType)
def _refuse_to_return(kind: Any, value: ir.Value, boxing: Any) -> None:
    raise refusal("linearize", "a linearization cannot go back to Python: return its value or derivatives")


def declare_linearize() -> None:
    declare(linearize, _Linearize("numkern.linearize"))
    lower_builtin(_Method, types.VarArg(types.Any))(lowering(lambda signature: signature.args[0]))
