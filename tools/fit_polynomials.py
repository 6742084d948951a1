"""Fit the polynomials behind the vector exp, expm1 and log, and print them as a module.

    python tools/fit_polynomials.py > numkern/_lanes/coefficients.py

Each fit minimises the largest relative error of the finished function, by Lawson's reweighted least
squares in 50 digits. Coefficients are rounded one at a time, so that the later ones make up for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np

mp.mp.dps = 50
NODES = 120
ROUNDS = 25


@dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    interval: tuple[mp.mpf, mp.mpf]
    target: Callable[[mp.mpf], mp.mpf]
    sensitivity: Callable[[mp.mpf], mp.mpf]  # relative error of the result per unit error of P
    terms: dict[str, int]


def exp_remainder(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) - r) / r**2


# A little past log(2) / 2, because the range reduction picks its multiple from a rounded product.
HALF_LOG2 = mp.log(2) / 2 * mp.mpf("1.001")
FITS = (
    Fit(
        "EXP",
        "exp(r) = 1 + r + r**2 * P(r), for |r| <= log(2) / 2",
        (-HALF_LOG2, HALF_LOG2),
        exp_remainder,
        lambda r: r**2 / mp.exp(r),
        {"float32": 5, "float64": 10},
    ),
    Fit(
        "EXP_STEP",
        "the same between the entries of a table, for |r| <= log(2) / 32",
        (-HALF_LOG2 / 16, HALF_LOG2 / 16),
        exp_remainder,
        lambda r: r**2 / mp.exp(r),
        {"float32": 2, "float64": 5},
    ),
    Fit(
        "EXPM1",
        "expm1(r) = r + r**2 * P(r), for |r| <= log(2) / 2",
        (-HALF_LOG2, HALF_LOG2),
        exp_remainder,
        lambda r: abs(r**2 / mp.expm1(r)),
        {"float32": 6, "float64": 11},
    ),
    Fit(
        "EXP_EXCESS",
        "exp(r) - 1 - r = r**2 * P(r), for |r| <= 1",
        (mp.mpf(-1), mp.mpf(1)),
        exp_remainder,
        lambda r: 1 / exp_remainder(r),
        {"float32": 8, "float64": 14},
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 * s + s**3 * P(s**2), for |s| <= 3 - sqrt(8)",
        (mp.mpf(0), (3 - mp.sqrt(8)) ** 2),
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
        lambda z: z / 2,
        {"float32": 3, "float64": 7},
    ),
    *(
        Fit(
            "LOG_STEP",
            "log(1 + r) = r + r**2 * P(r), between the entries of a table",
            (-reach, reach),
            lambda r: (mp.log1p(r) - r) / r**2,
            abs,
            {dtype: terms},
        )
        for dtype, terms, reach in (("float32", 3, mp.mpf(1) / 60), ("float64", 8, mp.mpf(1) / 30))
    ),
)
LOG_STEPS = {"float32": 40, "float64": 20}  # to a unit, so that two registers span [0.75, 1.5]


def minimax(basis: mp.matrix, target: mp.matrix) -> mp.matrix:
    """The coefficients that bring `basis @ coefficients` closest to `target` in the worst row."""
    weights = [mp.mpf(1)] * basis.rows
    for _ in range(ROUNDS):
        weighted = mp.matrix([[w * entry for entry in basis[i, :]] for i, w in enumerate(weights)]).T
        coefficients = mp.lu_solve(weighted * basis, weighted * target)
        weights = [w * abs(error) for w, error in zip(weights, basis * coefficients - target, strict=True)]
        largest = max(weights)
        weights = [w / largest for w in weights]
    return coefficients


def solve(fit: Fit, dtype: str) -> tuple[list[float], float]:
    """The rounded coefficients, lowest power first, and the largest error they leave, in eps."""
    low, high = fit.interval
    nodes = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    basis = mp.matrix([[fit.sensitivity(x) * x**k for k in range(fit.terms[dtype])] for x in nodes])
    remainder = mp.matrix([fit.sensitivity(x) * fit.target(x) for x in nodes])
    rounded = []
    for k in range(basis.cols):
        rounded.append(float(np.dtype(dtype).type(minimax(basis[:, k:], remainder)[0])))
        remainder -= basis[:, k] * rounded[-1]
    return rounded, float(mp.norm(remainder, mp.inf)) / float(np.finfo(dtype).eps)


def reciprocal_and_log(centre: mp.mpf, dtype: str) -> tuple[float, float]:
    """Gal's accurate table: a number near `1 / centre` whose log loses next to nothing to rounding."""
    number = np.dtype(dtype).type
    nearest = number(1 / centre)
    # Between closer neighbours the log would move by nearly whole ulps, and so always round alike.
    stride = 1 + int(np.finfo(dtype).eps ** -0.5 / 1000)
    for distance in range(0, 10_000 * stride, stride):
        for reciprocal in (float(nearest + way * distance * np.spacing(nearest)) for way in (1, -1)):
            log = -mp.log(reciprocal)
            if abs(log - float(number(log))) <= float(np.spacing(abs(number(log)))) / 256:
                return reciprocal, float(number(log))
    raise ArithmeticError(f"no entry near {centre}")


def print_log_table() -> None:
    print("\n# steps, and {j: (c, -log(c))} with c near steps / j")
    print("LOG_TABLE = {")
    for dtype, steps in LOG_STEPS.items():
        print(f'    "{dtype}": (\n        {steps},\n        {{')
        for j in range(3 * steps // 4, 3 * steps // 2 + 1):
            print(f"            {j}: {reciprocal_and_log(mp.mpf(j) / steps, dtype)!r},")
        print("        },\n    ),")
    print("}")


def main() -> None:
    print('"""Polynomials P, lowest power first. Written by tools/fit_polynomials.py: do not edit."""')
    for (name, meaning), fits in itertools.groupby(FITS, lambda fit: (fit.name, fit.meaning)):
        print(f"\n# {meaning}\n{name} = {{")
        for fit, dtype in ((each, dtype) for each in fits for dtype in each.terms):
            coefficients, error = solve(fit, dtype)
            print(f'    "{dtype}": (  # within {error:.3f} eps')
            print(*(f"        {c!r}," for c in coefficients), "    ),", sep="\n")
        print("}")
    print("\n# 2**(j / 32)\nPOWERS_OF_TWO = (")
    print(*(f"    {float(2 ** (mp.mpf(j) / 32))!r}," for j in range(32)), ")", sep="\n")
    print_log_table()


if __name__ == "__main__":
    main()
