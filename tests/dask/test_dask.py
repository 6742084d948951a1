"""numkern.dask: the plain ops' results and the contract's accuracy, for any chunking, and lazily."""

import inspect

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from dask.callbacks import Callback
from dask.distributed import Client, LocalCluster
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.dask as nkd
from numkern._dask.graphs import device_of

from ..kit import gaussians, reference
from ..kit.accuracy import assert_accurate, assert_close, eps
from ..kit.devices import Gpu
from ..kit.laziness import computed, nothing_computed, scattered
from ..kit.reference import exact, wide


@pytest.fixture(autouse=True)
def _lazy():
    """Only `computed` may compute."""
    with nothing_computed():
        yield


def assert_like_plain(rng, op, **arguments):
    want = getattr(nk, op)(**arguments)
    chunked = {name: scattered(rng, value, in_memory=0.2) for name, value in arguments.items()}
    got = computed(getattr(nkd, op)(**chunked))
    for result, wanted in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        assert_allclose(result, wanted, rtol=1e-11, atol=1e-13, strict=True, err_msg=str(chunked))


def test_the_names_and_arguments_are_the_plain_ones():
    assert sorted(nkd.__all__) == sorted(name for name in vars(nkd) if not name.startswith("_"))
    assert set(nk.__all__) - set(nkd.__all__) == {"linearize", "Linearization", "SparseRows"}
    for name in nkd.__all__:
        ours, plain = (inspect.signature(getattr(module, name)).parameters.values() for module in (nkd, nk))
        assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in plain]


def random_arguments(rng, op, special):
    def numbers(shape):
        x = 3 * rng.standard_normal(shape)
        return np.where(rng.random(shape) < special, rng.choice([-inf] * 6 + [inf, inf, nan], shape), x)

    def narrow():
        return tuple(extent if rng.random() < 0.7 else 1 for extent in shape)[rng.integers(2) :]

    shape = tuple(rng.choice([0, 1, 2, 3, 5, 5, 8, 8], rng.integers(1, 4)).tolist())
    axis = None if rng.random() < 0.2 else tuple(k for k in range(len(shape)) if rng.random() < 0.6)
    where = np.asarray(rng.random(narrow()) < 0.8) if rng.random() < 0.5 else None
    first, second = map(bool, rng.integers(2, size=2))
    if op == "logsumexp":
        b = np.asarray(rng.choice([0, 1, 1, 2.5, 0.3, -1], narrow())) if rng.random() < 0.6 else None
        return {
            "a": numbers(shape),
            "axis": axis,
            "b": b,
            "keepdims": first,
            "return_sign": second,
            "where": where,
        }
    if op == "logcumsumexp":
        return {
            "x": numbers(shape),
            "axis": -1 - rng.integers(len(shape)),
            "reverse": first,
            "exclusive": second,
        }
    if op == "kl_div":
        reduction = str(rng.choice(["none", "sum", "mean", "batchmean"]))
        options = {"reduction": reduction, "axis": axis if reduction in ("sum", "mean") else None}
        target = numbers(narrow()) if first else np.asarray(np.exp(numbers(narrow())))
        return {"input": numbers(shape), "target": target, "log_target": first, **options}
    if op == "kl_div_logits":
        pair = (numbers(shape), numbers(narrow()))[:: 1 if second else -1]
        return {"input": pair[0], "target": pair[1], "axis": axis, "temperature": 0.7, "keepdims": first}
    return {"x": numbers(shape), "axis": axis, "where": where}


SLICE_OPS = ["logsumexp", "softmax", "log_softmax", "logcumsumexp", "kl_div", "kl_div_logits"]
TRIALS = 25


@pytest.mark.parametrize("special", [0, 0.3], ids=["finite", "special values"])
@pytest.mark.parametrize("op", SLICE_OPS)
def test_any_chunking_gives_the_plain_result(op, special, rng):
    for _ in range(TRIALS):
        assert_like_plain(rng, op, **random_arguments(rng, op, special))


