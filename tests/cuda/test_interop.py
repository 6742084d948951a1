"""How arrays on a GPU are recognised, ordered between streams and refused."""

import sys

import numpy as np
import pytest
import scipy.special

import numkern as nk

from ..kit.accuracy import assert_close
from ..kit.devices import cuda_adapter
from ..kit.processes import run_script

X = np.arange(60.0).reshape(5, 12) % 7


@pytest.fixture
def gpu():
    adapter = cuda_adapter()
    if not hasattr(adapter, "events"):
        pytest.skip("these tests watch the emulated adapter")
    adapter.events.clear()
    return adapter


class Interface:
    def __init__(self, array, **fields):
        self.array, self.__cuda_array_interface__ = array, array.host.__array_interface__ | fields


class Dlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = lambda: array, lambda: (2, array.gpu)


@pytest.mark.parametrize(
    "wrap", [lambda array: array, Interface, Dlpack], ids=["native", "interface", "dlpack"]
)
@pytest.mark.parametrize("host", [X, X.T[::-1]], ids=["contiguous", "strided"])
def test_work_and_result_stay_on_the_arrays_gpu(gpu, wrap, host):
    result = nk.softmax(wrap(gpu.Array(host, gpu=1)), 1)
    assert result.gpu == 1
    assert [event[2] for event in gpu.events if event[0] == "launch"] == [1]
    assert_close(result.host, scipy.special.softmax(host, 1))


def test_an_array_api_array_comes_back_in_its_namespace(gpu):
    class Array(Dlpack):
        def __array_namespace__(self):
            return type("namespace", (), {"from_dlpack": Array})

    assert isinstance(nk.softmax(Array(gpu.Array(X, gpu=1)), 1), Array)
    assert [event[:2] for event in gpu.events[-2:]] == [
        ("export", 1)
    ] * 2  # the input goes back, then the result


def test_a_library_gets_only_c_order_and_broadcasts_for_itself(gpu):
    class Array(Dlpack):
        def __array_namespace__(self):
            return Namespace

    class Namespace:
        broadcast_to = staticmethod(np.broadcast_to)

        @staticmethod
        def from_dlpack(array):
            assert array.host.flags.c_contiguous  # as JAX insists
            return array.host

    tril = np.array([[1.0, 0], [2, 3]])
    p = nk.MultivariateNormal(Array(gpu.Array(X[0, :2])), scale_tril=Array(gpu.Array(tril))).expand((4,))
    for result, want in [(p.mean, X[0, :2]), (p.scale_tril, tril), (p.covariance_matrix, tril @ tril.T)]:
        assert result.strides[0] == 0
        assert_close(result, np.stack([want] * 4))


def test_a_producers_own_error_is_given_context(gpu):
    class Array:
        def __dlpack_device__(self):
            raise BufferError("only for unsharded arrays")

    with pytest.raises(TypeError, match="x cannot be read from its device: only for unsharded"):
        nk.softmax(Array())


def test_each_draw_has_a_seed_of_64_bits(gpu, rng):
    p = nk.MultivariateNormal(gpu.Array(np.zeros(2)), scale_tril=gpu.Array(np.eye(2)))
    for _ in range(16):
        p.rsample(rng=rng)
    seeds = {event[1] for event in gpu.events if event[0] == "seed"}
    assert len(seeds) == 16
    assert max(seeds).bit_length() == 64


def test_the_stand_in_flushes_subnormals_as_cupy_does(gpu):
    tiny = gpu.Array(np.float32([1e-40]))
    with gpu.selected(0):
        assert not (tiny > 0).host
        assert tiny.astype(np.float64).host == 0
        assert tiny.copy().host == tiny.host


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize("loading", [0, 1])
def test_a_subnormal_variance(gpu, loading):
    factor, noise, x = np.float32([[loading], [1]]), np.float32([1e-40, 1]), np.float32([0, 1])
    p = nk.LowRankMultivariateNormal(gpu.Array(np.zeros(2, "f4")), gpu.Array(factor), gpu.Array(noise))
    # The two coordinates are independent once the first is known to be 0.
    variances = np.array([1, 1] if loading else [noise[0], 2], float)
    want = -0.5 * (np.log(2 * np.pi * variances) + x**2 / variances).sum()
    assert_close(p.log_prob(gpu.Array(x)).host, want)
    assert p.cov_diag.host[0] == noise[0]


def test_a_dlpack_producer_is_ordered_around_every_launch(gpu):
    linear = nk.linearize(nk.logsumexp, Dlpack(gpu.Array(X)), 1)
    gpu.events.clear()
    linear.vjp()
    assert [event[0] for event in gpu.events] == ["import", "launch", "hold back"] * 2


def test_a_read_only_dlpack_array_is_no_out(gpu):
    out = Dlpack(gpu.Array(X.copy()))
    out.__cuda_array_interface__ = {"data": (0, True)}
    with pytest.raises(ValueError, match="out is read-only"):
        nk.softmax(gpu.Array(X), out=out)


def test_a_gpu_that_the_toolkit_cannot_serve(gpu):
    from numkern._cuda.runtime import toolkit

    with pytest.raises(RuntimeError, match=r"compute capability \(7, 5\) or later"):
        toolkit.build("kernel", (), None, (), 32, (7, 0))
    with pytest.raises(RuntimeError, match="could not assemble"):
        toolkit.assemble(".version 99.0", (9, 0))


