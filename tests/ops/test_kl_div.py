"""kl_div and its derivatives, on each device."""

import numpy as np
import pytest
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_accurate, assert_close
from ..kit.derivatives import all_derivatives, check_op
from ..kit.devices import Cpu
from ..kit.reference import wide

BOTH = "input", "target"
pytestmark = pytest.mark.parametrize("log_target", [False, True])


def point(rng, log_target, input_shape, target_shape=None, dtype="f8"):
    shapes = input_shape, input_shape if target_shape is None else target_shape
    log_q, log_p = (np.array(rng.uniform(-9, 0, shape)) for shape in shapes)
    return {"input": log_q.astype(dtype), "target": np.array(log_p if log_target else np.exp(log_p), dtype)}


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70, 12), 1), ((9, 1001), None), ((200, 67), 0), ((4, 5, 60), (0, 2)), ((70_001,), 0)],
    ids=str,
)
def test_accuracy(device, log_target, shape, axis, dtype, rng):
    arrays = point(rng, log_target, shape, dtype=dtype)
    log_q, target = map(wide, arrays.values())
    terms, p = reference.kl_terms(log_q, target, log_target), np.exp(target) if log_target else target
    size = p * np.abs(log_q) + np.abs(terms + p) * (np.abs(target) if log_target else 1)
    options = arrays | {"log_target": log_target}
    assert_accurate(device.call(nk.kl_div, **options, reduction="none"), terms, size)
    assert_accurate(
        device.call(nk.kl_div, **options, reduction="sum", axis=axis), terms.sum(axis), size.sum(axis)
    )
    assert_accurate(device.call(nk.kl_div, **options, axis=axis), terms.mean(axis), size.mean(axis))


@pytest.mark.parametrize(
    ("input_shape", "target_shape"),
    [((1, 5), (4, 5)), ((300, 3), (3,)), ((6, 1, 70), (5, 1)), ((), (9,))],
    ids=str,
)
def test_broadcasting(device, log_target, input_shape, target_shape, rng):
    arrays = point(rng, log_target, input_shape, target_shape)
    terms, options = reference.kl_terms(*arrays.values(), log_target), arrays | {"log_target": log_target}
    assert_close(device.call(nk.kl_div, **options, reduction="none"), terms)
    assert_allclose(device.call(nk.kl_div, **options, reduction="batchmean"), terms.sum() / len(terms), 1e-12)


def test_special_values(device, log_target):
    log_q = np.array([-inf, nan, inf, -inf, -inf, nan, 0, 0])
    target = np.array(
        [-inf, -inf, -inf, -1, -900, -1, nan, nan] if log_target else [0, 0, 0, 0.5, 1e-310, 0.5, nan, -1]
    )
    got = device.call(nk.kl_div, log_q, target, reduction="none", log_target=log_target)
    assert_array_equal(got, [0, 0, 0, inf, inf, nan, nan, nan])
    assert device.call(nk.kl_div, log_q[:5], target[:5], log_target=log_target) == inf


def test_every_kind_of_array(kind, log_target, rng):
    arrays = point(rng, log_target, (9, 6, 53))
    got = nk.kl_div(*map(kind.put, arrays.values()), reduction="sum", axis=1, log_target=log_target)
    assert_close(kind.get(got), reference.kl_terms(*arrays.values(), log_target).sum(1))


def test_in_place_and_empty(log_target, rng):
    log_q, target = point(rng, log_target, (50, 30)).values()
    want = reference.kl_terms(log_q, target, log_target)
    assert nk.kl_div(log_q, target, reduction="none", log_target=log_target, out=target) is target
    assert_close(target, want)
    assert nk.kl_div([], [], reduction="sum", log_target=log_target) == 0
    assert np.isnan(nk.kl_div([], [], log_target=log_target))


def test_derivatives(device, log_target, rng):
    for reduction, axis in [("sum", 1), ("mean", 0)]:
        check_op(
            device,
            nk.kl_div,
            point(rng, log_target, (30, 70)),
            reduction=reduction,
            axis=axis,
            log_target=log_target,
        )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize("names", [BOTH, BOTH[:1], BOTH[1:]], ids=str)
@pytest.mark.parametrize("shapes", [((7, 30), (7, 30)), ((6, 1, 20), (5, 1))], ids=str)
def test_derivatives_for_every_option(log_target, reduction, names, shapes, rng):
    fixed = point(rng, log_target, *shapes)
    moving = {name: fixed.pop(name) for name in names}
    check_op(Cpu(), nk.kl_div, moving, **fixed, reduction=reduction, log_target=log_target)


def test_a_dropped_term_has_no_derivatives(device, log_target):
    log_q, target = (
        np.array([[nan, -inf, 0.0]] * 2),
        np.array([[-inf, -inf, 0] if log_target else [0, 0, 1.0]] * 2),
    )
    linear = device.linearize(
        nk.kl_div, log_q, target, reduction="sum", axis=1, log_target=log_target, wrt=BOTH
    )
    v = np.array([[nan, nan, 1]] * 2), np.array([[nan, nan, 3]] * 2)
    want = [0, 0, -2], [0, 0, 2], 2, [0, 0, -6], [0, 0, 10 if log_target else 4]
    for got, exact in zip(all_derivatives(linear, np.full(2, 2.0), v), want, strict=True):
        assert_array_equal(got[0], exact)


def test_a_term_survives_an_underflowing_probability(log_target):
    target = np.float32(-100 if log_target else 1e-42)
    want = reference.kl_terms(-1e30, float(target), log_target)
    assert_accurate(nk.kl_div(np.float32(-1e30), target, log_target=log_target), want)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"reduction": ["sum"]}, ValueError, "reduction must be one of"),
        ({"reduction": "none", "axis": 0}, ValueError, "axis is for"),
        ({"reduction": "batchmean", "axis": 0}, ValueError, "axis is for"),
        ({"target": [1, 2, 3]}, ValueError, r"input of shape \(2,\) and target of shape \(3,\)"),
        ({"target": 1j}, TypeError, "target must be real"),
        ({"target": None}, TypeError, "target must hold numbers"),
    ],
)
def test_errors(log_target, options, error, message):
    with pytest.raises(error, match=message):
        nk.kl_div(**{"input": log([0.5, 0.5]), "target": 0.5, "log_target": log_target} | options)
