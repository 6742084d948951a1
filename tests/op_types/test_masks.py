"""Huge masks, zero directions and wide scales: a result is right wherever the exact one is finite."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit import reference
from ..kit.accuracy import eps
from ..kit.derivatives import all_derivatives

BOTH = "input", "target"
ROWS, LENGTH = 12, 4


def kl_sum(input, target, log_target, **_):
    return reference.kl_terms(input, target, log_target).sum()


# For each op: its exact twin, its arrays and its options.
CALLS = {
    "logsumexp": (reference.logsumexp, ["a"], {}),
    "logsumexp b": (reference.logsumexp, ["a", "b"], {}),
    "logmeanexp": (reference.logmeanexp, ["a"], {}),
    "softmax": (reference.softmax, ["x"], {}),
    "log_softmax": (reference.log_softmax, ["x"], {}),
    "logcumsumexp": (reference.logcumsumexp, ["x"], {}),
    "entropy_logits": (reference.entropy_logits, ["x"], {}),
    "kl_div": (kl_sum, BOTH, {"reduction": "sum", "log_target": False}),
    "kl_div log_target": (kl_sum, BOTH, {"reduction": "sum", "log_target": True}),
    "kl_div_logits": (reference.kl_div_logits, BOTH, {}),
    "kl_div_logits cold": (reference.kl_div_logits, BOTH, {"temperature": 0.25}),
}


def masked_row(rng, dtype):
    masks = [np.finfo(dtype).min, np.finfo(dtype).min, -1e30, -1e9, -110, -800]
    row = np.where(rng.random(LENGTH) < 0.4, rng.choice(masks, LENGTH), rng.uniform(-3, 0, LENGTH))
    row[rng.integers(LENGTH)] = -1
    return row.astype(dtype)


@pytest.mark.parametrize("name", CALLS)
def test_finite_where_the_exact_result_is(name, dtype, rng):
    (exact, names, options), largest = CALLS[name], float(np.finfo(dtype).max)
    for _ in range(ROWS):
        point = {key: masked_row(rng, dtype) for key in names}
        if "b" in point or name == "kl_div":
            point[names[1]] = (rng.random(LENGTH) * 10.0 ** rng.choice([0, 0, -20], LENGTH)).astype(dtype)
        linear = nk.linearize(getattr(nk, name.split()[0]), **point, **options, wrt=tuple(names))
        # Directions are small, so that each term of a derivative is representable where the value is.
        g, *v = (
            (rng.choice([0, 1, 1, -1], np.shape(x)) * rng.random(np.shape(x)) / 64).astype(dtype)
            for x in (linear.value, *point.values())
        )
        if name in ("logsumexp b", "kl_div"):
            v[1] *= point[names[1]]
        with reference.mp.workdps(200 if dtype == "f4" else 500):
            wanted = reference.Linearization(exact, point, names, **options)
            wanted = [wanted.value, *all_derivatives(wanted, g, v)]
        if np.abs(wanted[0]).max() > largest:
            assert linear.value == inf
            continue
        results = linear.value, *all_derivatives(linear, g, tuple(v))
        for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
            size = max(np.abs(want).max(), np.abs(wanted[0]).min() / 64 * (name[:2] == "kl"), 1e-2)
            assert_allclose(got, want, 0, 256 * eps(dtype) * size, err_msg=f"result {number} at {point}")


def test_masks_of_different_sizes(device, dtype):
    x, t = np.array([[0, np.finfo(dtype).min, 1], [0, -1e9, 0]], dtype)
    linear = device.linearize(nk.kl_div_logits, x, t, temperature=0.5, wrt=BOTH)
    assert_allclose(linear.value, 0.43378083048302719, 8 * eps(dtype))
    assert_allclose(linear.vjp(np.ones((), dtype))[1], [1, 0, -1], 8 * eps(dtype))


def test_a_term_whose_probability_underflows(device):
    got = device.call(nk.kl_div_logits, np.float32([0, -1e30]), np.float32([0, -110]))
    assert_allclose(got, 1e30 * np.exp(-110), 1e-6)


@pytest.mark.parametrize("distance", [2**-7, 2**-13, 2**-20])
def test_the_gradient_between_nearly_equal_logits(distance, device, dtype, rng):
    t = rng.standard_normal(9).astype(dtype)
    point = {"input": (t + 5 + distance * rng.standard_normal(9)).astype(dtype), "target": t}
    got = device.linearize(nk.kl_div_logits, **point, wrt=BOTH).vjp(np.ones((), dtype))
    for ours, want in zip(
        got, reference.Linearization(reference.kl_div_logits, point, BOTH).vjp(1), strict=True
    ):
        assert_allclose(ours, want, 0, 16 * eps(dtype) * np.abs(want).max())


PADDED = {
    "logsumexp": ({"a": [[0.0, 1], [0, 3]], "b": [[1.0, 2], [0, 0]]}, {"axis": 1}),
    "kl_div_logits": ({"input": [[0.0, 1], [-inf, 0]], "target": [[1.0, 0], [0, 0]]}, {}),
    "kl_div": (
        {"input": [[0.0, -1], [-inf, 0]], "target": [[0.5, 0.5]] * 2},
        {"reduction": "sum", "axis": 1},
    ),
    "kl_div log": (
        {"input": [[0.0, -1], [-inf, 0]], "target": [[-1.0, -2]] * 2},
        {"reduction": "sum", "axis": 1, "log_target": True},
    ),
    "logdiffexp": ({"a": [[2.0], [3]], "b": [[1.0], [3]]}, {}),
}


@pytest.mark.parametrize("name", PADDED)
def test_zero_cancels_an_infinite_derivative_but_not_nan(name, rng):
    point, options = PADDED[name]
    point, op = {key: np.array(x) for key, x in point.items()}, getattr(nk, name.split()[0])
    linear = nk.linearize(op, **point, **options, wrt=tuple(point))
    alone = nk.linearize(op, **{key: x[:1] for key, x in point.items()}, **options, wrt=tuple(point))
    g, v = (
        np.reshape([1.0, 0], linear.value.shape),
        tuple(rng.choice([1.0, -2], x.shape) for x in point.values()),
    )
    first = tuple(each[:1] for each in v)
    for got, want in zip(
        linear.vjp(g) + linear.hvp(g, v), alone.vjp(1.0) + alone.hvp(1.0, first), strict=True
    ):
        assert_allclose(got, np.concatenate([want, 0 * want]), 1e-14)
    assert_array_equal(linear.jvp(tuple(0 * each for each in v)), 0)
    next(iter(point.values()))[0, 0] = nan
    assert np.isnan(nk.linearize(op, **point, **options, wrt=tuple(point)).vjp(0.0)[1][0, 0])


def test_an_integer_arguments_gradient_has_float64_accuracy():
    a, b = np.int8([1, 2, 4]), np.float32([1, 2, 3])
    want = reference.Linearization(reference.logsumexp, {"a": a, "b": b}, ("a",)).vjp(1)[0]
    assert_allclose(nk.linearize(nk.logsumexp, a, b=b).vjp(), want, 1e-14)
