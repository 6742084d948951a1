"""Lazy matrices whose parts are in chunks."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numkern as nk
import numkern.dask as nkd
from numkern._dask.graphs import device_of

from ..kit.devices import Gpu
from ..kit.laziness import computed, nothing_computed, scattered
from ..kit.lazy import CALLS, KINDS, calls, on_device, random_matrix, written_out


@pytest.mark.parametrize("name", CALLS)
def test_any_chunks_give_the_result_on_the_whole_matrix(name, rng):
    for lazy, axis, batches in (
        (KINDS[0], -1, ((), ())),
        (KINDS[1], -2, ((2,), ())),
        (KINDS[1], -1, ((), (2,))),
    ):
        op, arguments, _ = calls(rng, random_matrix(rng, lazy, 7, 6, 3, batches, skip_diagonal=True), axis)[
            name
        ]
        with nothing_computed():
            got = getattr(nkd, op.__name__)(**on_device(lambda x: scattered(rng, x, 0.2), arguments))
        assert_allclose(computed(got), op(**written_out(op, arguments)), atol=1e-13, strict=True)


def test_smoothing_leaves_out_the_diagonal_across_chunks(rng):
    x, labels = rng.standard_normal((7, 2)), np.arange(1, 8) % 7
    chunked = nkd.DotProducts(da.from_array(x, 3), da.from_array(x, 2), skip_diagonal=True)
    want = nk.cross_entropy(nk.DotProducts(x, x, skip_diagonal=True), labels, label_smoothing=0.2)
    assert_allclose(computed(nkd.cross_entropy(chunked, labels, label_smoothing=0.2)), want)


@pytest.mark.parametrize("shapes", [((2, 4, 5), (5,)), ((5,), (2, 5, 3)), ((5,), (5,)), ((4, 5), (5, 3))])
def test_softmax_matmul_of_an_array(shapes, rng):
    x, values = (np.float32(rng.standard_normal(shape)) for shape in shapes)
    x[..., :2] = -np.inf
    got = nkd.softmax_matmul(da.from_array(x - 1e4, 2), scattered(rng, values), bias=1e4)
    assert_allclose(computed(got), nk.softmax_matmul(x - 1e4, values, bias=1e4), atol=1e-6, strict=True)


def test_refusals():
    matrix = nkd.DotProducts(da.ones((4, 2), chunks=2), np.ones((3, 2)))
    with pytest.raises(ValueError, match="axis must be one of"):
        nkd.logsumexp(matrix)
    with pytest.raises(TypeError, match="toarray"):
        nkd.logcumsumexp(matrix, 1)
    with pytest.raises(TypeError, match=r"a.x is a Dask array; use the functions in numkern.dask"):
        nk.logsumexp(matrix, 1)


@pytest.mark.slow_if_emulated
def test_lazy_chunks_on_a_gpu(rng):
    gpu, (x, y) = Gpu(), rng.standard_normal((2, 6, 3)).astype(np.float32)
    chunked = da.from_array(y, (3, 3)).map_blocks(gpu.put, meta=gpu.put(np.empty((0, 0), np.float32)))
    for op, other in (("logsumexp", 1), ("softmax_matmul", y)):
        result = getattr(nkd, op)(nkd.SquaredDistances(x, chunked, scale=-1.0), other)
        with device_of(gpu.put(x)).computing():  # Dask itself joins chunks, on whichever GPU is selected
            got = result.map_blocks(gpu.get, meta=np.empty((0,) * result.ndim)).compute(scheduler="sync")
        assert_allclose(got, getattr(nk, op)(nk.SquaredDistances(x, y, scale=-1.0), other), atol=1e-5)