@pytest.mark.parametrize("op", SLICE_OPS)
def test_no_task_holds_a_whole_slice(op):
    x, largest = da.zeros((3, 20_000), chunks=(3, 200)), []

    def measure(key, graph, state):
        largest.append(sum(dask.sizeof.sizeof(state["cache"][each]) for each in state["dependencies"][key]))

    result = getattr(nkd, op)(*[x] * (2 if op.startswith("kl") else 1), axis=1)
    with Callback(pretask=measure):
        result.sum().compute(scheduler="sync", optimize_graph=False)
    assert max(largest) < x.nbytes / 10


@pytest.mark.parametrize("reverse", [False, True])
def test_the_scan_is_parallel_and_streams(reverse):
    x, held, depths = da.arange(200_000.0, chunks=1000), [], {}

    def measure(key, graph, state):
        held.append(sum(block.nbytes for block in state["cache"].values()))
        depths[key] = 1 + max((depths.get(each, 0) for each in state["dependencies"][key]), default=0)

    with Callback(pretask=measure):
        nkd.logcumsumexp(x, reverse=reverse).max().compute(scheduler="sync")
    assert max(held) < x.nbytes / 5
    assert max(depths.values()) < 25


class TestAccuracy:
    @pytest.mark.parametrize("chunks", [1, 2], ids=["apart", "together"])
    def test_results_near_zero(self, chunks, dtype):
        x = np.array([0, -40, -41], dtype)
        lazy, rest = da.from_array(x, chunks), np.exp(-40) + np.exp(-41)
        assert_accurate(computed(nkd.logsumexp(lazy)), rest)
        assert_accurate(computed(nkd.logsumexp(lazy, b=1.0)), rest)
        assert_accurate(computed(nkd.log_softmax(lazy)), np.array([-rest, -40, -41]))
        assert_accurate(computed(nkd.logcumsumexp(lazy)), np.array([0, np.exp(-40), rest]))

    def test_weights_far_from_zero(self, dtype):
        x = (-1e9 + np.array([0, 0, 0, -64, 0, 0])).astype(dtype)
        lazy = da.from_array(x, ((2, 0, 3, 1),))
        assert_accurate(computed(nkd.softmax(lazy)), reference.softmax(exact(x)).astype(float))
        assert_accurate(computed(nkd.log_softmax(lazy)), reference.log_softmax(exact(x)).astype(float))
        assert_array_equal(computed(nkd.logsumexp(lazy[1:3], b=[2, -3], return_sign=True)), [x[0], -1])

    @pytest.mark.parametrize("pattern", ["equal", "noise"])
    @pytest.mark.parametrize("axis", [0, 1])
    def test_long_slices_in_many_chunks(self, pattern, axis, dtype, rng):
        row = np.r_[0, np.full(99_999, -0.1)] if pattern == "equal" else 0.01 * rng.standard_normal(100_000)
        x = np.stack([row, row[::-1]], 1 - axis).astype(dtype)
        lazy = da.from_array(x, 1500)
        for op in ("logsumexp", "softmax", "log_softmax", "logcumsumexp"):
            want = getattr(reference, op)(wide(x), axis)
            sensitivity = np.abs(x).max() if op == "logcumsumexp" else 0
            assert_accurate(computed(getattr(nkd, op)(lazy, axis)), want, sensitivity)

    def test_every_prefix_far_below_the_maximum(self, dtype):
        x = np.linspace(-3000, 3000, 50).astype(dtype)
        for reverse in (False, True):
            got = computed(nkd.logcumsumexp(da.from_array(x, 3), reverse=reverse, exclusive=True))
            assert_accurate(got, reference.logcumsumexp(wide(x), 0, reverse, True))

    @pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
    def test_half_precision_is_rounded_once(self, half, rng):
        x, t = rng.standard_normal((2, 20, 90)).astype(half)
        lazy = da.from_array(x, (20, 7))
        for op in ("logsumexp", "softmax", "log_softmax", "logcumsumexp"):
            got = computed(getattr(nkd, op)(lazy, 1))
            assert got.dtype == half
            assert_accurate(got, getattr(reference, op)(wide(x.astype("f4")), 1), 1e-4, multiple=0.51)
        want = reference.kl_div_logits(wide(x.astype("f4")), wide(t.astype("f4")))
        assert_accurate(computed(nkd.kl_div_logits(lazy, t)), want, multiple=0.51)
        indices = rng.integers(20, size=(2, 50))
        got = computed(nkd.embedding_bag(da.from_array(indices, 7), x, mode="sum"))
        assert_accurate(got, x.astype(float)[indices].sum(1), 1e-3, multiple=0.51)

    def test_a_mean_whose_sum_overflows(self):
        assert_allclose(computed(nkd.kl_div(da.full(8, -3e38, dtype="f4", chunks=4), 1.0)), 3e38, 1e-6)

    @pytest.mark.parametrize(
        "change",
        [
            lambda t, noise: t + 1e-2 * noise,
            lambda t, noise: t + 1e-6 * noise,
            lambda t, noise: t + 100.3,
            lambda t, noise: t - 1000 + 1e-3 * noise,
            lambda t, noise: t + 1e-3 * (t == t.max(-1, keepdims=True)),
            lambda t, noise: t + 1e-3 * (t == t.min(-1, keepdims=True)),
            lambda t, noise: t + 1e-4 * (np.arange(40) < 7),
            lambda t, noise: t,
        ],
        ids=["noise", "rounding", "constant", "both", "the peak", "the faintest", "one chunk", "nothing"],
    )
    def test_kl_of_nearly_equal_distributions(self, change, dtype, rng):
        t = (np.repeat([0.01, 3, 10], 2)[:, None] * rng.standard_normal((6, 40))).astype(dtype)
        x = change(t, rng.standard_normal(t.shape)).astype(dtype)
        want = reference.kl_div_logits(exact(x), exact(t), -1, 1.5).astype(float)
        for size in (2, 7):
            got = computed(nkd.kl_div_logits(da.from_array(x, (6, size)), t, temperature=1.5))
            assert_allclose(got, want, rtol=80 * eps(dtype), atol=np.finfo(dtype).tiny)
            assert np.all(got >= 0)


