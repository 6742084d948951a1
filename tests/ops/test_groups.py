"""`nk.Groups` and `groups=`."""

import pickle

import dask.array as da
import numpy as np
import pytest
from dask.core import flatten, get_deps
from dask.optimization import cull
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.dask as nkd
from numkern._dask.graphs import device_of
from numkern._op_types.slices.groups import blocks

from ..kit import reference
from ..kit.accuracy import assert_close
from ..kit.derivatives import check_op
from ..kit.devices import Cpu, Gpu
from ..kit.laziness import computed, nothing_computed, scattered
from ..kit.memory import kept_and_peak_bytes
from ..kit.reference import wide

EMPTY = {"logsumexp": -inf, "logmeanexp": nan}
MAIN = {"logsumexp": "a", "logmeanexp": "a", "softmax": "x", "log_softmax": "x", "logcumsumexp": "x"}
LENGTHS = [3, 0, 1, 70, 2, 3, 5, 0, 61, 4]


def labels_of(rng, shuffled=True):
    labels = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    return rng.permutation(labels) if shuffled else labels


def one_by_one(op, x, labels, axis, **options):
    x = np.moveaxis(wide(x), axis, 0)
    result = np.full((len(LENGTHS), *x.shape[1:]), EMPTY[op], x.dtype) if op in EMPTY else x.copy()
    for group in np.unique(labels):
        result[group if op in EMPTY else labels == group] = getattr(reference, op)(
            x[labels == group], 0, **options
        )
    return np.moveaxis(result, 0, axis)


@pytest.mark.parametrize("op", MAIN)
@pytest.mark.parametrize(
    ("before", "after", "shuffled"), [((), (), False), ((3,), (), True), ((2,), (3, 2), True)], ids=str
)
def test_each_group_is_a_slice(op, before, after, shuffled, dtype, rng):
    labels, axis = labels_of(rng, shuffled), len(before)
    x = (3 * rng.standard_normal((*before, len(labels), *after))).astype(dtype)
    got = getattr(nk, op)(x, axis, groups=labels)
    assert got.dtype == dtype
    assert_close(got, one_by_one(op, x, labels, axis))


@pytest.mark.parametrize("op", MAIN)
def test_derivatives_with_a_bias_and_a_mask(op, rng):
    groups = nk.Groups(labels_of(rng))
    point = {MAIN[op]: rng.standard_normal((groups.size, 2)), "bias": rng.standard_normal((groups.size, 1))}
    check_op(Cpu(), getattr(nk, op), point, axis=0, groups=groups, where=rng.random((groups.size, 2)) < 0.9)


@pytest.mark.parametrize("op", MAIN)
@pytest.mark.parametrize("order", "CF")
def test_runs_of_one_length_are_read_where_they_lie(op, order, rng):
    x, groups = np.asarray(rng.standard_normal((12, 3)), order=order), nk.Groups.from_lengths([4] * 3)
    want = getattr(reference, op)(wide(x).reshape(3, 4, 3), 1).reshape(-1, 3)
    for _ in range(4):  # the later calls repeat a recording
        assert_close(got := getattr(nk, op)(x, 0, groups=groups), want)
        assert not np.shares_memory(got, x)
    point = {MAIN[op]: x, "bias": rng.standard_normal((12, 1))}
    check_op(Cpu(), getattr(nk, op), point, axis=0, groups=groups, where=rng.random((12, 3)) < 0.9)
    assert_close(getattr(nk, op)(x, 0, groups=groups, out=x[: len(want)]), want)


def test_one_long_run_is_not_copied():
    x, groups = np.zeros(2**20), nk.Groups.from_lengths([2**20])
    assert_allclose(nk.logsumexp(x, groups=groups), 20 * log(2), rtol=1e-15)
    assert kept_and_peak_bytes(lambda: nk.logsumexp(x, groups=groups))[1] < x.nbytes / 8


def in_runs(rng):
    """Enough for several pieces, with empty, short and long runs in each."""
    lengths = np.r_[0, (2 * rng.pareto(0.9, 1500)).astype(int) % 300, 64, 65, 0]
    return nk.Groups.from_lengths(lengths), np.repeat(np.arange(len(lengths)), lengths)


