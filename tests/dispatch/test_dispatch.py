"""Arrays in and out: dtypes, `out=`, memory and errors."""

import fractions
import tracemalloc

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal

import numkern as nk

from ..kit.accuracy import assert_close

X = np.array([[0.0, 1, 2], [3, 5, 4]])
BF16 = np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [
        ("f4", 2.0, "f4"),
        ("f2", 2, "f2"),
        ("i4", 2.0, "f8"),
        ("f4", np.float64(2), "f8"),
        ("f4", [2.0], "f8"),
        ("i1", np.float16(2), "f2"),
        ("i8", np.float32(2), "f8"),
        (BF16, 2.0, BF16),
        (BF16, np.float16(2), "f4"),
        ("f4", 2 + 0j, "c8"),
    ],
    ids=str,
)
def test_promotion(a, b, want):
    result = nk.logsumexp(np.zeros(4, a), b=b)
    assert isinstance(result, np.generic)
    assert result.dtype == want
    assert abs(complex(result) - np.log(8)) < 0.01


def test_objects_that_are_numbers():
    assert nk.logsumexp([fractions.Fraction(1, 2), -(10**30)]) == 0.5


def test_a_result_keeps_the_inputs_order():
    assert nk.softmax(np.asfortranarray(X), 1).flags.f_contiguous
    assert nk.softmax(X, 0).flags.c_contiguous


def test_broadcast_input(device):
    x = np.broadcast_to(X[:, None], (2, 90, 3))
    for axis in (1, 2, None):
        assert_close(device.call(nk.softmax, x, axis), scipy.special.softmax(x, axis))


def test_sixty_four_dimensions(rng):
    x = rng.standard_normal((2, 1, 1, 1, 1, 1, 1, 1) * 8)
    want = scipy.special.logsumexp(x.squeeze(), (0, 2, 4, 6))
    assert_close(nk.logsumexp(x, (0, 16, 32, 48), b=1.0).squeeze(), want)


@pytest.mark.skipif(
    not np.from_dlpack(np.ones(1)).flags.writeable, reason="this NumPy cannot write through DLPack"
)
def test_array_api_result_and_out():
    out = array_api_strict.empty(2)
    assert nk.logsumexp(array_api_strict.asarray(X), 1, b=[1, 1, 1], out=out) is out
    assert_close(np.from_dlpack(out), scipy.special.logsumexp(X, 1))


def test_array_api_devices_do_not_mix():
    first, second = (
        array_api_strict.asarray(X, device=array_api_strict.Device(name))
        for name in ("CPU_DEVICE", "device1")
    )
    assert nk.softmax(second).device == second.device
    assert type(nk.logsumexp(X, 1, first)) is np.ndarray
    with pytest.raises(ValueError, match=r"a is on .*CPU_DEVICE.* but b is on .*device1"):
        nk.logsumexp(first, b=second)


def test_tensors():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 + 1j, 2 + 5j]).conj().imag
    assert_close(nk.softmax(negated).numpy(), scipy.special.softmax([-1, -5]))
    assert nk.logsumexp(torch.zeros(1, dtype=torch.bfloat16)).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="requires grad"):
        nk.softmax(torch.zeros(2, requires_grad=True))