@pytest.mark.parametrize("chunks", [(1, 1, 1), (2, 1), (1, 0, 2)], ids=str)
class TestSpecialValues:
    def lazy(self, rows, chunks):
        return da.from_array(np.array(rows, float), (-1, chunks))

    def test_the_softmax_family(self, chunks):
        rows, values, weights = zip(
            ([-inf, -inf, -inf], -inf, [0, 0, 0]),
            ([2, -inf, 2], 2 + log(2), [0.5, 0, 0.5]),
            ([inf, inf, inf], inf, [1 / 3] * 3),
            ([inf, 1e308, inf], inf, [0.5, 0, 0.5]),
            ([-inf, nan, 1], nan, [0, nan, nan]),
            ([inf, 1, nan], nan, [nan, nan, nan]),
            strict=True,
        )
        x = self.lazy(rows, chunks)
        assert_allclose(computed(nkd.logsumexp(x, 1)), values, 1e-15)
        assert_allclose(computed(nkd.logcumsumexp(x, 1))[:, -1], values, 1e-15)
        assert_allclose(computed(nkd.softmax(x, 1)), weights, 1e-15)
        assert_allclose(np.exp(computed(nkd.log_softmax(x, 1))), weights, 1e-15)

    def test_weights(self, chunks):
        rows, b, *want = zip(
            ([0, 0, -inf], [1, -3, nan], log(2), -1),
            ([0, nan, 0], [1, 0, -1], -inf, 0),
            ([inf, 0, inf], [2, 5, -1], inf, 1),
            ([inf, 0, inf], [2, nan, -1], nan, nan),
            ([inf, 0, inf], [1, 1, -1], nan, nan),
            ([1, 2, 3], [0, 0, 0], -inf, 0),
            strict=True,
        )
        assert_allclose(computed(nkd.logsumexp(self.lazy(rows, chunks), 1, b, return_sign=True)), want, 1e-15)

    def test_kl_div_logits(self, chunks):
        x, t, want = zip(
            ([0, 0, -inf], [0, 0, -inf], 0),
            ([0, 0, -30], [0, 0, -inf], np.log1p(np.exp(-30) / 2)),
            ([0, -inf, 0], [0, -900, 0], inf),
            ([-inf, -inf, -inf], [0, 0, 0], inf),
            ([0, nan, 0], [-inf, -inf, -inf], 0),
            ([0, nan, 0], [0, -inf, 0], nan),
            ([0, 0, -inf], [0, 0, nan], nan),
            ([0, 0, 0], [inf, 5, inf], log(1.5)),
            ([-inf, 0, 0], [5, 5, inf], log(2)),
            ([inf, 0, 0], [0, 0, 0], inf),
            ([-1e30, 0, 0], [1e30, 0, 0], 1e30),
            ([0, -1e30, 0], [-200, -200, 0], log(2)),
            strict=True,
        )
        assert_allclose(computed(nkd.kl_div_logits(self.lazy(x, chunks), t)), want, 1e-14)