def test_the_gradient_of_a_softmax_over_many_runs(rng):
    groups, labels = in_runs(rng)
    x, g = rng.standard_normal((2, 3, groups.size)).astype("f4")
    linear = nk.linearize(nk.softmax, x, 1, groups=groups)
    for row, gradient in enumerate(linear.vjp(g)):
        terms = np.exp(x[row].astype(float))
        weights = terms / np.bincount(labels, terms)[labels]
        assert_close(linear.value[row], weights)
        assert_allclose(gradient, weights * (g[row] - np.bincount(labels, weights * g[row])[labels]), 0, 5e-7)
    assert_array_equal(linear.vjp(np.stack([g, 2 * g]), stacked=True)[1], 2 * linear.vjp(g))


@pytest.mark.parametrize(
    "op", ["logsumexp", *(pytest.param(op, marks=pytest.mark.slow) for op in list(MAIN)[1:])]
)
def test_derivatives_over_runs_with_a_bias_and_a_mask(op, rng):
    groups = nk.Groups.from_lengths(np.add(LENGTHS * 3, 4))
    point = {MAIN[op]: rng.standard_normal((2, groups.size)), "bias": rng.standard_normal(groups.size)}
    check_op(Cpu(), getattr(nk, op), point, axis=1, groups=groups, where=rng.random((2, groups.size)) < 0.9)


def test_a_reversed_scan_over_runs(rng):
    labels = labels_of(rng, shuffled=False)
    x = rng.standard_normal(len(labels))
    got = nk.logcumsumexp(x, groups=labels, reverse=True)
    assert_close(got, one_by_one("logcumsumexp", x, labels, 0, reverse=True))
    groups = nk.Groups.from_lengths(LENGTHS * 3)
    check_op(Cpu(), nk.logcumsumexp, {"x": rng.standard_normal(groups.size)}, groups=groups, reverse=True)


def test_padding_adds_nothing_to_an_infinite_second_derivative():
    x, v = np.zeros(7), np.array([inf, 0, 0] + [0] * 4)
    got = nk.linearize(nk.logcumsumexp, x, groups=nk.Groups.from_lengths([3, 4])).hvp(1.0, v)
    assert_array_equal(got[1:], [-inf] * 2 + [0] * 4)


def test_options_of_the_ops(rng):
    labels = labels_of(rng)
    x, out = rng.standard_normal((2, len(labels)))
    options = {"reverse": True, "exclusive": True}
    assert nk.logcumsumexp(x, groups=labels, **options, out=out) is out
    assert_close(out, one_by_one("logcumsumexp", x, labels, 0, **options))
    check_op(Cpu(), nk.logcumsumexp, {"x": x}, groups=labels, **options)
    check_op(Cpu(), nk.logsumexp, {"a": x, "b": 1 + rng.random(len(x))}, groups=labels)
    got = nk.logsumexp([0.0, 0, 0], b=[1, 2, -3], groups=[0, 2, 0], return_sign=True, keepdims=True)
    assert_allclose(got, [[log(2), -inf, log(2)], [-1, 0, 1]], 1e-15)


@pytest.mark.parametrize("shape", [(5,), (5, 3)], ids=str)
def test_on_each_device(device, shape, rng):
    x, labels = rng.standard_normal(shape), np.array([2, 0, 2, 2, 0])
    linear = device.linearize(nk.logsumexp, x, 0, groups=labels)
    weights = np.exp(x) / np.array([np.exp(x[labels == k]).sum(0) for k in labels])
    assert_close(linear.value[labels], x - np.log(weights))
    assert_close(linear.vjp(np.ones(linear.value.shape)), weights)


def test_nan_stays_in_its_group_and_nothing_is_fine():
    assert_array_equal(nk.softmax([1e9, nan, 1e9, -inf], groups=[0, 1, 0, 2]), [0.5, nan, 0.5, 0])
    assert nk.logsumexp([], groups=[]).shape == nk.softmax([], groups=[]).shape == (0,)
    assert_array_equal(nk.logsumexp(np.empty((2, 0)), 1, groups=nk.Groups([], 2)), [[-inf] * 2] * 2)


def test_many_groups_of_every_size(rng):
    lengths = np.r_[np.ones(100_000, int), (4 * (1 + rng.pareto(1.2, 2000))).astype(int), 100_000]
    labels = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    x = rng.standard_normal(len(labels)).astype("f4")
    assert_close(nk.logsumexp(x, groups=labels), np.log(np.bincount(labels, np.exp(x.astype(float)))))
    assert len(nk.Groups(labels)._buckets.picks.packed_entries) < 1.5 * len(x)


