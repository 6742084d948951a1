"""`linearize` inside `@njit` code, and the derivatives of the ops on slices there."""

import itertools
from math import inf, nan

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
from numkern._op_types.op import OPS
from numkern._op_types.slices.op import SliceOp

from ..kit.accuracy import assert_close
from ..kit.compiled import CompiledLinearization, assert_derivatives_like_python
from ..kit.derivatives import check_derivatives
from ..kit.processes import run_script

fast = numba.njit(fastmath=True)
EXAMPLES = [
    pytest.param(op, example, id=f"{op.name} {example.label}".strip())
    for op in OPS.values()
    if isinstance(op, SliceOp)
    for example in op.examples
    if "groups" not in example.fixed
]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "example"), EXAMPLES)
def test_every_example(op, example, dtype, rng):
    axis = {"axis": -1} if "axis" in op.options and "axis" not in example.options else {}
    for shape in (2, 3, 70), (5, 20, 3), (1, 1, 1):
        arrays = {name: build(rng, shape).astype(dtype) for name, build in example.arrays.items()}
        fixed = {name: build(rng, shape) for name, build in example.fixed.items()}
        for order in "CF":
            varying = {name: np.asarray(x, order=order) for name, x in arrays.items()} | fixed | axis
            assert_derivatives_like_python(op.function, varying, tuple(arrays), **example.options)


@pytest.mark.slow
def test_broadcast_arguments_against_differences(rng):
    for shapes, axis in itertools.product([((20, 3), (1, 3)), ((4, 1), (4, 40)), ((5, 6), (5, 6))], (0, 1)):
        point = dict(zip(("a", "bias"), map(rng.standard_normal, shapes), strict=True))
        check_derivatives(
            lambda point, axis=axis: CompiledLinearization(
                nk.logsumexp, point | {"axis": axis}, wrt=("a", "bias")
            ),
            point,
        )


@pytest.mark.parametrize("shape", [(70,), pytest.param((3, 20, 5), marks=pytest.mark.slow)])
def test_scans_in_every_direction(shape, rng):
    for reverse, exclusive, axis, length in itertools.product(
        *[(False, True)] * 2, range(len(shape)), (0, 1, 70)
    ):
        x, bias = rng.standard_normal((2, *shape))[:, :length]
        varying = {"x": x, "bias": bias, "axis": axis, "reverse": reverse, "exclusive": exclusive}
        assert_derivatives_like_python(nk.logcumsumexp, varying, ("x", "bias"))
    masked = np.array([-inf, -1e9, -1e9])
    assert_allclose(
        fast(lambda x: nk.linearize(nk.logcumsumexp, x, bias=0).vjp())(masked), [0, 1.5, 0.5], 1e-14
    )


@fast
def loss_and_gradient(x, labels, axis, weight, ignored):
    linear = nk.linearize(nk.cross_entropy, x, labels, axis, weight=weight, ignore_index=ignored)
    return linear.value, linear.vjp()


def test_labels(rng):
    for rows, classes in (200, 3), (3, 50), (0, 2):
        x, labels = rng.standard_normal((rows, classes)), rng.integers(classes, size=rows)
        x[labels == 1] = nan
        for weight in rng.random(classes), np.zeros(classes):
            linear = nk.linearize(nk.cross_entropy, x, labels, weight=weight, ignore_index=1)
            value, gradient = loss_and_gradient(x, labels, 1, weight, 1)
            assert_close(value, linear.value)
            assert_close(gradient, linear.vjp())
    value, gradient = loss_and_gradient(np.array([[0, -40.0]]), np.array([0]), -1, np.ones(2), -1)
    assert_allclose([value, *gradient[0]], np.exp(-40) * np.array([1, -1, 1]), 1e-15)
    with pytest.raises(IndexError, match=r"target\[1\] is -100, which is outside the 2 classes"):
        loss_and_gradient(np.zeros((2, 2)), np.array([0, -100]), 1, np.ones(2), -1)


@pytest.mark.slow
def test_a_label_that_float32_cannot_hold():
    x = np.zeros(2**24 + 2, np.float32)
    x[-1] = 50
    loss = fast(lambda x, label: nk.cross_entropy(x, label))
    assert_allclose([loss(x, 2**24), loss(x, 2**24 + 1)], [50, (2**24 + 1) * np.exp(-50)], 1e-6)


@pytest.mark.slow
def test_mixed_dtypes_numbers_and_masks(rng):
    x, where = rng.standard_normal((5, 40)).astype("f4"), rng.random(40) < 0.7
    for bias in rng.integers(3, size=40, dtype="i1"), rng.standard_normal((5, 1)), 0.5:
        varying = {"x": np.where(where, x, np.float32(nan)), "bias": bias, "where": where, "axis": 1}
        # log_softmax ignores a bias that a whole slice shares, so that gradient would be only rounding.
        op = nk.log_softmax if np.shape(bias) == (40,) else nk.logcumsumexp
        assert_derivatives_like_python(op, varying, ("bias", "x"), 2**30)
    for reduction, axis in ("mean", 0), ("batchmean", None):
        varying = {"input": -rng.random((4, 5)), "target": rng.random(5), "axis": axis}
        assert_derivatives_like_python(nk.kl_div, varying, ("input", "target"), reduction=reduction)


