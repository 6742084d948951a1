"""An overload for each op on slices. An option arrives as its Numba type, or as its default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.extending import overload

from .._op_types.op import OPS
from .._op_types.slices.loss import LossOp
from .._op_types.slices.op import SliceOp
from . import gaussians  # noqa: F401
from .call import Call
from .losses import LossCall
from .products import overload_products

# Inlined, because one name covers many variants, whose symbols could clash between cached functions.
_OPTIONS = {"fastmath": False, "error_model": "numpy", "forceinline": True}


def _function(op: SliceOp, lines: list[str], functions: dict[str, Any]) -> Callable[..., Any]:
    """Numba matches arguments to parameters that are spelt out, and of which none is keyword-only."""
    parameters = (
        name if each.default is each.empty else f"{name}={each.default!r}"
        for name, each in op.signature.parameters.items()
    )
    exec("\n    ".join([f"def {op.name}({', '.join(parameters)}):", *lines]), functions)
    made: Callable[..., Any] = functions[op.name]
    return made


def _overload(function: Callable[..., Any], op: SliceOp) -> None:
    def implementation(given: dict[str, Any]) -> Callable[..., Any]:
        lines, functions = (LossCall if isinstance(op, LossOp) else Call)(op, dict(given)).body()
        return _function(op, lines, functions | {"__name__": __name__})

    typed = _function(
        op, ["return implementation(locals())"], {"implementation": implementation, "__name__": __name__}
    )
    overload(function, target="cpu", strict=False, prefer_literal=True, jit_options=_OPTIONS)(typed)


def overload_all() -> None:
    overload_products()
    for declared in OPS.values():
        if isinstance(declared, SliceOp):
            _overload(declared.function, declared)