@pytest.mark.parametrize("op", MAIN)
def test_a_group_may_span_chunks(op, rng):
    labels = labels_of(rng)
    x = rng.standard_normal((2, len(labels)))
    got = computed(getattr(nkd, op)(da.from_array(x, (2, 40)), 1, bias=0.5, groups=labels))
    assert_close(got, one_by_one(op, x + 0.5, labels, 1))


@pytest.mark.parametrize("shuffled", [False, True], ids=["runs", "shuffled"])
@pytest.mark.parametrize(
    ("op", "options"),
    [*((op, {}) for op in MAIN), ("logcumsumexp", {"reverse": True, "exclusive": True})],
    ids=str,
)
def test_any_chunks_and_special_values(op, options, shuffled, rng):
    labels = labels_of(rng, shuffled)
    for _ in range(3):
        x, bias = rng.normal(0, 30, (2, len(labels), 1)), rng.standard_normal(3)
        x[0, ::9], x[1, 5], x[1, 99] = -inf, inf, nan
        where = rng.random((len(labels), 3)) < 0.9
        given = options | {"groups": nk.Groups(labels, 12)}
        with nothing_computed():
            got = getattr(nkd, op)(scattered(rng, x), 1, bias=scattered(rng, bias), where=where, **given)
        assert_allclose(computed(got), getattr(nk, op)(x, 1, bias=bias, where=where, **given), 1e-13, 1e-15)


@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("op", ["logsumexp", "softmax", "logcumsumexp"])
def test_chunks_on_a_gpu(op, rng):
    gpu, x, labels = Gpu(), rng.standard_normal(8), np.array([2, 0, 2, 2, 0, 0, 2, 0])
    with device_of(gpu.put(x)).computing():
        lazy = da.from_array(x, 4).map_blocks(gpu.put, meta=gpu.put(np.empty(0)))
        got = getattr(nkd, op)(lazy, groups=labels).map_blocks(gpu.get, meta=np.empty(0))
        assert_close(got.compute(scheduler="sync"), getattr(nk, op)(x, groups=labels))


def test_signs_and_nothing_in_dask():
    got = nkd.logsumexp(da.zeros(3, chunks=1), b=[1, 2, -3], groups=[0, 2, 0], return_sign=True)
    assert_allclose(computed(got), [[log(2), -inf, log(2)], [-1, 0, 1]], 1e-15)
    assert_array_equal(computed(nkd.logsumexp(da.zeros(0), groups=nk.Groups([], 2))), [-inf] * 2)
    for op in MAIN:
        assert computed(getattr(nkd, op)(da.zeros(0), groups=[])).shape == (0,)


@pytest.mark.parametrize("op", MAIN)
def test_the_graph_of_shuffled_groups_is_linear_in_the_chunks(op, rng):
    def reads_of_each_task(chunks):
        labels = rng.integers(5 * chunks, size=100 * chunks)
        result = getattr(nkd, op)(da.zeros(len(labels), chunks=100), groups=labels)
        return list(map(len, get_deps(dict(result.__dask_graph__()))[0].values()))

    few, many = reads_of_each_task(10), reads_of_each_task(100)
    assert len(many) < 12 * len(few)
    assert max(many) <= 2 * np.log2(100)


@pytest.mark.parametrize("op", MAIN)
def test_consecutive_runs_need_only_neighbouring_chunks(op):
    x = da.zeros(1000, chunks=10)
    result = getattr(nkd, op)(x, groups=nk.Groups.from_lengths([4] * 250))
    middle = list(flatten(result.__dask_keys__()))[50]
    needed, _ = cull(dict(result.__dask_graph__()), [middle])
    assert 0 < sum(key[0] == x.name for key in needed) < 15


@pytest.mark.parametrize("shuffled", [False, True], ids=["runs", "shuffled"])
def test_a_bias_makes_no_array_of_the_joint_shape(shuffled, rng):
    x, bias, labels = rng.standard_normal((1500, 1)), rng.standard_normal(3000), np.arange(3000) // 300
    groups = nk.Groups(rng.permutation(labels) if shuffled else labels)

    def value_and_gradients():
        linear = nk.linearize(nk.logsumexp, x, 1, bias=bias, groups=groups, wrt=("a", "bias"))
        return linear.value, *linear.vjp()

    value, for_x, for_bias = value_and_gradients()
    totals = np.bincount(groups._labels(), np.exp(bias))
    assert_allclose(value, x + log(totals), 1e-14)
    assert_allclose(for_x, 10, 1e-14)
    assert_allclose(for_bias, 1500 * np.exp(bias) / totals[groups._labels()], 1e-14)
    assert kept_and_peak_bytes(value_and_gradients)[1] < 8 * x.size * bias.size / 6