def test_the_producers_stream_is_ordered_before_and_after(gpu):
    nk.logsumexp(Interface(gpu.Array(X), stream=77), 1)
    assert [event[0] for event in gpu.events] == ["wait for", "launch", "hold back"]
    assert gpu.events[0][1] == gpu.events[2][1] == 77


def test_numbers_and_lists_follow_the_arrays(gpu):
    result = nk.logsumexp(X.tolist(), 1, gpu.Array(np.ones(12), gpu=1))
    assert result.gpu == 1
    assert_close(nk.linearize(nk.logsumexp, gpu.Array(X), 1).vjp().host, scipy.special.softmax(X, 1))


def test_a_full_reduction_stays_on_the_gpu(gpu):
    assert nk.logsumexp(gpu.Array(X)).shape == ()
    assert ("download",) not in gpu.events


def test_out_that_overlaps_the_input(gpu):
    memory = np.vstack([X, X[:1]])
    nk.softmax(gpu.Array(memory[:-1]), 1, out=Interface(gpu.Array(memory[1:])))
    assert_close(memory[1:], scipy.special.softmax(X, 1))


def test_refusals(gpu):
    x = gpu.Array(X)
    with pytest.raises(ValueError, match="a is on GPU 0, but b is on the CPU"):
        nk.logsumexp(x, b=X)
    with pytest.raises(ValueError, match="a is on the CPU, but b is on GPU 0"):
        nk.logsumexp(X, b=x)
    with pytest.raises(ValueError, match="a is on GPU 0, but b is on GPU 1"):
        nk.logsumexp(x, b=gpu.Array(X, gpu=1))
    with pytest.raises(ValueError, match="x is on the CPU, but g is on GPU 0"):
        nk.linearize(nk.softmax, X).vjp(x)
    with pytest.raises(ValueError, match="out is on the CPU"):
        nk.softmax(x, out=X.copy())
    with pytest.raises(ValueError, match="out is read-only"):
        nk.softmax(x, out=Interface(x, data=(gpu.address(x), True)))
    with pytest.raises(ValueError, match="x is unaligned"):
        nk.softmax(Interface(x, data=(gpu.address(x) + 1, False)))
    with pytest.raises(TypeError, match="b must hold numbers"):
        nk.logsumexp(x, b=["1"])
    with pytest.raises(TypeError, match="masked"):
        nk.softmax(Interface(x, mask=x))
    with pytest.raises(TypeError, match="only on the CPU"):
        nk.softmax(gpu.Array(X + 1j))
    assert not gpu.events


def test_a_gpu_array_without_the_extra():
    script = """
        import sys, numkern as nk
        sys.modules["cupy"] = None
        class Array:
            __cuda_array_interface__ = {"shape": (2,), "typestr": "<f4", "data": (64, False), "version": 3}
        try:
            nk.softmax(Array())
        except ImportError as error:
            print(error)
    """
    assert "cuda12 or cuda13 extra" in run_script(script)


def test_a_grid_past_the_limit_is_launched_in_pieces(gpu, monkeypatch, rng):
    from numkern._cuda.engine import geometry

    monkeypatch.setattr(geometry, "LARGEST_GRID", 2)
    x = rng.standard_normal((1111, 7))
    assert_close(nk.softmax(gpu.Array(x), 1).host, scipy.special.softmax(x, 1))
    assert [event[3] for event in gpu.events] == [2, 2, 1]


# The blocks' totals form a tree of one level, of three with the last node unfinished, and of two, all full.
@pytest.mark.parametrize("shape", [(50_001,), (4500, 33), (4096, 32)], ids=str)
@pytest.mark.parametrize("largest_grid", [2**31 - 1, 7])
def test_a_long_scan_takes_each_part_once(gpu, monkeypatch, rng, shape, largest_grid):
    from numkern._cuda.engine import geometry

    monkeypatch.setattr(geometry, "LARGEST_GRID", largest_grid)
    x = rng.standard_normal(shape)
    on_gpu = gpu.Array(x.copy())
    nk.logcumsumexp(on_gpu, 0, out=on_gpu)
    assert_close(on_gpu.host, np.log(np.cumsum(np.exp(x.astype(np.longdouble)), 0)).astype(float))
    blocks, chunk = [event[3] for event in gpu.events], 2048 if x.ndim == 1 else 64
    assert max(blocks) <= largest_grid
    assert sum(blocks) == -(-len(x) // chunk) * -(-x[0].size // 32)


def test_threads_that_take_many_chunks(gpu, monkeypatch, rng):
    from numkern._cuda.engine import geometry

    monkeypatch.setattr(geometry, "ENOUGH_BLOCKS", 8)  # as if the array were a hundred times the size
    for shape in [(4, 23_002), (1, 91_002)]:
        x = rng.standard_normal(shape)
        assert_close(nk.softmax(gpu.Array(x), 1).host, scipy.special.softmax(x, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is reserved but never touched")
def test_offsets_beyond_32_bits(gpu):
    spread = np.zeros((3, 2**28 + 2**20))[:, :12]
    spread[...] = X[:3]
    for axis in (0, 1):
        assert_close(nk.logsumexp(gpu.Array(spread), axis).host, scipy.special.logsumexp(X[:3], axis))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.zeros_like(x, shape=()),
        lambda x: np.cumprod(x),
        lambda x: x.max(initial=0),
        lambda x: np.add.reduce(x),
        lambda x: np.sqrt(x, where=True),
        lambda x: np.cbrt(x),
    ],
)
def test_the_emulated_array_refuses_what_was_not_checked_against_cupy(call):
    from .emulated import Array

    with pytest.raises(TypeError, match="is not listed"):
        call(Array(np.ones(3)))
