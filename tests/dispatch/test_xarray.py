"""The recipes for xarray: labels are kept, and lazy data stays lazy."""

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr

import numkern as nk
import numkern.dask as nkd

from ..kit import reference
from ..kit.accuracy import assert_close
from ..kit.laziness import nothing_computed


@pytest.fixture
def logits(rng):
    coords = {
        "time": pd.date_range("2000-01-01", periods=12),
        "state": list("abcde"),
        "parity": ("state", [0, 1, 0, 1, 0]),
    }
    return xr.DataArray(3 * rng.standard_normal((12, 5, 4)), coords, ("time", "state", "run"))


@pytest.fixture(params=["in memory", "lazy"])
def check(request):
    """Checks `recipe(ops, *arrays)`, with the plain ops or on chunks with those of `numkern.dask`."""

    def in_memory(recipe, *arrays, want):
        xr.testing.assert_allclose(recipe(nk, *arrays), want, rtol=1e-13, atol=1e-14)

    def lazy(recipe, *arrays, want):
        with nothing_computed():
            result = recipe(nkd, *(array.copy(data=array.chunk(3).data) for array in arrays))
        assert dask.is_dask_collection(result)
        xr.testing.assert_allclose(result.compute(), want, rtol=1e-13, atol=1e-14)

    return lazy if request.param == "lazy" else in_memory


def along(dim, f, *arrays, keeps=False, **options):
    cores = {"input_core_dims": [[dim]] * len(arrays), "output_core_dims": [[dim] * keeps]}
    return xr.apply_ufunc(f, *arrays, **cores, kwargs=options, dask="allowed")


@pytest.mark.parametrize("dim", ["state", ("time", "run"), ...], ids=str)
def test_reduce(check, logits, dim):
    check(lambda ops, x: x.reduce(ops.logsumexp, dim), logits, want=np.log(np.exp(logits).sum(dim)))


def test_reduce_a_dataset(check, logits):
    def recipe(ops, x):
        return xr.Dataset({"up": x, "down": -x}).reduce(ops.logsumexp, "time")

    want = np.log(np.exp(xr.Dataset({"up": logits, "down": -logits})).sum("time"))
    check(recipe, logits, want=want)


def test_missing_values_are_dropped_as_minus_infinity(check, logits):
    holed = logits.where(logits > -2)
    want = np.log(np.exp(holed).sum("time"))
    check(lambda ops, x: x.fillna(-np.inf).reduce(ops.logsumexp, "time"), holed, want=want)


@pytest.mark.parametrize(
    "group",
    [lambda x: x.groupby("parity"), lambda x: x.resample(time="5D"), lambda x: x.coarsen(time=4)],
    ids=["groupby", "resample", "coarsen"],
)
def test_reduce_groups(check, logits, group):
    check(lambda ops, x: group(x).reduce(ops.logsumexp), logits, want=np.log(group(np.exp(logits)).sum()))


def test_softmax_within_groups(check, logits):
    def recipe(ops, x):
        return x.groupby("parity").map(lambda group: along("state", ops.softmax, group, keeps=True, axis=-1))

    weights = np.exp(logits).groupby("parity")
    check(lambda ops, x: recipe(ops, x).transpose(*x.dims), logits, want=weights / weights.sum())


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logcumsumexp"])
def test_apply_ufunc(check, logits, op):
    want = logits.copy(data=getattr(reference, op)(logits.values, 0)).transpose(..., "time")
    check(lambda ops, x: along("time", getattr(ops, op), x, keeps=True, axis=-1), logits, want=want)


def test_apply_ufunc_lines_up_arguments_by_name(check, logits):
    target = logits.isel(time=0, drop=True).T
    p, q = (np.exp(x) / np.exp(x).sum("state") for x in (target, logits))
    want = (np.log(p / q) * p).sum("state").transpose("time", "run")
    check(lambda ops, x, t: along("state", ops.kl_div_logits, x, t), logits, target, want=want)

    def weighted(ops, x, weights):
        return along("state", lambda a, b: ops.logsumexp(a, -1, b), x, weights)

    check(weighted, logits, p, want=np.log((np.exp(logits) * p).sum("state")))


def test_plain_ops_run_on_chunks_of_whole_slices(logits):
    with nothing_computed():
        result = xr.apply_ufunc(
            nk.logsumexp,
            logits.chunk(time=5),
            input_core_dims=[["state"]],
            kwargs={"axis": -1},
            dask="parallelized",
            output_dtypes=[float],
        )
    xr.testing.assert_allclose(result.compute(), np.log(np.exp(logits).sum("state")))


def test_a_data_array_given_directly_loses_its_labels(logits):
    lazy, want = logits.chunk(2), scipy.special.softmax(logits.values, 1)
    with nothing_computed():
        result = nkd.softmax(lazy, 1)
    for got in (nk.softmax(logits, 1), nk.softmax(lazy, 1), result.compute()):
        assert type(got) is np.ndarray
        assert_close(got, want)


def test_a_plain_op_on_lazy_data_points_to_the_dask_module(logits):
    with pytest.raises(TypeError, match=r"numkern\.dask"):
        logits.chunk(2).reduce(nk.logsumexp, "state")