@pytest.mark.parametrize("op", ["logsumexp", pytest.param("logcumsumexp", marks=pytest.mark.slow)])
@pytest.mark.slow_if_emulated
def test_blocks_of_a_broadcast(device, op, rng, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 10)
    monkeypatch.setattr(blocks, "_GPU_BLOCK", 10)
    x, bias, labels = rng.standard_normal((3, 1, 1)), rng.standard_normal((5, 2)), [2, 0, 2, 2, 0]
    got = device.call(getattr(nk, op), x, 1, bias=bias, groups=labels)
    assert_allclose(got, getattr(nk, op)(x + bias, 1, groups=labels), 1e-14)
    check_op(device, getattr(nk, op), {MAIN[op]: x, "bias": bias}, axis=1, groups=labels)
    linear = nk.linearize(getattr(nk, op), x, 1, bias=bias, groups=labels, wrt="bias")
    assert_array_equal(linear.jvp(np.stack([bias, 2 * bias]), stacked=True)[1], 2 * linear.jvp(bias))


def test_as_the_offsets_of_bags(rng):
    table, indices, runs = rng.standard_normal((5, 3)), np.arange(5), nk.Groups.from_indptr([0, 2, 2, 5])
    want = [table[:2].mean(0), [0] * 3, table[2:].mean(0)]
    assert_close(nk.embedding_bag(indices, table, runs), want)
    assert_close(computed(nkd.embedding_bag(da.from_array(indices, 2), table, runs)), want)
    with pytest.raises(ValueError, match="offsets must be consecutive"):
        nk.embedding_bag([0, 1], table, nk.Groups([1, 0]))
    with pytest.raises(ValueError, match="offsets is for 5 entries"):
        nk.embedding_bag([0, 1], table, runs)


def test_runs_pickle_as_their_lengths():
    stored = pickle.dumps(nk.Groups.from_lengths([10**6, 0, 5]))
    assert len(stored) < 500
    assert b"numkern._" not in stored
    assert pickle.loads(stored).lengths.tolist() == [10**6, 0, 5]


def test_labels_may_be_a_dask_array():
    sums = nkd.logsumexp(da.zeros(3, chunks=2), groups=da.from_array(np.array([1, 0, 1])))
    assert_allclose(sums.compute(), log([1, 2]))


def test_it_is_immutable_and_pickles(rng):
    labels, x = labels_of(rng), rng.standard_normal(sum(LENGTHS))
    groups = nk.Groups(labels, 12)
    want = nk.logsumexp(x, groups=groups)
    labels[:] = 0
    stored = pickle.dumps(groups)
    assert b"numkern._" not in stored
    for each in (groups, pickle.loads(stored)):
        assert (each.count, each.size, each.lengths.tolist()) == (12, len(x), [*LENGTHS, 0, 0])
        assert_array_equal(nk.logsumexp(x, groups=each), want)
    with pytest.raises(AttributeError):
        groups.count = 3
    with pytest.raises(ValueError, match="read-only"):
        groups.lengths[0] = 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.Groups([0, -1, -2]), IndexError, r"labels\[1\] is -1"),
        (lambda: nk.Groups([0, 1, 2], 2), IndexError, r"labels\[2\] is 2"),
        (lambda: nk.Groups([0.5]), TypeError, "labels must hold integers"),
        (lambda: nk.Groups([[0]]), ValueError, "labels must be 1-D"),
        (lambda: nk.Groups([0], 2.0), TypeError, "count must be"),
        (lambda: nk.Groups([10**15]), ValueError, "count is .* no memory"),
        (lambda: nk.Groups.from_lengths([1, -1]), ValueError, r"lengths\[1\] is -1"),
        (lambda: nk.Groups.from_lengths([2**62, 2**62]), ValueError, r"lengths\[0\]"),
        (lambda: nk.Groups.from_indptr([1, 2]), ValueError, r"indptr\[0\] is 1"),
        (lambda: nk.Groups.from_indptr(np.uint8([0, 2, 1])), ValueError, r"indptr\[2\] is 1"),
        (lambda: nk.softmax([1.0], groups=[-1]), IndexError, r"groups\[0\] is -1"),
        (lambda: nk.softmax([1.0], groups=[0, 0]), ValueError, "groups is for 2 entries"),
        (lambda: nk.softmax([[1.0]], groups=[0]), ValueError, "axis must name"),
        (lambda: nk.softmax([1j], groups=[0]), TypeError, "groups is for real input"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
