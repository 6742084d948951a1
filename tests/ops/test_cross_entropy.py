"""cross_entropy, beside its definition in long double. `make test-peers` also compares it with PyTorch."""

import itertools
from math import inf, log, nan

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.exceptions import AxisError
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit.accuracy import assert_accurate, assert_close
from ..kit.derivatives import check_op
from ..kit.devices import Cpu, Gpu
from ..kit.reference import wide

REDUCTIONS = "none", "sum", "mean"


def definition(input, target, axis=-1, weight=None, ignore_index=None, label_smoothing=0.0, reduction="mean"):
    """The value and the gradient of its sum, for finite logits."""
    x = wide(np.moveaxis(input, axis, -1))
    classes = x.shape[-1]
    weight = np.ones(classes) if weight is None else weight.astype(np.longdouble)
    if target.dtype.kind == "f":
        p, kept, total = np.moveaxis(target, axis, -1), 1, x.size // classes
    else:
        kept = np.asarray(target != ignore_index)[..., None]
        p = (target[..., None] == np.arange(classes)) & kept
        total = (p * weight).sum()
    t = kept * weight * ((1 - label_smoothing) * p.astype(np.longdouble) + label_smoothing / classes)
    t = t / total if reduction == "mean" else t
    gaps = x - x.max(-1, keepdims=True)
    rest = np.sort(np.exp(gaps))[..., :-1].sum(-1, keepdims=True)
    losses = (t * (np.log1p(rest) - gaps)).sum(-1)
    gradient = np.exp(gaps) / (1 + rest) * t.sum(-1, keepdims=True) - t
    return losses if reduction == "none" else losses.sum(), np.moveaxis(gradient, -1, axis)


