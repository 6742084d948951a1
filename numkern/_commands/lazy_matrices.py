"""Cases for the lazy matrices. Their shape is that of `x`, and their arrays are the matrix's parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk

from .._op_types.op import OPS
from .case import Build, Case, Shape

_COLUMNS = 70
_PARTS: dict[str, Build] = {
    "x": lambda rng, shape: rng.standard_normal(shape) / shape[-1] ** 0.25,
    "y": lambda rng, shape: rng.standard_normal((_COLUMNS, shape[-1])) / shape[-1] ** 0.25,
    "scale": lambda rng, shape: np.array(-0.25),
    "bias": lambda rng, shape: rng.standard_normal(_COLUMNS),
}


@dataclass(frozen=True)
class _OnMatrix:
    """An op as a function of its first argument's parts."""

    function: Any
    matrix: type[nk.DotProducts | nk.SquaredDistances]

    def split(self, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        parts = {name: x for name, x in given.items() if name in _PARTS}
        return self.matrix(**parts), {name: x for name, x in given.items() if name not in parts}

    def __call__(self, **given: Any) -> Any:
        matrix, others = self.split(given)
        return self.function(matrix, **others)


class LazyCase(Case):
    op: _OnMatrix

    def linearize(self, arrays: dict[str, Any], settings: dict[str, Any]) -> nk.Linearization:
        (matrix, others), first = self.op.split(arrays | settings), OPS[self.op.function.__name__].lazy[0]
        wrt = tuple(f"{first}.{name}" if name in _PARTS else name for name in arrays)
        return nk.linearize(self.op.function, matrix, **others, wrt=wrt)


def _labels(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(_COLUMNS, size=shape[0])


def _values(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((_COLUMNS, shape[-1]))


def _case(name: str, op: _OnMatrix, arrays: dict[str, Build], **details: Any) -> Case:
    return LazyCase(f"lazy {name}", op, arrays, **details, shapes=((9, 40), (100, 3)), timed_core=(128,))


def _parts(*names: str) -> dict[str, Build]:
    return {name: _PARTS[name] for name in names}


LAZY_CASES = (
    _case(
        "distances",
        _OnMatrix(nk.logsumexp, nk.SquaredDistances),
        _parts("x", "y", "scale"),
        options={"axis": 1},
    ),
    _case(
        "cross_entropy",
        _OnMatrix(nk.cross_entropy, nk.DotProducts),
        _parts("x", "y", "bias"),
        fixed={"target": _labels},
    ),
    _case(
        "softmax_matmul", _OnMatrix(nk.softmax_matmul, nk.DotProducts), _parts("x", "y") | {"values": _values}
    ),
)
