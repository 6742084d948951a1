"""Numba's type for a function whose calls numkern types and writes itself.

An overload would be one more function for Numba's front end to compile at each call, and could not take the
keywords of whichever op `linearize` is given.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

from .._cpu.engine.linked import Frame, call_in_frame
from .._runtime.numba_internals import Signature
from .call import refusal


def bound(name: str, signature: inspect.Signature, args: Any, keywords: Any) -> dict[str, Any]:
    """The type of every parameter, in order."""
    try:
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise refusal(name, str(error)) from None
    parameters = signature.parameters.values()
    return {each.name: given.get(each.name, types.Omitted(each.default)) for each in parameters}


class Callee(types.Callable):
    """Something that `@njit` code can call.

    A subclass types a call, and writes its instructions from the types of the parameters in order.
    """

    def typed(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The type of the result, and of each parameter."""
        raise NotImplementedError

    def emit(self, frame: Frame, signature: Any, values: tuple[ir.Value, ...]) -> ir.Value:
        raise NotImplementedError

    def receiver(self) -> Any:
        """For a method, the type that comes before the parameters."""
        return None

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        result, kinds = self.typed(args, dict(keywords))
        # Numba puts the arguments in this order. It cannot do so for parameters that are keyword-only.
        parameters = [
            inspect.Parameter(
                name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=getattr(kind, "value", None)
            )
            for name, kind in kinds.items()
        ]
        return Signature(result, tuple(kinds.values()), self.receiver(), inspect.Signature(parameters))

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Callee:
        return self


def lowering(callee_of: Callable[[Any], Callee]) -> Callable[..., ir.Value]:
    """What Numba calls to write a call. `callee_of` takes its signature."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def emit(frame: Frame, *values: ir.Value) -> ir.Value:
            return callee_of(signature).emit(frame, signature, values)

        return call_in_frame(context, builder, signature, arguments, emit)

    return lower


class KnownFunction(Callee, types.Dummy):
    """A function that is known while compiling, and so has no value at run time."""

    def register(self) -> None:
        register_model(type(self))(models.OpaqueModel)
        lower_builtin(self, types.VarArg(types.Any))(lowering(lambda signature: self))
