"""What the emulator cannot show: real streams, other libraries' arrays, and blocks that run side by side."""

import numpy as np
import pytest
import scipy.special

import numkern as nk
from numkern._commands.cases import CASES

from ..kit.accuracy import assert_close
from ..kit.devices import Gpu, usable_gpus

pytestmark = pytest.mark.skipif(not usable_gpus(), reason="needs a real GPU")

X = np.arange(60, dtype="f4").reshape(5, 12) % 7


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.timed])
def test_a_full_gpu_agrees_with_the_cpu_and_repeats_its_bits(name):
    case, gpu = CASES[name], Gpu()
    shape = case.timed_shape(2**22)
    arrays, g = case.inputs(shape, 1, np.dtype("f4"))
    wanted = case.calls(
        {key: x.astype(float) for key, x in arrays.items()}, g, case.settings(shape, 1, np.asarray)
    )
    on_gpu = {key: gpu.put(x) for key, x in arrays.items()}, gpu.put(g), case.settings(shape, 1, gpu.put)
    for result, call in case.calls(*on_gpu).items():
        for got, again, want in zip(call(), call(), wanted[result](), strict=True):
            assert gpu.get(got).tobytes() == gpu.get(again).tobytes(), result
            assert np.abs(gpu.get(got) - want).max() < 1e-4 * max(np.abs(want).max(), 1), result


@pytest.mark.parametrize("shape", [(2**24 + 5,), (2**19 + 1, 33)], ids=str)
def test_the_blocks_of_a_long_scan_see_each_others_totals(cupy, rng, shape):
    x = rng.standard_normal(shape, "f4")
    on_gpu = cupy.asarray(x)
    first = nk.logcumsumexp(on_gpu, 0)
    np.testing.assert_allclose(
        first.get(), np.log(np.cumsum(np.exp(x.astype(float)), 0)), rtol=1e-6, atol=1e-6
    )
    assert all(cupy.array_equal(nk.logcumsumexp(on_gpu, 0), first) for _ in range(50))


@pytest.mark.slow
def test_more_entries_than_32_bits_count(cupy):
    x = cupy.zeros(2**31 + 8, "f2")
    x[-1] = 24
    assert float(nk.logsumexp(x)) == np.float16(np.log(x.size - 1 + np.exp(24)))
    assert nk.softmax(x.reshape(-1, 8), 1, out=x.reshape(-1, 8))[-2:, -1].tolist() == [0.125, 1]


def test_work_follows_the_current_stream(cupy):
    x = cupy.zeros((4096, 4096), "f4")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(100):
            x += 1
        assert_close(nk.logsumexp(x, 1).get(), np.full(4096, 100 + np.log(4096), "f4"))


def test_a_tensor_is_read_after_its_own_streams_work(torch):
    x = torch.zeros((4096, 4096), device="cuda")
    nk.logsumexp(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            x += 1
        result = nk.logsumexp(x, 1)
        x.zero_()
        assert_close(result.cpu().numpy(), np.full(4096, 100 + np.log(4096), "f4"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_tensors_in_and_out(torch, dtype):
    x = torch.tensor(X, dtype=getattr(torch, dtype), device="cuda").T
    want = torch.softmax(x.double(), 0).to(x.dtype)
    torch.testing.assert_close(nk.softmax(x, 0), want)
    torch.testing.assert_close(nk.linearize(nk.logsumexp, x, 0).vjp(), want)
    assert nk.softmax(x, 0, out=x) is x
    torch.testing.assert_close(x, want)


def test_arrays_of_jax_in_and_out():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    x = jax.numpy.asarray(X)
    for result in nk.softmax(x, 1), nk.linearize(nk.logsumexp, x, 1).vjp():
        assert result.devices() == x.devices()
        assert_close(np.asarray(result), scipy.special.softmax(X, 1))
    p = nk.DiagonalNormal(x[0], x[1] + 1).expand((3,))
    assert_close(np.asarray(p.variance), np.stack([X[1] + 1] * 3))