def calls(shape, axis, dtype="float64", reductions=REDUCTIONS):
    """The logits, the target and the options, in every combination."""
    rng, classes = np.random.default_rng(0), shape[axis]
    x = rng.normal(0, 3, shape).astype(dtype)
    labels, p = rng.integers(classes, size=np.delete(shape, axis)), rng.random(shape).astype(dtype)
    padded = np.where(np.arange(labels.size).reshape(labels.shape) % 3 == 1, -100, labels)
    targets = (labels, None), (padded, -100), (labels, (int(labels.flat[0]) + 1) % classes), (p, None)
    weights = None, rng.uniform(0.5, 2, classes).astype(dtype)
    for (target, ignored), weight, smoothing, reduction in itertools.product(
        targets, weights, (0.0, 0.25), reductions
    ):
        options = {"weight": weight, "ignore_index": ignored, "label_smoothing": smoothing}
        yield x, target, options | {"axis": axis, "reduction": reduction}


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((70, 10), 1, "f8"),
        ((3, 7, 40), 1, "f8"),
        ((5,), 0, "f8"),
        ((5, 300), -1, "f4"),
        ((2, 70_000), 1, "f4"),
    ],
)
def test_every_combination(shape, axis, dtype):
    for x, target, options in calls(shape, axis, dtype, REDUCTIONS if shape[-1] < 1000 else ["mean"]):
        value, gradient = definition(x, target, **options)
        got, linear = (
            nk.cross_entropy(x, target, **options),
            nk.linearize(nk.cross_entropy, x, target, **options),
        )
        assert got.dtype == dtype
        assert_accurate(got, value)
        assert_close(linear.vjp(), gradient)  # which makes the state
        assert_close(linear.vjp(), gradient)
        assert_accurate(linear.value, value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("shape", [(9, 5), (4, 6, 3), (2, 4, 3, 2)])
def test_every_combination_beside_torch(shape, rng):
    torch = pytest.importorskip("torch")
    for x, target, options in calls(shape, 1):
        theirs = {name: option for name, option in options.items() if option is not None and name != "axis"}
        theirs |= {"weight": torch.tensor(theirs["weight"])} if "weight" in theirs else {}
        point = (x, target) if target.dtype.kind == "f" else (x,)
        leaves = [torch.tensor(each, requires_grad=True) for each in point]
        value = torch.nn.functional.cross_entropy(*[*leaves, torch.tensor(target)][:2], **theirs)
        g, v = rng.standard_normal(tuple(value.shape)), tuple(rng.standard_normal(shape) for _ in point)
        gradients = torch.autograd.grad(value, leaves, torch.tensor(g), create_graph=True)
        products = torch.autograd.grad(gradients, leaves, list(map(torch.tensor, v)))
        linear = nk.linearize(nk.cross_entropy, x, target, **options, wrt=("input", "target")[: len(point)])
        ours = linear.value, *linear.vjp(g), *linear.hvp(g, v)
        for got, want in zip(ours, (value, *gradients, *products), strict=True):
            assert_close(got, want.detach().numpy(), 32)


def test_derivatives():
    for x, target, options in calls((40, 5), 1, reductions=["none", "mean"]):
        if target.dtype.kind == "f":
            check_op(Cpu(), nk.cross_entropy, {"input": x, "target": target}, **options)
            check_op(Cpu(), nk.cross_entropy, {"target": target}, input=x, **options)
        check_op(Cpu(), nk.cross_entropy, {"input": x}, target=target, **options)


@pytest.mark.parametrize("shape", [(40, 5), (5, 40), (5,)])
def test_stacked_directions_equal_a_loop(shape, rng):
    for x, target, options in calls(shape, shape.index(5), reductions=["none", "mean"]):
        linear = nk.linearize(nk.cross_entropy, x, target, **options)
        g, v = rng.standard_normal((3, *linear.value.shape)), rng.standard_normal((3, *shape))
        assert_close(linear.vjp(g, stacked=True), [linear.vjp(each) for each in g])
        assert_close(linear.jvp(v, stacked=True), [linear.jvp(each) for each in v])
        assert_close(linear.hvp(g[0], v, stacked=True), [linear.hvp(g[0], each) for each in v])


def test_weighted_and_ignored_labels_on_a_gpu(rng):
    x, labels, weight = rng.normal(0, 3, (70, 12)), rng.integers(-1, 12, 70), rng.random(12)
    options = {"weight": weight, "ignore_index": -1, "label_smoothing": 0.25}
    linear = Gpu().linearize(nk.cross_entropy, x, labels, **options)
    value, gradient = definition(x, labels, **options)
    assert_close(linear.vjp(), gradient)
    assert_accurate(linear.value, value)
    with pytest.raises(IndexError, match=r"target\[1\] is 12"):
        Gpu().call(nk.cross_entropy, x[:2], np.array([0, 12]))


@pytest.mark.parametrize("target", [[0], np.float32([[1, 0, 0]])])
def test_a_confident_prediction_keeps_its_digits(target):
    linear, tail = nk.linearize(nk.cross_entropy, np.float32([[0, -20, -20]]), target), np.exp(-20)
    assert_allclose(linear.value, 2 * tail, 1e-6)
    assert_allclose(linear.vjp(), [[-2 * tail, tail, tail]], 1e-6)
    assert_allclose(linear.jvp([[1, 0, 0]]), -2 * tail, 1e-6)
    assert_allclose(linear.hvp(1, [[1, 0, 0]]), [[2 * tail, -tail, -tail]], 1e-6)


@pytest.mark.parametrize("target", [0, [1.0, 0, 0]])
@pytest.mark.parametrize(
    ("x", "value", "gradient"),
    [
        ([0, 0, -inf], log(2), [-0.5, 0.5, 0]),
        ([-inf, 0, 0], inf, [-1, 0.5, 0.5]),
        ([-inf, -inf, -inf], inf, [-1, 0, 0]),
        ([inf, inf, 0], log(2), [-0.5, 0.5, 0]),
        ([0, inf, 0], inf, [-1, 1, 0]),
        ([-np.finfo(float).max, 0, -inf], np.finfo(float).max, [-1, 1, 0]),
        ([0, nan, -inf], nan, [nan, nan, 0]),
        ([-1e300, -1e300, -1.7e308], log(2), [-0.5, 0.5, 0]),
    ],
)
def test_special_logits(x, target, value, gradient):
    linear = nk.linearize(nk.cross_entropy, x, target)
    assert_allclose(linear.vjp(), gradient, 1e-15)
    assert_allclose(linear.value, value, 1e-15)
    assert_allclose(linear.jvp([1, 2, 4]), np.dot(gradient, [1, 2, 4]), 1e-15)


@pytest.mark.parametrize("smoothing", [0.0, 0.5])
def test_an_ignored_row_gives_zeros_whatever_it_holds(smoothing):
    x, options = np.array([[nan, inf], [0, 0], [3, 1]]), {"ignore_index": 7, "label_smoothing": smoothing}
    linear = nk.linearize(nk.cross_entropy, x, [7, 1, 7], reduction="none", **options)
    v, g = np.array([[nan, nan], [1, 0], [nan, inf]]), [1, 1, nan]
    for result in (linear.value, linear.vjp(g), linear.jvp(v), linear.hvp(g, v)):
        assert_array_equal(result[::2], 0)
        assert np.isfinite(result).all()
    assert nk.cross_entropy(x, [7, 7, 7], **options) == 0
    assert nk.cross_entropy(x, [0, 0, 7], weight=[0, 1], **options) == 0


def test_the_derivative_for_a_probability_of_zero_is_its_term():
    linear = nk.linearize(nk.cross_entropy, [0, 0, -inf], [1.0, 0, 0], wrt="target")
    assert_allclose(linear.vjp(), [log(2), log(2), inf])
    assert_array_equal(linear.vjp(0), 0)
    assert_allclose(linear.jvp([0, 1, 0]), log(2))


def test_a_mean_of_huge_losses_is_finite():
    huge = np.finfo(float).max
    assert nk.cross_entropy([[0, -huge]] * 4, [1] * 4) == huge
    assert nk.cross_entropy([[huge, -huge]], [[0.75, 0.25]]) == huge / 2


def test_nothing_to_average():
    for target in ([], np.zeros((0, 3))):
        linear = nk.linearize(nk.cross_entropy, np.zeros((0, 3)), target, weight=np.ones(3))
        assert (linear.vjp().shape, linear.value) == ((0, 3), 0)
    assert nk.cross_entropy(np.zeros((2, 0)), [5, 5], weight=[], ignore_index=5) == 0


@pytest.mark.parametrize("value_first", [False, True])
def test_the_gradient_may_replace_the_logits(value_first):
    for x, target, options in calls((5, 300), 1, "f4", ["mean"]):
        (value, gradient), logits = definition(x, target, **options), x.copy()
        linear = nk.linearize(nk.cross_entropy, logits, target, **options)
        if value_first:
            assert_accurate(linear.value, value)
        assert linear.vjp(out=logits) is logits
        assert_close(logits, gradient)
        assert_accurate(linear.value, value)


def test_small_dtypes(rng):
    x, labels = rng.normal(0, 3, (5, 300)).astype("f2"), rng.integers(256, size=5).astype("u1")
    out = np.empty((), "f2")
    assert nk.cross_entropy(x, labels, ignore_index=-100, out=out) is out
    assert_accurate(out, definition(x, labels)[0], multiple=0.51)


@pytest.mark.slow
def test_more_classes_than_float32_can_count():
    x = np.zeros(2**24 + 2, np.float32)
    gradient = nk.linearize(nk.cross_entropy, x, 2**24 + 1).vjp()
    assert (gradient.dtype, np.flatnonzero(gradient < 0).tolist()) == (np.float32, [2**24 + 1])


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ([[0], [1]], {}, ValueError, "target of dtype int64 has shape"),
        ([0.0, 1.0], {}, ValueError, "target of dtype float64 has shape"),
        ([True, False], {}, TypeError, "target"),
        ([0, 3], {}, IndexError, r"target\[1\] is 3"),
        ([-100, 0], {}, IndexError, "ignore_index=-100"),
        (np.array([0, 2**64 - 1], "u8"), {"ignore_index": -1}, IndexError, str(2**64 - 1)),
        (np.ones((2, 3)), {"ignore_index": 0}, ValueError, "ignore_index"),
        ([0, 1], {"ignore_index": 0.5}, TypeError, "ignore_index"),
        ([0, 1], {"weight": [1, 2]}, ValueError, "weight"),
        ([0, 1], {"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ([0, 1], {"label_smoothing": nan}, ValueError, "label_smoothing"),
        ([0, 1], {"reduction": "batchmean"}, ValueError, "reduction"),
        ([0, 1], {"axis": None}, TypeError, "axis"),
        ([0, 1], {"axis": 2}, AxisError, "axis"),
    ],
)
def test_refusals(target, options, error, message):
    with pytest.raises(error, match=message):
        nk.cross_entropy(np.zeros((2, 3)), target, **options)


@pytest.mark.parametrize("name", ["target", "weight"])
def test_labels_and_weights_have_no_derivative(name):
    with pytest.raises(NotImplementedError, match=name):
        nk.linearize(nk.cross_entropy, [[0.0, 1]], [0], weight=[1.0, 2], wrt=name)


def test_inside_njit():
    @numba.njit
    def by_labels(x, labels, axis, weight, ignored, smoothing):
        return nk.cross_entropy(
            x, labels, axis, weight=weight, ignore_index=ignored, label_smoothing=smoothing
        )

    @numba.njit
    def plain(x, p, out):
        return nk.cross_entropy(x, p, reduction="none", out=out), nk.cross_entropy(x[0], 2)

    for axis in (0, 1):
        for x, target, options in calls((9, 5), axis, reductions=["mean"]):
            if options["weight"] is not None and options["ignore_index"] is not None:
                given = options["weight"], options["ignore_index"], options["label_smoothing"]
                assert_accurate(by_labels(x, target, axis, *given), definition(x, target, **options)[0])
    each, first = plain(x, target, np.empty(9))
    assert_accurate(each, definition(x, target, reduction="none")[0])
    assert_accurate(first, definition(x[0], np.array(2))[0])
    with pytest.raises(IndexError, match="target"):
        by_labels(x, np.full(9, 5), 1, np.ones(5), -1, 0.0)
    with pytest.raises(ValueError, match="target"):
        by_labels(x, np.full(8, 0), 1, np.ones(5), -1, 0.0)
    with pytest.raises(TypingError, match="ignore_index"):
        by_labels(x, target, 1, np.ones(5), -1, 0.0)


@pytest.mark.parametrize(
    ("axis", "chunks", "reduction"), [(1, (20, 5), "mean"), (1, (20, 3), "none"), (0, (20, 3), "mean")]
)
def test_in_dask(axis, chunks, reduction):
    da, nkd = pytest.importorskip("dask.array"), pytest.importorskip("numkern.dask")
    for x, target, options in calls((40, 5), axis, reductions=[reduction]):
        lazy = da.from_array(target, 25) if options["label_smoothing"] else target
        got = nkd.cross_entropy(da.from_array(x, chunks), lazy, **options).compute(scheduler="sync")
        assert_accurate(got, definition(x, target, **options)[0])
    with pytest.raises(IndexError, match="target is 99"):
        nkd.cross_entropy(da.from_array(x, chunks), np.full(x.shape[1 - axis], 99), axis).compute()


def test_a_masked_label_across_chunks():
    da, nkd = pytest.importorskip("dask.array"), pytest.importorskip("numkern.dask")
    x = da.from_array(np.float32([[0, 0, -inf, 0]] * 4), 2)
    assert nkd.cross_entropy(x, [2, 0, 0, 0]).compute(scheduler="sync") == inf
    assert_allclose(nkd.cross_entropy(x[0], 3).compute(scheduler="sync"), log(3), 1e-6)


def test_in_autograd(rng):
    autograd, nka = pytest.importorskip("autograd"), pytest.importorskip("numkern.autograd")
    x, labels = rng.standard_normal((40, 5)), rng.integers(5, size=40)
    assert_close(autograd.grad(nka.cross_entropy)(x, labels), definition(x, labels)[1])
    p = np.exp(x[0]) / np.exp(x[0]).sum()
    assert_close(autograd.hessian(nka.cross_entropy)(x[0], 1), np.diag(p) - np.outer(p, p))
