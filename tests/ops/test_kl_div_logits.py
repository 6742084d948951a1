"""kl_div_logits and its derivatives, on each device."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_accurate, assert_close, eps
from ..kit.derivatives import all_derivatives, check_op
from ..kit.devices import Cpu
from ..kit.reference import exact, wide

BOTH = "input", "target"


def assert_kl_accurate(got, x, t, axis=-1, temperature=1):
    log_q, log_p = (reference.log_softmax(wide(each) / temperature, axis) for each in (x, t))
    want, p = reference.kl_div_logits(wide(x), wide(t), axis, temperature), np.exp(log_p)
    slopes = np.exp(log_q) - p, p * (log_p - log_q - np.expand_dims(want, axis))
    size = (np.abs(slopes[0] * x) + np.abs(slopes[1] * t)).sum(axis) / temperature
    reference_error = 2.0**-62 * (p * (np.abs(log_p) + np.abs(log_q))).sum(axis) / eps(x.dtype)
    assert_accurate(got, want, size + reference_error)
    assert np.all(got >= 0)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((301, 3), 1), ((37, 101), 1), ((3, 4001), 1), ((1, 70_001), 1), ((200, 67), 0), ((9, 8, 70), (0, 2))],
    ids=str,
)
def test_accuracy(device, shape, axis, dtype, rng):
    for scale, distance, temperature in [(3, 3, 1), (0.3, 0.4, 1), (3, 0.1, 2.5), (300, 300, 1)]:
        t = scale * rng.standard_normal(shape)
        x, t = (t + distance * rng.standard_normal(shape)).astype(dtype), t.astype(dtype)
        assert_kl_accurate(
            device.call(nk.kl_div_logits, x, t, axis, temperature=temperature), x, t, axis, temperature
        )


NEARLY_EQUAL = {
    "noise": lambda t, noise: t + 1e-2 * noise,
    "rounding": lambda t, noise: t + 1e-6 * noise,
    "constant": lambda t, noise: t + 100.3,
    "constant and noise": lambda t, noise: t - 1000 + 1e-3 * noise,
    "only the peak": lambda t, noise: t + 1e-3 * (t == t.max(-1, keepdims=True)),
}


@pytest.mark.parametrize("change", NEARLY_EQUAL)
@pytest.mark.parametrize(("shape", "scale"), [((6, 40), 3), ((2, 600), 0.01), ((6, 40), 15)], ids=str)
def test_nearly_equal_distributions_keep_their_relative_accuracy(device, change, shape, scale, dtype, rng):
    t = (scale * rng.standard_normal(shape)).astype(dtype)
    x = NEARLY_EQUAL[change](t, rng.standard_normal(shape)).astype(dtype)
    want = reference.kl_div_logits(exact(x), exact(t)).astype(float)
    assert_allclose(
        device.call(nk.kl_div_logits, x, t), want, rtol=80 * eps(dtype), atol=np.finfo(dtype).tiny
    )


def test_a_large_vocabulary_that_nearly_agrees(rng):
    t = (3 * rng.standard_normal((8, 100_000))).astype("f4")
    x = (t + 7 + 1e-3 * rng.standard_normal(t.shape)).astype("f4")
    assert_allclose(
        nk.kl_div_logits(x, t), reference.kl_div_logits(wide(x), wide(t)).astype(float), rtol=1e-6
    )
    assert not nk.kl_div_logits(t, t).any()


@pytest.mark.parametrize("gap", [1, 16, 3000])
def test_special_values(device, gap, dtype):
    cases = [
        ([0, 0, -inf], [0, 0, -inf], 0),
        ([0, 0, 0], [0, -inf, -inf], log(3)),
        ([0, 0, -30], [0, 0, -inf], np.log1p(np.exp(-30) / 2)),
        ([0, -inf, 0], [0, -900, 0], inf),
        ([-inf, -inf, -inf], [0, 0, 0], inf),
        ([0, nan, 0], [-inf, -inf, -inf], 0),
        ([0, nan, 0], [0, -inf, 0], nan),
        ([0, -inf, 0], [0, 0, nan], nan),
        ([nan, -inf, 0], [0, 0, 0], nan),
        ([0, 0, 0], [inf, 5, inf], log(1.5)),
        ([inf, inf, 0], [inf, 5, 5], log(2)),
        ([inf, 0, 0], [0, 0, 0], inf),
        ([-1e30, 0, 0], [1e30, 0, 0], 1e30),
    ]
    x, t = np.full((2, len(cases), 3 * gap), -inf, dtype)
    x[:, ::gap], t[:, ::gap], want = zip(*cases, strict=True)
    assert_allclose(device.call(nk.kl_div_logits, x, t), want, 1e-5)


def test_a_mask_of_the_lowest_number_at_a_low_temperature(device, dtype):
    x, t = np.array([[0, 0, 0], [0, 0, np.finfo(dtype).min]], dtype)
    linear = device.linearize(nk.kl_div_logits, x, t, temperature=np.float32(0.25), wrt=BOTH)
    assert_allclose(linear.value, log(1.5), 1e-6)
    assert_allclose(linear.vjp(np.ones((), dtype)), [[-2 / 3, -2 / 3, 4 / 3], [0, 0, 0]], 1e-6)


@settings(max_examples=100)
@given(
    hnp.arrays(
        "f4",
        st.tuples(st.just(2), st.integers(1, 20), st.integers(1, 70)),
        elements=st.floats(-200, 200, width=32),
    )
)
def test_any_logits(pair):
    assert_kl_accurate(nk.kl_div_logits(*pair), *pair)


def test_every_kind_of_array(kind, rng):
    x, t = rng.standard_normal((2, 9, 6, 53))
    got = kind.get(nk.kl_div_logits(kind.put(x), kind.put(t[0]), 1, keepdims=True))
    assert_close(got, reference.kl_div_logits(x, t[0], 1)[:, None])


def test_no_temporary_of_the_inputs_size():
    x, out = np.zeros((2, 100, 5000), "f4")
    nk.kl_div(x, x), nk.linearize(nk.kl_div_logits, x, x).vjp(out=out)
    tracemalloc.start()
    nk.kl_div(x, x), nk.linearize(nk.kl_div_logits, x, x).vjp(out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("temperature", [0, -1, inf, nan, "2", None, [1.0], 1e-310])
def test_bad_temperature(temperature):
    with pytest.raises(ValueError, match="temperature must be"):
        nk.kl_div_logits([0.0], [0.0], temperature=temperature)


class TestDerivatives:
    @pytest.mark.parametrize(("shape", "axis"), [((70, 12), 1), ((2, 9000), 1), ((90, 40), 0)], ids=str)
    def test_to_second_order(self, device, shape, axis, rng):
        point = dict(zip(BOTH, 3 * rng.standard_normal((2, *shape)), strict=True))
        check_op(device, nk.kl_div_logits, point, axis=axis, temperature=1.7)

    @pytest.mark.parametrize("names", [BOTH, BOTH[:1], BOTH[1:]], ids=str)
    @pytest.mark.parametrize(
        "shapes", [((5, 30), (5, 30)), ((4, 1, 20), (6, 20)), ((5, 30), (5, 1))], ids=str
    )
    def test_broadcast_arguments(self, names, shapes, rng):
        fixed = {name: rng.standard_normal(shape) for name, shape in zip(BOTH, shapes, strict=True)}
        moving = {name: fixed.pop(name) for name in names}
        check_op(Cpu(), nk.kl_div_logits, moving, **fixed, keepdims=True)

    def test_masked_entries(self, device, dtype):
        """Masked in the target alone, an entry still takes a share of q. Masked in both, it is gone."""
        x, t = (
            np.array([[[1, 2.5, 0.5, -inf], [1, 2, 3, nan]], [[0, 1, -inf, -inf], [-inf] * 4]], dtype) - 1e4
        )
        g, v = (
            np.array([2, nan], dtype),
            tuple(np.array([[[1, 3, -2, nan], [nan] * 4], [[2, 1, nan, nan], [nan] * 4]], dtype)),
        )
        got = all_derivatives(device.linearize(nk.kl_div_logits, x, t, wrt=BOTH), g, v)
        far = reference.Linearization(
            reference.kl_div_logits, {"input": [1, 2.5, 0.5, -300], "target": [0, 1, -300, -300]}, BOTH
        )
        for result, want in zip(got, all_derivatives(far, 2, np.nan_to_num(v)[:, 0]), strict=True):
            assert_close(result[0], want)
            assert_array_equal(result[1], 0)
