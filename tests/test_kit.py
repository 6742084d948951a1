"""The checkers must themselves notice small mistakes."""

from types import SimpleNamespace

import numpy as np
import pytest

from .kit import reference
from .kit.accuracy import assert_accurate
from .kit.derivatives import check_derivatives


def cube(point, vjp=1.0, jvp=1.0, hvp=1.0):
    x = point["x"]
    return SimpleNamespace(
        value=x**3,
        vjp=lambda g: (vjp * 3 * x**2 * g,),
        jvp=lambda v: jvp * 3 * x**2 * v[0],
        hvp=lambda g, v: (hvp * 6 * x * g * v[0],),
    )


@pytest.mark.parametrize("rule", ["vjp", "jvp", "hvp"])
def test_derivative_checker_rejects_a_slightly_wrong_rule(rule, rng):
    point = {"x": rng.standard_normal(20)}
    check_derivatives(cube, point)
    with pytest.raises(AssertionError, match=rule):
        check_derivatives(lambda point: cube(point, **{rule: 1.0001}), point)


def test_exact_derivatives_of_a_cube():
    linear = reference.Linearization(lambda x: x**3, {"x": [1.0, 2]}, ("x",))
    assert linear.jvp(([1, 2],)).tolist() == [3, 24]
    assert linear.vjp([1, 10])[0].tolist() == [3, 120]
    assert linear.hvp([1, 10], ([1, 2],))[0].tolist() == [6, 240]


@pytest.mark.parametrize("got", [1 + 10 * 2.0**-23, np.nan, np.inf])
def test_accuracy_check_rejects(got):
    assert_accurate(np.float32(1 + 7 * 2.0**-23), 1.0)
    with pytest.raises(AssertionError):
        assert_accurate(np.float32(got), 1.0)