def test_out_may_overlap_the_inputs(rng):
    @fast
    def gradients(a, bias, g, first, second):
        return nk.linearize(nk.logsumexp, a, 1, bias=bias, wrt=("a", "bias")).vjp(g, out=(first, second))

    (a, bias), g = rng.standard_normal((2, 5, 40)), rng.standard_normal(5)
    want = nk.linearize(nk.logsumexp, a, 1, bias=bias).vjp(g)
    with pytest.raises(ValueError, match=r"out has shape \(1, 40\), but the result has shape \(5, 40\)"):
        gradients(a, bias, g, a, bias[:1])
    with pytest.raises(ValueError, match=r"g of shape \(2,\) does not broadcast to the value's shape \(5,\)"):
        gradients(a, bias, g[:2], a, bias)
    for got, out in zip(gradients(a, bias, g, a, bias), (a, bias), strict=True):
        assert np.shares_memory(got, out)
        assert_close(out, want)


def test_the_value_is_kept_and_a_linearization_can_be_passed_on():
    @fast
    def slope(linear):
        return linear.jvp(np.array([1.0, 0]))

    @fast
    def walk(x, steps):
        linear = nk.linearize(nk.softmax, x)
        for _ in range(steps):
            x = x[::-1]  # which widens its type
            linear = nk.linearize(nk.softmax, x)
        linear.value[0] += 10
        return linear.value, slope(linear)

    value, change = walk(np.log([1, 3]), 1)
    assert_allclose(value, [10.75, 0.25], 1e-15)
    assert_allclose(change, [0.1875, -0.1875], 1e-15)
    with pytest.raises(ValueError, match=r"v has shape \(2,\), but x has shape \(3,\)"):
        walk(np.zeros(3), 0)


def test_fastmath_stays_outside():
    x = np.array([[-inf, -inf], [inf, 0], [nan, 0], [0, -inf]])
    linear = CompiledLinearization(
        nk.logsumexp, {"a": x, "bias": np.zeros((1, 2)), "axis": 1}, wrt=("a", "bias")
    )
    assert_array_equal(linear.vjp(np.ones(4))[0], [[0, 0], [1, 0], [nan, nan], [1, 0]])


def test_no_array_is_leaked():
    script = """
        import numba, numpy as np, numkern as nk
        from numba.core.runtime import rtsys

        @numba.njit
        def use(x):
            linear = nk.linearize(nk.softmax, x + 1)
            method = linear.jvp
            return linear.value[0] + linear.value[1] + method(x)[0] + linear.jvp(x, out=x.copy())[0]

        use(np.zeros(3))
        counts = rtsys.get_allocation_stats()
        print(counts.alloc > 0, counts.alloc - counts.free)
    """
    assert run_script(script, NUMBA_NRT_STATS=1) == "True 0"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, name: nk.linearize(np.exp, x).value, "f must be one of numkern's array ops"),
        (lambda x, name: nk.linearize(nk.softmax, x, wrt=name).value, "wrt must be a constant"),
        (lambda x, name: nk.linearize(nk.softmax, x, wrt="bias").value, "wrt='bias', but no bias was given"),
        (
            lambda x, name: nk.linearize(nk.softmax, x, wrt="where").value,
            "wrt='where': softmax has derivatives",
        ),
        (lambda x, name: nk.linearize(nk.softmax, x, out=x).value, "linearize takes no out="),
        (
            lambda x, name: nk.linearize(nk.softmax, x, axes=0).value,
            "got an unexpected keyword argument 'axes'",
        ),
        (
            lambda x, name: nk.linearize(nk.logsumexp, x, return_sign=True).value,
            "linearize does not take return_sign",
        ),
        (lambda x, name: nk.linearize(nk.softmax, x).vjp(x, stacked=True), "stacked is not supported"),
        (lambda x, name: nk.linearize(nk.logsumexp, x).vjp(x), "g must broadcast to the 0-D value"),
        (lambda x, name: nk.linearize(nk.softmax, x).jvp(1.0), "v must have the shape of x"),
        (lambda x, name: nk.linearize(nk.softmax, x, wrt=("x",)).jvp(x), "v must be a tuple of 1 arrays"),
        (lambda x, name: nk.linearize(nk.softmax, x).vjp(out=x[None]), "out must be a writable 1-D array"),
        (lambda x, name: nk.linearize(nk.softmax, x), "a linearization cannot go back to Python"),
    ],
)
def test_what_is_unsupported_is_named(use, message):
    with pytest.raises(TypingError, match=f"in @njit code: {message}"):
        numba.njit(use)(np.zeros(2), "x")