class TestOut:
    @pytest.mark.parametrize("op", [nk.softmax, nk.log_softmax])
    @pytest.mark.parametrize("shape", [(50, 5), (4, 300), (2, 50_000)], ids=str)
    @pytest.mark.parametrize("axis", [0, 1])
    def test_in_place(self, device, op, shape, axis, rng):
        host = np.where(rng.random(shape) < 0.1, -np.inf, rng.standard_normal(shape))
        want, x = device.call(op, host, axis), device.put(host)
        assert op(x, axis, out=x) is x
        assert_array_equal(device.get(x), want)

    @pytest.mark.parametrize("target", [np.s_[1:], np.s_[:0:-1]], ids=["shifted", "reversed"])
    def test_overlapping(self, target, rng):
        memory = rng.standard_normal((301, 300))
        want = nk.softmax(memory[:-1], 1)
        assert_array_equal(nk.softmax(memory[:-1], 1, out=memory[target]), want)

    def test_a_column_of_the_input(self, rng):
        x = rng.standard_normal((300, 300))
        want = nk.logsumexp(x, 0)
        assert_array_equal(nk.logsumexp(x, 0, out=x[:, 0]), want)

    @pytest.mark.parametrize("order", "CF")
    @pytest.mark.parametrize("stored", ["<f8", ">f8"])
    def test_strided(self, order, stored, rng):
        x, memory = rng.standard_normal((30, 70)), np.full((60, 210), 7, stored, order)
        assert_close(nk.softmax(x, 1, out=memory[::2, ::3]), scipy.special.softmax(x, 1))
        assert (memory == 7).sum() == memory.size - x.size

    def test_with_a_sign(self):
        out = np.empty(())
        value, sign = nk.logsumexp([0.0], b=-1, return_sign=True, out=out)
        assert (value is out, out, sign) == (True, 0, -1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("stored", ["f4", "f2", "i4"])
@pytest.mark.parametrize("axis", [None, 0, 2, (1, 2)], ids=str)
def test_no_temporary_grows_with_the_input(order, stored, axis):
    x = np.zeros((64, 128, 96), stored, order)
    b, where = np.ones(96, "f4"), np.ones((64, 1, 96), bool)
    for call in (lambda: nk.logsumexp(x, axis, b, where=where), lambda: nk.softmax(x, axis)):
        call(), call()  # the first makes a plan, and the second a shortcut
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < result.nbytes + 10_000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"a": None}, TypeError, "a must hold numbers, not NoneType"),
        ({"a": ["1"]}, TypeError, "a must hold numbers"),
        ({"a": [1, object()]}, TypeError, "a must hold numbers, not object"),
        ({"a": np.zeros(2, "M8[s]")}, TypeError, "a must hold numbers"),
        ({"a": np.zeros(2, np.longdouble)}, TypeError, "long double"),
        ({"a": [[1], [2, 3]]}, ValueError, "a is not a regular array"),
        ({"a": np.ma.array([1.0])}, TypeError, "where="),
        ({"b": np.ones(2)}, ValueError, r"a of shape \(2, 3\) and b of shape \(2,\)"),
        ({"where": np.ones(3)}, TypeError, "where must be boolean"),
        ({"where": np.ones((4, 2, 3), bool)}, ValueError, r"where of shape \(4, 2, 3\)"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": (1, -1)}, ValueError, "twice"),
        ({"axis": 1.0}, TypeError, "axis must be"),
        ({"axis": True}, TypeError, "axis must be"),
        ({"axis": [1]}, TypeError, "axis must be"),
        ({"keepdims": "yes"}, ValueError, "keepdims"),
        ({"out": np.zeros(3)}, ValueError, r"out has shape \(3,\)"),
        ({"out": np.zeros(2, "f4")}, ValueError, "out has dtype float32"),
        ({"out": [0.0, 0.0]}, TypeError, "out must be an array"),
        ({"out": np.broadcast_to(0.0, 2)}, ValueError, "out is read-only"),
        ({"out": np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,))}, ValueError, "share memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_argument_and_leave_out_alone(options, error, message):
    out = np.full(2, 7.0)
    nk.logsumexp(X, 1, out=out.copy())  # a plan for the good call must not let the bad one through
    with pytest.raises(error, match=message):
        nk.logsumexp(**{"a": X, "axis": 1, "out": out} | options)
    assert out.tolist() == [7, 7]


def test_a_repeated_call_still_sees_what_differs():
    x, t = np.array([[0.0, 1]]), np.array([[2.0, 0]])
    for _ in range(3):
        assert nk.kl_div_logits(x, t) == nk.kl_div_logits(target=t, input=x) != nk.kl_div_logits(t, x)
        assert nk.logsumexp(x, 1).shape == (1,)
        assert type(nk.logsumexp(x)) is np.float64
        with pytest.raises(TypeError, match="axis"):
            nk.logsumexp(x, True)
    at = [nk.kl_div_logits(x, t, temperature=np.array(each)) for each in (1.0, 1.0, 2.0)]
    assert at[0] == at[1] != at[2]
    assert [nk.softmax(x, 1, groups=np.array([0, k]))[0, 0] == 1 for k in (1, 1, 0)] == [True, True, False]
