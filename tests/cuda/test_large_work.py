"""Large work gets a kernel with its sizes compiled in, which must give the general kernel's bits."""

import numpy as np
import pytest

import numkern as nk
from numkern._commands.cases import CASES

from ..kit.devices import Gpu
from ..kit.plans import forget_plans


@pytest.fixture
def assert_same_bits(monkeypatch):
    gpu = Gpu()
    from numkern._cuda.engine import cores, geometry
    from numkern._cuda.runtime import toolkit

    def check(call):
        general = call(gpu)
        monkeypatch.setattr(geometry, "LARGE", 0)
        monkeypatch.setattr(cores, "LARGE_COST", 0)
        monkeypatch.setattr(toolkit, "_loaded", {})
        forget_plans()
        np.testing.assert_equal(call(gpu), general)
        assert any(fixed for _, (_, fixed) in toolkit._loaded)

    return check


@pytest.mark.parametrize(
    ("op", "shape", "axis"),
    [
        (nk.softmax, (70, 10), 1),
        (nk.softmax, (2, 20_001), 1),
        (nk.logsumexp, (90, 3, 40), 0),
        (nk.logsumexp, (5, 7, 50), (0, 2)),
        (nk.logcumsumexp, (1, 9000), 1),
    ],
)
def test_on_slices(assert_same_bits, rng, op, shape, axis):
    x = rng.standard_normal(shape, "f4")
    assert_same_bits(lambda gpu: gpu.call(op, x, axis))


def case_results(name, results):
    case = CASES[name]
    arrays, g = case.inputs(case.shapes[0], 1, np.dtype("f4"))

    def call(gpu):
        on_gpu = {key: gpu.put(x) for key, x in arrays.items()}
        calls = case.calls(on_gpu, gpu.put(g), case.settings(case.shapes[0], 1, gpu.put))
        return [list(map(gpu.get, calls[result]())) for result in results or calls]

    return call


@pytest.mark.parametrize("name", ["log_matmul", "chain_logsumexp"])
def test_on_matrices(assert_same_bits, name):
    assert_same_bits(case_results(name, ["value"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.shapes and "embedding" not in name]
)
def test_every_op_on_matrices(assert_same_bits, name):
    assert_same_bits(case_results(name, None))


def test_a_mixture_whose_threads_run_along_the_points(rng):
    loc, x = rng.standard_normal((3, 4)), rng.standard_normal((40, 1, 4))
    tril = np.tril(rng.random((3, 4, 4))) + np.eye(4)
    gpu, white = Gpu(), np.linalg.solve(tril, (x - loc)[..., None])
    want = -0.5 * (white**2).sum((2, 3)) - np.linalg.slogdet(tril)[1] - 2 * np.log(2 * np.pi)
    p = nk.MultivariateNormal(gpu.put(loc), scale_tril=gpu.put(tril))
    np.testing.assert_allclose(gpu.call(p.log_prob, x), want, rtol=1e-13)


@pytest.mark.parametrize("coordinates", [1, 3])
def test_distances_in_few_coordinates_and_their_change(rng, coordinates):
    x, y, v = (rng.standard_normal((2, n, coordinates)) for n in (5, 41, 41))
    scale, bias, gpu = -rng.random(41), rng.standard_normal(41), Gpu()
    gaps = x[:, :, None] - y[:, None]
    weights = np.exp(scale * (gaps**2).sum(-1) + bias)
    change = (weights * scale * -2 * (gaps * v[:, None]).sum(-1)).sum(-1) / weights.sum(-1)
    matrix = nk.SquaredDistances(gpu.put(x), gpu.put(y), scale=gpu.put(scale), bias=gpu.put(bias))
    linear = gpu.linearize(nk.logsumexp, matrix, -1, wrt="a.y")
    np.testing.assert_allclose(linear.value, np.log(weights.sum(-1)), rtol=1e-12)
    np.testing.assert_allclose(linear.jvp(v), change, rtol=1e-11)
