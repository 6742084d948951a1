"""logsumexp, softmax and log_softmax of complex numbers, as SciPy has them.

These are plain scalar loops in double precision, over a copy with one slice to a row.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from numkern._ir.slices import Launcher, Work
from numkern._ir.stages import Kernel, Stage
from numkern._runtime.numpy_warnings import NoWarnings

from ..runtime import parallel
from ..runtime.compiler import inline, routine
from ..runtime.native import Table, array_data, pointer_reader, words

_numbers = pointer_reader(np.dtype(np.complex128))


@inline
def _is_dropped(x: complex, b: complex) -> bool:
    return b == 0 or x.real == -math.inf


@inline
def _exp(z: complex) -> complex:
    return cmath.rect(math.exp(z.real), z.imag)


@inline
def _log1p(z: complex) -> complex:
    if abs(z) > 0.5:
        return complex(math.log(abs(1 + z)), cmath.phase(1 + z))
    return complex(math.log1p(z.real * (2 + z.real) + z.imag**2) / 2, cmath.phase(1 + z))


@inline
def _normalise(x: Any, b: Any, start: int, stop: int) -> tuple[complex, complex]:
    """The entry with the largest real part, and `log(sum(b * exp(x - that)))`."""
    x_max, weight, lead = complex(-math.inf), 0j, -1
    for k in range(start, stop):
        if not _is_dropped(x[k], b[k]) and not x[k].real <= x_max.real:
            x_max, weight, lead = x[k], b[k], k
    if lead < 0:
        return x_max, 0j
    rest = compensation = 0j
    for k in range(start, stop):
        if k != lead and not _is_dropped(x[k], b[k]):
            term = b[k] / weight * (1 if x[k] == x_max else _exp(x[k] - x_max)) - compensation
            compensation, rest = ((rest + term) - rest) - term, rest + term
    return x_max, complex(math.log(abs(weight)), cmath.phase(weight)) + _log1p(rest)


@inline
def _wrapped(angle: float) -> float:
    return angle if abs(angle) <= math.pi else math.atan2(math.sin(angle), math.cos(angle))


def _logsumexp(job: int, arrays: int, start: int, stop: int) -> int:
    length, x, b = words(job)[0], _numbers(array_data(arrays, 0)), _numbers(array_data(arrays, 1))
    out = _numbers(array_data(arrays, 2))
    for row in range(start, stop):
        x_max, log_total = _normalise(x, b, row * length, (row + 1) * length)
        value = x_max + log_total
        out[row] = complex(value.real, _wrapped(value.imag))
    return 0


def _log_softmax(job: int, arrays: int, start: int, stop: int) -> int:
    length, x, b = words(job)[0], _numbers(array_data(arrays, 0)), _numbers(array_data(arrays, 1))
    out = _numbers(array_data(arrays, 2))
    for row in range(start, stop):
        x_max, log_total = _normalise(x, b, row * length, (row + 1) * length)
        for k in range(row * length, (row + 1) * length):
            gap = 0j if x[k] == x_max else x[k] - x_max
            out[k] = complex(-math.inf) if _is_dropped(x[k], b[k]) else gap - log_total
    return 0


def _redo_infinite(x: np.ndarray, b: np.ndarray, values: np.ndarray) -> None:
    """The phase of an infinite sum is a convention: C99's, which the plain formula follows."""
    rows = np.flatnonzero(~np.isfinite(values))
    terms = np.exp(x[rows])
    terms = np.where(b[rows] == 0, 0, np.where(b[rows] == 1, terms, b[rows] * terms))
    values[rows, 0] = np.log(terms.sum(1))


def _with_sign(value: np.ndarray) -> dict[str, np.ndarray]:
    sign = np.where(value.real == -np.inf, 0, np.exp(1j * value.imag))
    return {"value": value, "log_size": value.real, "sign": sign}


class ComplexKernel(Kernel):
    """It has no stages, and plans itself. `finish` names the results, given what `rows` made."""

    def __init__(
        self, rows: Callable[..., int], finish: Callable[[np.ndarray], dict[str, np.ndarray]]
    ) -> None:
        super().__init__("complex", inputs=("x", "b", "where"))
        self._rows, self._finish, self.has_slices = rows, finish, True

    def resolve(self, *operands: Any, **options: Any) -> list[Stage]:
        return []

    def plan(self, work: Work) -> Launcher:
        axes = sorted(work.axes, key=lambda axis: axis.reduced)
        shape, length = tuple(axis.extent for axis in axes), work.size // work.slices
        per_slice = any(operand.per_slice for operand in work.operands)
        result_shape = tuple(1 if axis.reduced and per_slice else axis.extent for axis in axes)
        nbytes = work.size * work.precision.itemsize
        run = parallel.launcher(routine(self._rows).address, Table([[length]]), work.slices, nbytes)

        def launch(arrays: tuple[np.ndarray, ...]) -> None:
            views = {
                operand.name: as_strided(
                    array, result_shape if operand.written else shape, [a.strides[k] for a in axes]
                )
                for k, (operand, array) in enumerate(zip(work.operands, arrays, strict=True))
            }
            x, b, result = np.empty(shape, complex), np.empty(shape, complex), np.empty(result_shape, complex)
            x[...], b[...] = views["x"], np.where(views.get("where", True), views.get("b", 1), 0)
            run((x, b, result))
            with NoWarnings():
                if per_slice:
                    rows = work.slices, length
                    _redo_infinite(x.reshape(rows), b.reshape(rows), result.reshape(-1, 1))
                for name, values in self._finish(result).items():
                    if name in views:
                        views[name][...] = values

        return launch


LOGSUMEXP = ComplexKernel(_logsumexp, _with_sign)
SOFTMAX = ComplexKernel(_log_softmax, lambda logs: {"value": np.exp(logs)})
LOG_SOFTMAX = ComplexKernel(_log_softmax, lambda logs: {"value": logs})