def test_chunks_on_a_gpu(rng):
    gpu, (x, t) = Gpu(), rng.standard_normal((2, 3, 40))
    # Dask itself slices and joins chunks, on whichever GPU is selected.
    with device_of(gpu.put(x)).computing():
        lazy = da.from_array(x, (3, 20)).map_blocks(gpu.put, meta=gpu.put(np.empty((0, 0))))
        for op, others in {"softmax": [], "logcumsumexp": [], "kl_div_logits": [t]}.items():
            result = getattr(nkd, op)(lazy, *others, axis=1)
            assert gpu.adapter.is_array(da.utils.meta_from_array(result))
            got = result.map_blocks(gpu.get, meta=np.empty((0,) * result.ndim)).compute(scheduler="sync")
            assert_close(got, getattr(reference, op)(*map(wide, (x, *others)), 1))


def test_complex_input(rng):
    z = rng.standard_normal((4, 9)) + 2j * rng.standard_normal((4, 9))
    lazy, b = da.from_array(z, 2), rng.standard_normal(9)
    for op in ("softmax", "log_softmax"):
        assert_allclose(computed(getattr(nkd, op)(lazy, 1)), getattr(scipy.special, op)(z, 1), 1e-12)
    value, sign = computed(nkd.logsumexp(lazy, 1, b, return_sign=True))
    assert value.dtype == "f8"
    assert_allclose(sign * np.exp(value), np.exp(z) @ b, 1e-12)


@pytest.mark.parametrize(
    ("a", "b", "want"), [("f4", 2.0, "f4"), ("f2", 2, "f2"), ("?", 2.0, "f8"), ("f4", [2.0], "f8")], ids=str
)
def test_promotion(a, b, want):
    result = computed(nkd.logsumexp(da.zeros(4, dtype=a, chunks=3), b=b))
    assert isinstance(result, np.generic)
    assert result.dtype == want
    assert_accurate(result, log(8))


def test_arrays_without_axes():
    assert computed(nkd.logsumexp(da.from_array(np.array(3.0)))) == 3
    assert computed(nkd.softmax(3.0, -1)) == 1
    assert computed(nkd.logcumsumexp(3.0, exclusive=True)) == -inf
    assert_array_equal(computed(nkd.embedding(1, np.eye(2))), [0, 1])


def test_a_result_keeps_the_inputs_chunks():
    x = da.zeros((5, 6), chunks=((2, 0, 3), (6, 0)))
    assert nkd.softmax(x, where=np.ones(6, bool)).chunks == nkd.logcumsumexp(x, 0).chunks == x.chunks


def test_chunks_of_unknown_size(rng):
    x = rng.standard_normal((30, 4))
    lazy = da.from_array(x, (4, 3))
    lazy, x = lazy[lazy[:, 0] > 0.3], x[x[:, 0] > 0.3]
    for axis in (0, 1):
        for op in ("logsumexp", "softmax", "logcumsumexp"):
            assert_close(computed(getattr(nkd, op)(lazy, axis)), getattr(reference, op)(wide(x), axis))
        assert_close(computed(nkd.kl_div_logits(lazy, -lazy, axis)), reference.kl_div_logits(x, -x, axis))
    for call in (lambda: nkd.kl_div(lazy, lazy), lambda: nkd.logsumexp(lazy, b=x)):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            call()


def test_graphs_are_named_by_what_they_compute():
    x = da.zeros(4, chunks=2)
    assert nkd.softmax(x).name == nkd.softmax(x).name
    results = [nkd.kl_div_logits(x, np.arange(4), temperature=t) for t in (1, 2)]
    results += [nkd.logcumsumexp(x, reverse=r, exclusive=e) for r in (False, True) for e in (False, True)]
    for together, result in zip(dask.compute(*results, scheduler="threads"), results, strict=True):
        assert_array_equal(together, computed(result))


