"""logsumexp, softmax and log_softmax of complex numbers, as SciPy has them.

These are plain scalar loops in double precision, over a copy with one slice to a row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf, pi
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from numkern._ir.slices import Launcher, Work
from numkern._ir.stages import Kernel, Stage
from numkern._lanes import Mask, Vector, maximum, select
from numkern._lanes.statements import Variable, steps, when
from numkern._lanes.values import FLOAT64, FLOAT_TYPES, Scalar, Word, branch, call_llvm
from numkern._runtime.numpy_warnings import NoWarnings

from ..runtime import parallel
from ..runtime.compiler import traced_task
from ..runtime.memory import read, write
from ..runtime.native import Table, Words, array_data

_DOUBLE, _COMPLEX_BYTES = FLOAT_TYPES[FLOAT64], 16


def _libm(name: str, *arguments: Vector) -> Vector:
    """A function of the C library."""
    builder = arguments[0].builder
    return Scalar(builder, call_llvm(builder, name, _DOUBLE, *(each.llvm for each in arguments)))


class _Complex(NamedTuple):
    real: Vector
    imag: Vector

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: _Complex) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def over(self, other: _Complex) -> _Complex:
        """Both are scaled first, so that no square overflows."""
        scale = maximum(_libm("fabs", other.real), _libm("fabs", other.imag))
        c, d = other.real / scale, other.imag / scale
        norm = c * c + d * d
        return _Complex(self.real / scale, self.imag / scale).times(_Complex(c / norm, -d / norm))

    def phase(self) -> Vector:
        return _libm("atan2", self.imag, self.real)

    def exp(self) -> _Complex:
        size = _libm("exp", self.real)
        return _Complex(*(select(size == 0, 0, size * _libm(name, self.imag)) for name in ("cos", "sin")))

    def log(self) -> _Complex:
        return _Complex(_libm("log", _libm("hypot", *self)), self.phase())

    def log1p(self) -> _Complex:
        far = _Complex(self.real + 1, self.imag).log()
        near = _libm("log1p", self.real * (2 + self.real) + self.imag * self.imag) / 2
        return _Complex(select(_libm("hypot", *self) > 0.5, far.real, near), far.imag)

    def gap_from(self, other: _Complex) -> _Complex:
        """The difference, which is 0 between equal infinities too."""
        equal = (self.real == other.real) & (self.imag == other.imag)
        return _Complex(*(select(equal, 0, part) for part in self.minus(other)))


class _ComplexVariable:
    def __init__(self, initial: _Complex) -> None:
        self._real, self._imag = map(Variable, initial)

    @property
    def value(self) -> _Complex:
        return _Complex(self._real.value, self._imag.value)

    @value.setter
    def value(self, new: _Complex) -> None:
        self._real.value, self._imag.value = new


class _LaunchArrays:
    """A launch's three arrays: the entries `x`, their factors `b`, and the result."""

    def __init__(self, job: Word, arrays: Word) -> None:
        self.length, self._starts = Words(job)[0], [array_data(arrays, k) for k in range(3)]
        self._zero = Scalar(job.builder, _DOUBLE(0))

    def _parts(self, array: int, k: Word) -> tuple[Word, Word]:
        address = self._starts[array] + k * _COMPLEX_BYTES
        return address, address + _COMPLEX_BYTES // 2

    def number(self, real: float) -> _Complex:
        return _Complex(self._zero.like(real), self._zero)

    def entry(self, k: Word) -> tuple[_Complex, _Complex, Mask]:
        """`x`, `b`, and whether the entry counts."""
        x, b = (_Complex(*(Scalar(k.builder, read(at, _DOUBLE)) for at in self._parts(n, k))) for n in (0, 1))
        return x, b, ((b.real != 0) | (b.imag != 0)) & (x.real != -inf)

    def store(self, k: Word, z: _Complex) -> None:
        for address, part in zip(self._parts(2, k), z, strict=True):
            write(address, part.llvm)

    def entries(self, row: Word) -> Iterator[Word]:
        return steps(row * self.length, (row + 1) * self.length)

    def normalise(self, row: Word) -> tuple[_Complex, _Complex]:
        """The entry with the largest real part, and `log(sum(b * exp(x - that)))`."""
        x_max, weight, rest, compensation = (_ComplexVariable(self.number(real)) for real in (-inf, 1, 0, 0))
        lead = Variable(row.like(-1))
        for k in self.entries(row):
            x, b, counts = self.entry(k)
            with when(counts & ~(x.real <= x_max.value.real)):
                x_max.value, weight.value, lead.value = x, b, k
        for k in self.entries(row):
            x, b, counts = self.entry(k)
            with when(counts & ~k.equals(lead.value)):
                term = b.over(weight.value).times(x.gap_from(x_max.value).exp()).minus(compensation.value)
                total = rest.value.plus(term)
                compensation.value, rest.value = total.minus(rest.value).minus(term), total
        return x_max.value, weight.value.log().plus(rest.value.log1p())


def _wrapped(angle: Vector) -> Vector:
    return branch(
        _libm("fabs", angle) <= pi, lambda: angle, lambda: _Complex(angle.like(0), angle).exp().phase()
    )


def _logsumexp(job: Word, arrays: Word, start: Word, stop: Word) -> None:
    rows = _LaunchArrays(job, arrays)
    for row in steps(start, stop):
        value = _Complex.plus(*rows.normalise(row))
        rows.store(row, _Complex(value.real, _wrapped(value.imag)))


def _log_softmax(job: Word, arrays: Word, start: Word, stop: Word) -> None:
    rows = _LaunchArrays(job, arrays)
    for row in steps(start, stop):
        x_max, log_total = rows.normalise(row)
        for k in rows.entries(row):
            x, _, counts = rows.entry(k)
            real, imag = x.gap_from(x_max).minus(log_total)
            rows.store(k, _Complex(select(counts, real, -inf), select(counts, imag, 0)))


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
    """A kernel on complex numbers.

    It has no stages, and plans itself. `finish` names the results, given what `rows` made.
    """

    def __init__(
        self, rows: Callable[..., None], finish: Callable[[np.ndarray], dict[str, np.ndarray]]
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
        run = parallel.launcher(traced_task(self._rows), Table([[length]]), work.slices, nbytes)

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
