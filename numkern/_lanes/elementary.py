"""exp, expm1, log and log1p on vectors, within 2 ulp."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from math import inf, nan

import numpy as np

from . import avx512, coefficients
from .arithmetic import fma, if_any, maximum, minimum, product, select
from .values import FLOAT32, FLOAT64, Scalar, Vector

LOG2_E = 1 / math.log(2)

# log(2) as a rounded head and the remainder.
_LOG_2 = {
    FLOAT32: (0.6931471824645996, -1.904654299957768e-09),
    FLOAT64: (0.6931471805599453, 2.3190468138462996e-17),
}


# Without FMA the head is short instead, so that its whole multiples are exact.
_SHORT_LOG_2 = {
    FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}


def _on_a_gpu(name: str) -> Callable[[Callable[[Vector], Vector]], Callable[[Vector], Vector]]:
    """One-lane values take libdevice's function instead, which uses the GPU's special function units."""

    def choose(on_vectors: Callable[[Vector], Vector]) -> Callable[[Vector], Vector]:
        return functools.wraps(on_vectors)(lambda x: x.call(name) if isinstance(x, Scalar) else on_vectors(x))

    return choose


def _log_2(x: Vector) -> tuple[float, float]:
    return (_LOG_2 if x.fuses else _SHORT_LOG_2)[x.dtype]


def _mantissa_bits(x: Vector) -> int:
    return int(np.finfo(x.dtype).nmant)


def _bias(x: Vector) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def _horner(x: Vector, terms: tuple[float, ...]) -> Vector:
    result = x.like(terms[-1])
    for term in terms[-2::-1]:
        result = fma(result, x, term)
    return result


def _polynomial(x: Vector, terms: tuple[float, ...]) -> Vector:
    """A long one goes as its even and odd halves, which costs a multiplication and halves the wait."""
    if len(terms) < 7:
        return _horner(x, terms)
    square = x * x
    return fma(_horner(square, terms[1::2]), x, _horner(square, terms[::2]))


def _rounder(x: Vector) -> float:
    """Adding this rounds to a whole number and leaves it, biased as an exponent, in the low bits."""
    return 1.5 * 2.0 ** _mantissa_bits(x) + _bias(x)


def _to_power(rounded: Vector) -> Vector:
    """`2**n` from `n + _rounder`. One step under the normal exponents, that is exactly 0."""
    return (rounded.bits() << _mantissa_bits(rounded)).as_floats()


def power_of_two(n: Vector) -> Vector:
    """`2**n` for a whole `n` among the normal exponents."""
    return _to_power(n + _rounder(n))


def _split_exp(x: Vector, exact: bool = True) -> tuple[Vector, Vector]:
    """`p` near 1 and `n + _rounder` such that `exp(x) = p * 2**n`."""
    head, tail = _log_2(x)
    rounded = fma(x, LOG2_E, _rounder(x))
    n = rounded - _rounder(x)
    r = fma(n, -tail, fma(n, -head, x)) if exact or not x.fuses else fma(n, -head, x)
    series = _polynomial(r, coefficients.EXP[x.dtype.name])
    return fma(fma(series, r, 1), r, 1) if x.fuses else 1 + (r + r * r * series), rounded


def _split_power(n: Vector) -> tuple[Vector, Vector, Vector]:
    """Three normal numbers whose product is `2**n`, or is far enough out to take any factor with it."""
    most = _bias(n) - 1
    both = minimum(maximum(n, -2 * most), 2 * most)
    half = fma(both, 0.5, _rounder(n))
    beyond = minimum(maximum(n - both, -most), most)
    return _to_power(half), power_of_two(both - (half - _rounder(n))), power_of_two(beyond)


def _exp_from_table(x: Vector) -> Vector:
    """With `n` rounded to a table's step and not to a whole number, the polynomial is half as long."""
    steps, (head, tail) = avx512.table_size(x), _log_2(x)
    rounder = 1.5 * 2.0 ** _mantissa_bits(x) / steps  # leaves the steps of `n`'s fraction in the lowest bits
    rounded = fma(x, LOG2_E, rounder)
    n = rounded - rounder
    r = fma(n, -head, x) if x.dtype == FLOAT32 else fma(n, -tail, fma(n, -head, x))
    table = coefficients.POWERS_OF_TWO
    entry = avx512.look_up(table[:: len(table) // steps], rounded)
    growth = fma(r * r, _horner(r, coefficients.EXP_STEP[x.dtype.name]), r)
    # This becomes the instruction's mask, so it never underflows, which is slow.
    return select(x < (0.5 - _bias(x)) / LOG2_E, 0, avx512.scale(fma(entry, growth, entry), n))


@_on_a_gpu("exp")
def exp_nonpositive(x: Vector) -> Vector:
    """`exp(x)` with no test for overflow, the quickest form. Subnormal results may be 0.

    float32's log(2) happens to be so close that leaving out its tail costs a fiftieth of an ulp of `x`.
    """
    if avx512.serves(x):
        return _exp_from_table(x)
    p, rounded = _split_exp(maximum(x, -_bias(x) / LOG2_E), exact=x.dtype != FLOAT32)
    return p * _to_power(rounded)


def _split_factor(x: Vector) -> tuple[Vector, Vector]:
    """`m`, far from overflow and underflow, and a whole `n` such that `x = m * 2**n`."""
    most = _bias(x) - 1
    n = minimum(maximum(avx512.exponent(x) if avx512.serves(x) else exponent(x), -most), most)
    return avx512.scale(x, -n) if avx512.serves(x) else x * power_of_two(-n), n


def exp_scaled(x: Vector, factor: Vector | float, power: Vector | float) -> Vector:
    """`factor * exp(x) * 2**power` for a whole `power`, with no overflow or underflow on the way."""
    reach = 4 * _bias(x)  # beyond this, no factor or power brings the result back into range
    p, rounded = _split_exp(minimum(maximum(x, -reach), reach))
    n = rounded - _rounder(x) + power
    if avx512.serves(x):
        mantissa, own_power = _split_factor(x.like(factor))
        return avx512.scale(mantissa * p, n + own_power)
    first, second, third = _split_power(n)
    return (first * factor) * p * second * third


def exp_times(x: Vector, *factors: Vector) -> Vector:
    """The `product` of `exp(x)` and up to four factors, with no overflow or underflow on the way."""
    mantissas, powers = zip(*map(_split_factor, factors), strict=True)
    return exp_scaled(x, functools.reduce(product, mantissas), sum(powers[1:], powers[0]))


@_on_a_gpu("exp")
def exp(x: Vector) -> Vector:
    return exp_scaled(x, 1, 0)


@_on_a_gpu("expm1")
def expm1(x: Vector) -> Vector:
    head, tail = _log_2(x)
    bounded = minimum(maximum(x, -_mantissa_bits(x)), (_bias(x) + 1.25) / LOG2_E)
    rounded = fma(bounded, LOG2_E, _rounder(x))
    n = rounded - _rounder(x)
    exact, slip = fma(n, -head, bounded), n * -tail
    r = exact + slip
    curve = fma(r * r, _polynomial(r, coefficients.EXPM1[x.dtype.name]), slip)
    half = _to_power(rounded - 1)  # 2**n itself overflows just before the result does
    result = 2 * fma(half, curve, fma(half, exact, half - 0.5))
    return select(abs(x) < np.finfo(x.dtype).eps / 4, x, result)


def exp_excess(x: Vector) -> Vector:
    """`exp(x) - 1 - x` for `|x| <= 1`."""
    return x * x * _polynomial(x, coefficients.EXP_EXCESS[x.dtype.name])


def _exponent_field(x: Vector) -> Vector:
    """The biased exponent of a nonnegative `x`. AVX2 cannot convert 64-bit integers, hence the bits."""
    whole = x.like(2.0 ** _mantissa_bits(x))
    return ((x.bits() >> _mantissa_bits(x)) | whole.bits()).as_floats() - whole


def exponent(x: Vector) -> Vector:
    """`floor(log2(|x|))` of a normal number; one less than the lowest for zero and subnormals."""
    return _exponent_field(abs(x)) - _bias(x)


def split_log(x: Vector) -> tuple[Vector, Vector]:
    """`m` within a factor `sqrt(2)` of 1 and a whole `n` such that `x = m * 2**n`, for normal `x > 0`."""
    lowest = x.like(math.sqrt(0.5)).bits()
    shifted = x.bits() + (x.like(1).bits() - lowest)
    m = ((shifted & (2 ** _mantissa_bits(x) - 1)) + lowest).as_floats()
    return m, _exponent_field(shifted.as_floats()) - _bias(x)


def _log1p_near_zero(f: Vector, small: Vector | None) -> Vector:
    """`log(1 + f) + small` for `1 + f` within a factor `sqrt(2)` of 1."""
    s = f / (2 + f)
    square = s * s
    # 2 * s = f - s * f: starting from the exact f leaves the division's error in a small term.
    correction = fma(square, _polynomial(square, coefficients.LOG[f.dtype.name]), -f)
    return fma(s, correction, f) if small is None else f + fma(s, correction, small)


def _join_log(f: Vector, n: Vector) -> Vector:
    """`log((1 + f) * 2**n)`."""
    head, tail = _log_2(f)
    return fma(n, head, _log1p_near_zero(f, n * tail))


def _with_log_limits(x: Vector, result: Vector) -> Vector:
    """`result`, corrected where `x` is zero, negative, infinite or NaN."""
    return select(x > 0, select(x < inf, result, x), select(x == 0, x.like(-inf), nan))


def _log_from_table(x: Vector, power: Vector | float | None = None) -> Vector:
    """`log(m) = log(m * c) - log(c)`, where the table's `c` leaves a product near 1. It needs no division.

    The instructions that split `x` give the limits too.
    """
    m, (head, tail) = avx512.mantissa(x), _log_2(x)
    n = avx512.exponent(x) - avx512.exponent(m)
    n = n if power is None else n + power
    (steps, entries), size = coefficients.LOG_TABLE[x.dtype.name], avx512.table_size(x)
    by_lowest_bits = {j % size: entry for j, entry in entries.items()}
    table = (by_lowest_bits.get(place, (nan, nan)) for place in range(size))
    rounded = fma(m, steps, 1.5 * 2.0 ** _mantissa_bits(x))
    c, log_of_step = (avx512.look_up(column, rounded) for column in zip(*table, strict=True))
    r = fma(m, c, -1)
    small = fma(r * r, _polynomial(r, coefficients.LOG_STEP[x.dtype.name]), r)
    # float32's tail is a fortieth of an eps, and its sign would make NaN of an infinite `n`.
    return fma(n, head, log_of_step + (small if x.dtype == FLOAT32 else fma(n, tail, small)))


def log_scaled(x: Vector, power: Vector | float) -> Vector:
    """`log(x * 2**power)` for a whole `power`, with no overflow or underflow on the way."""
    if avx512.serves(x):
        return _log_from_table(x, power)
    subnormal, lift = x < np.finfo(x.dtype).tiny, _mantissa_bits(x)
    m, n = split_log(x * select(subnormal, x.like(2.0**lift), 1))
    return _with_log_limits(x, _join_log(m - 1, n + select(subnormal, x.like(power) - lift, power)))


def log_of_normal(x: Vector) -> Vector:
    """`log(x)` for a normal `x > 0`. Any other number gives an arbitrary result."""
    if avx512.serves(x):
        return _log_from_table(x)
    m, n = split_log(x)
    return _join_log(m - 1, n)


def log_shifted(x: Vector, power: float, shift: Vector) -> Vector:
    """`log(x * 2**power) + shift` for a normal `x > 0`. The log is not rounded before `shift` cancels it."""
    head, tail = _log_2(x)
    m, n = split_log(x)
    return fma(n + power, head, shift) + _log1p_near_zero(m - 1, (n + power) * tail)


@_on_a_gpu("log")
def log(x: Vector) -> Vector:
    if avx512.serves(x):
        return _log_from_table(x)
    # A third of the instructions are for the limits, and most vectors need none of them.
    unusual = minimum(maximum(x, np.finfo(x.dtype).tiny), np.finfo(x.dtype).max) != x
    return if_any(unusual, lambda: log_scaled(x, 0), lambda: log_of_normal(x))


@_on_a_gpu("log1p")
def log1p(x: Vector) -> Vector:
    rounded = 1 + x
    m, n = split_log(rounded)
    lost = x - (rounded - 1)
    f = fma(lost, power_of_two(-minimum(n, _bias(x))), m - 1)
    return _with_log_limits(rounded, _join_log(f, n))


@_on_a_gpu("log1p")
def log1p_moderate(x: Vector) -> Vector:
    """`log1p(x)` for NaN or `0 <= x < 2**100`, in two thirds of the instructions."""
    one, places = x.like(1).bits(), _mantissa_bits(x)
    field = ((1 + x).bits() + (one - x.like(math.sqrt(0.5)).bits())) >> places
    scale = (one + one - (field << places)).as_floats()
    whole = x.like(2.0**places)
    n = (field | whole.bits()).as_floats() - (2.0**places + _bias(x))
    return fma(n, _LOG_2[x.dtype][0], _log1p_near_zero(fma(x, scale, scale - 1), None))