class TestEmbeddings:
    def test_lookups(self, rng):
        for _ in range(TRIALS):
            weight = rng.standard_normal((7, rng.choice([0, 1, 4, 4])))
            weight[5] = nan
            indices = rng.integers(7, size=rng.choice([0, 1, 4, 6], rng.integers(3))).astype("u1")
            options = {"padding_idx": [None, -2][rng.integers(2)], "zero_padding": rng.random() < 0.7}
            assert_like_plain(rng, "embedding", indices=indices, weight=weight, **options)

    @pytest.mark.parametrize("mode", ["sum", "mean", "max"])
    @pytest.mark.parametrize("runs", [False, True], ids=["rows", "offsets"])
    def test_bags(self, mode, runs, rng):
        for _ in range(TRIALS // 2):
            weight = rng.standard_normal((7, 3)) - 2
            weight[5, 0] = nan
            indices = rng.integers(7, size=rng.choice([0, 1, 5, 9, 9], 1 if runs else 2))
            offsets = np.r_[0, np.sort(rng.integers(len(indices) + 1, size=rng.integers(6)))].astype("u8")
            assert_like_plain(
                rng,
                "embedding_bag",
                indices=indices,
                weight=weight,
                offsets=offsets if runs else None,
                mode=mode,
                per_sample_weights=rng.random(indices.shape) if mode != "max" and rng.integers(2) else None,
                padding_idx=[None, 5][rng.integers(2)],
            )

    def test_no_bags(self):
        assert computed(nkd.embedding_bag(da.zeros(0, dtype=int), np.eye(3), [])).shape == (0, 3)

    @pytest.mark.parametrize("chunk", [1, 2, 4])
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_bags_do_not_overflow_on_the_way(self, dtype, chunk):
        huge = np.finfo(dtype).max / 4 * 3
        table = np.array([[huge, huge, 1, np.inf], [huge, -huge, 3, -huge]], dtype)
        indices = da.from_array(np.array([[0, 0, 1, 1]]), (1, chunk))
        for mode, want in ("mean", [huge, 0, 2, np.inf]), ("sum", [np.inf, 0, 8, np.inf]):
            np.testing.assert_allclose(computed(nkd.embedding_bag(indices, table, mode=mode)), [want], 1e-6)

    def test_offsets_in_memory_keep_the_graph_linear(self):
        def tasks(chunks):
            indices = da.zeros(10 * chunks, dtype=int, chunks=10)
            return len(nkd.embedding_bag(indices, np.eye(2), np.arange(0, len(indices), 3)).dask)

        assert tasks(20) < 2.5 * tasks(10)

    @pytest.mark.parametrize("op", [nkd.embedding, nkd.embedding_bag])
    @pytest.mark.parametrize("bad", [-1, 4])
    def test_a_bad_index_raises_when_computed(self, op, bad):
        result = op(da.from_array([[0, 1], [3, bad]], 1), da.ones((4, 2), chunks=2))
        with pytest.raises(IndexError, match=f"indices holds {bad}, outside a table of 4 rows"):
            computed(result)

    @pytest.mark.parametrize(
        ("offsets", "message"),
        [
            ([1, 2], "start at 0"),
            ([0, 3, 2], "never fall"),
            ([0, -1], "never fall"),
            ([0, 5], "past the end"),
        ],
    )
    def test_bad_offsets(self, offsets, message):
        indices = da.zeros(4, dtype=int, chunks=2)
        with pytest.raises(ValueError, match=message):
            nkd.embedding_bag(indices, np.eye(2), offsets)
        result = nkd.embedding_bag(indices, np.eye(2), da.from_array(offsets, 1))
        with pytest.raises(ValueError, match=message):
            computed(result)


X, INDICES = np.zeros((2, 3)), np.zeros((2, 3), int)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("logsumexp", {"a": None}),
        ("logsumexp", {"a": X.astype("U1")}),
        ("logsumexp", {"a": X.astype(np.longdouble)}),
        ("logsumexp", {"a": np.ma.array(X)}),
        ("logsumexp", {"a": X, "b": np.ones(2)}),
        ("logsumexp", {"a": X, "axis": 2}),
        ("logsumexp", {"a": X, "return_sign": "yes"}),
        ("softmax", {"x": X, "where": X}),
        ("softmax", {"x": X, "where": np.ones((4, 2, 3), bool)}),
        ("log_softmax", {"x": X, "axis": (1, -1)}),
        ("logcumsumexp", {"x": X}),
        ("logcumsumexp", {"x": X, "axis": (0,)}),
        ("logcumsumexp", {"x": X + 0j, "axis": 0}),
        ("kl_div", {"input": X, "target": None}),
        ("kl_div", {"input": X, "target": X, "reduction": "all"}),
        ("kl_div", {"input": X, "target": X, "reduction": "batchmean", "axis": 0}),
        ("kl_div_logits", {"input": X, "target": X, "temperature": 0}),
        ("kl_div_logits", {"input": X, "target": X, "keepdims": "no"}),
        ("embedding", {"indices": X, "weight": X}),
        ("embedding", {"indices": INDICES, "weight": X[0]}),
        ("embedding", {"indices": INDICES, "weight": X, "padding_idx": 2}),
        ("embedding_bag", {"indices": INDICES[0], "weight": X}),
        ("embedding_bag", {"indices": INDICES, "weight": X, "mode": "min"}),
        ("embedding_bag", {"indices": INDICES, "weight": X, "per_sample_weights": X.T}),
    ],
)
def test_errors_come_at_once_and_as_from_the_plain_op(op, arguments):
    with pytest.raises((TypeError, ValueError, IndexError)) as plain:
        getattr(nk, op)(**arguments)
    lazy = {name: da.from_array(x, 1) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    with pytest.raises(plain.type) as ours:
        getattr(nkd, op)(**lazy)
    assert str(ours.value) == str(plain.value)


@pytest.mark.parametrize("op", [*SLICE_OPS, "embedding", "embedding_bag"])
def test_out_is_refused(op):
    with pytest.raises(ValueError, match=r"out cannot be used.*store"):
        getattr(nkd, op)(*[da.from_array(INDICES)] * (2 if op[0] in "ke" else 1), out=X)


def test_on_a_cluster_of_processes(rng, tmp_path):
    x, t = rng.standard_normal((2, 12, 40))
    indices, b = rng.integers(12, size=(5, 9)), rng.random(40)
    lazy, lazy_indices = da.from_array(x, (5, (15, 0, 10, 15))), da.from_array(indices, 4)
    given = gaussians.random_parameters(rng, "low_rank", 40, (2, 1))
    normal = nkd.LowRankMultivariateNormal(**given)
    pairs = [
        (nkd.logsumexp(lazy, b=b), scipy.special.logsumexp(x, b=b)),
        (nkd.softmax(lazy, 1), scipy.special.softmax(x, 1)),
        (nkd.log_softmax(lazy, 1), scipy.special.log_softmax(x, 1)),
        (nkd.logcumsumexp(lazy, 1, reverse=True), reference.logcumsumexp(x, 1, reverse=True)),
        (nkd.kl_div(lazy, b), reference.kl_terms(x, b).mean()),
        (nkd.kl_div_logits(lazy, t), reference.kl_div_logits(x, t)),
        (nkd.embedding(lazy_indices, lazy), x[indices]),
        (nkd.embedding_bag(lazy_indices, x), x[indices].mean(1)),
        (normal.log_prob(lazy), gaussians.log_prob(given, x)),
    ]
    # Even with no dashboard the scheduler takes a port, and it warns if its usual one is in use.
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=2, processes=True, local_directory=str(tmp_path), **loopback
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        results = client.compute([result for result, _ in pairs], sync=True)
    for got, (_, want) in zip(results, pairs, strict=True):
        assert_close(got, want)


def test_a_list_of_dask_arrays_stays_lazy():
    x = da.zeros(4, chunks=2)
    with pytest.raises(TypeError, match=r"numkern\.dask"):
        nk.logsumexp([x, x])
    assert_allclose(computed(nkd.logsumexp([np.zeros(4), x, x], 0)), np.full(4, log(3)), rtol=1e-15)


def test_a_delayed_value_is_refused_by_name():
    with pytest.raises(TypeError, match="a must be an array"):
        nkd.logsumexp(dask.delayed(np.zeros(2)))
