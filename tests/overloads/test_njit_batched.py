"""The ops on batches of matrices inside `@njit` code."""

from math import inf, nan

import numba
import numpy as np
import pytest
import scipy.special
from numba.core.errors import TypingError
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
from numkern._op_types.batched.op import BatchedOp
from numkern._op_types.op import OPS
from numkern._overloads.ops import lenient

from ..kit.accuracy import assert_close
from ..kit.compiled import CompiledLinearization, assert_derivatives_like_python, compiled_value
from ..kit.derivatives import check_derivatives

EXAMPLES = [
    pytest.param(op, example, id=f"{op.name} {example.label}".strip())
    for op in OPS.values()
    if isinstance(op, BatchedOp)
    for example in op.examples
]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "example"), EXAMPLES)
def test_every_example(op, example, dtype, rng):
    for shape in example.shapes:
        arrays = {name: build(rng, shape).astype(dtype) for name, build in example.arrays.items()}
        if op.order:
            assert_derivatives_like_python(
                op.function, arrays, tuple(arrays), 1000, op.order > 1, **example.options
            )
        else:
            got, want = (
                compiled_value(op.function, arrays, **example.options),
                op.function(**arrays, **example.options),
            )
            for ours, theirs in zip(
                *((x if isinstance(x, tuple) else (x,)) for x in (got, want)), strict=True
            ):
                assert_close(np.asarray(ours, theirs.dtype) * 1.0, theirs, 1000)


def product(a, b):
    return scipy.special.logsumexp(a[..., None] + b[..., None, :, :], -2)


# Alone, in the lanes, broadcast, in tiles with some left over, in strips, and empty.
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 3, 4), (1, 4, 5)),
        ((21, 3, 4), (21, 4, 2)),
        ((1, 3, 4), (11, 4, 2)),
        ((2, 5, 7), (1, 7, 53)),
        ((1, 300, 3), (1, 3, 17)),
        ((0, 3, 4), (1, 4, 5)),
        ((1, 0, 4), (1, 4, 20)),
    ],
)
def test_products(left, right, rng):
    a, b = rng.normal(0, 3, left), rng.normal(0, 3, right)
    linear = CompiledLinearization(nk.log_matmul, {"a": a, "b": np.asfortranarray(b)}, wrt=("a", "b"))
    assert_close(linear.value, want := product(a, b))
    g = rng.standard_normal(want.shape)
    terms = g[..., None, :] * np.exp(a[..., None] + b[:, None] - want[..., None, :])
    for got, x, axis in zip(linear.vjp(g), (a, b), (-1, 1), strict=True):
        assert_close(got, terms.sum(axis).sum(0, keepdims=True) if len(x) == 1 else terms.sum(axis), 200)


@pytest.mark.slow
def test_vectors_and_second_derivatives(rng):
    for left, right in ((4,), (4, 20)), ((5, 3, 4), (4,)), ((4,), (4,)):
        point = {"a": rng.standard_normal(left), "b": rng.standard_normal(right)}
        check_derivatives(lambda point: CompiledLinearization(nk.log_matmul, point, wrt=("a", "b")), point)


def test_special_values_out_and_bad_shapes():
    into = numba.njit(lambda a, b, out: nk.log_matmul(a, b, out=out), fastmath=True)
    a = np.array([[[-inf, 0], [nan, 0]]])
    into(a, np.array([[[inf, -inf], [-1000, -inf]]]), a)
    assert_array_equal(a, [[[-1000, -inf], [nan, -inf]]])
    with pytest.raises(
        ValueError, match=r"a has 2 terms, so b must end in \(2, 2\), but has shape \(1, 3, 2\)"
    ):
        into(a, np.zeros((1, 3, 2)), a)
    with pytest.raises(ValueError, match="the batches of a and b"):
        into(np.zeros((2, 2, 2)), np.zeros((3, 2, 2)), a)


@pytest.mark.slow
def test_faults_raise_or_give_nan():
    y, noise = np.zeros((4, 3, 1)), np.array([1.0, 1, -1, 1]).reshape(4, 1, 1)
    model = {
        "transition": 1.0,
        "transition_cov": 1.0,
        "observation": 1.0,
        "initial_mean": 0.0,
        "initial_cov": 1.0,
    }
    given = {"y": y, "observation_cov": noise, **model}
    with pytest.raises(ValueError, match=r"observation_cov .*, at batch index \(2,\)"):
        compiled_value(nk.kalman_log_prob, given)
    linear = CompiledLinearization(lenient(nk.kalman_log_prob), given, wrt="observation_cov")
    assert_array_equal(np.isnan(linear.value).all(1), np.isnan(linear.vjp(1.0)).ravel())
    assert_array_equal(np.isnan(linear.value).all(1), [False, False, True, False])
    assert_allclose(linear.value[0, 0], -np.log(4 * np.pi) / 2, 1e-15)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: nk.log_matmul(x, 1.0), "b must"),
        (lambda x: nk.chain_sample(x, x, rng=0), "rng must be a numpy.random.Generator"),
        (
            lambda x: nk.chain_logsumexp(x, x, lengths=1, groups=np.zeros(1, np.int64)),
            "lengths cannot be used with groups",
        ),
        (
            lambda x: nk.linearize(nk.kalman_filter, x, x, x, x, x, 0, x).value,
            "kalman_filter has no derivatives",
        ),
        (lambda x: nk.linearize(nk.kalman_log_prob, x, x, x, x, x, 0, x).hvp(None, x), "it has no hvp"),
        (
            lambda x: nk.kalman_log_prob(x, x, x, x, x, 0, x, time_varying=str(1)),
            "time_varying must be a constant",
        ),
    ],
)
def test_what_is_unsupported_is_named(use, message):
    with pytest.raises(TypingError, match=f"in @njit code: .*{message}"):
        numba.njit(use)(np.zeros((1, 1)))


@pytest.mark.parametrize("states", [15, 16, 17, 23, 40])
@pytest.mark.parametrize("reach", [3, 9, 40])
def test_one_chain_of_many_states(states, reach, rng):
    """From 16 states on, and in a band as wide, vectors run along the rows of the moves."""
    emission, transition = rng.standard_normal((9, states)), rng.standard_normal((states, states))
    transition[abs(np.subtract.outer(range(states), range(states))) > reach] = -np.inf
    forward = emission[0]
    for row in emission[1:]:
        forward = np.logaddexp.reduce(forward[:, None] + transition) + row
    want = np.logaddexp.reduce(forward)
    assert_allclose(
        [chain_in_njit(emission, transition), nk.chain_logsumexp(emission, transition)], want, 1e-14
    )
    assert_allclose(nk.chain_logsumexp(emission.astype("f4"), transition.astype("f4")), want, 1e-6)


chain_in_njit = numba.njit(lambda emission, transition: nk.chain_logsumexp(emission, transition))


def test_fastmath_stays_outside_a_chain():
    total = numba.njit(lambda emission, transition: nk.chain_logsumexp(emission, transition), fastmath=True)
    assert total(np.array([[1e308], [1e308], [-1e308], [-1e308], [5.0]]), np.zeros((1, 1))) == 5
    assert total(np.array([[0, -inf], [-inf, -inf]]), np.zeros((2, 2))) == -inf


@pytest.mark.slow
@pytest.mark.parametrize("time_varying", [False, True])
def test_chains_with_groups_and_lengths(time_varying, rng):
    arrays = {
        "emission": rng.standard_normal((5, 9, 3)),
        "transition": rng.standard_normal((8, 3, 3) if time_varying else (3, 3)),
        "final": rng.standard_normal((1, 3)),
    }
    for cut in {"groups": np.array([0, 0, 0, 2, 3, 3, 3, 3, 3])}, {"lengths": np.array([9, 0, 1, 4, 9])}:
        assert_derivatives_like_python(
            nk.chain_logsumexp, arrays | cut, tuple(arrays), time_varying=time_varying
        )
        path, score = compiled_value(nk.chain_viterbi, arrays | cut, time_varying=time_varying)
        wanted = nk.chain_viterbi(**arrays, **cut, time_varying=time_varying)
        assert_array_equal(path, wanted[0], strict=True)
        assert_close(score, wanted[1])
    with pytest.raises(ValueError, match=r"number of steps, 9, at batch index \(3,\)"):
        compiled_value(
            lenient(nk.chain_viterbi), arrays | {"lengths": np.arange(7, 12)}, time_varying=time_varying
        )
    with pytest.raises(ValueError, match="groups must be consecutive runs"):
        compiled_value(nk.chain_viterbi, arrays | {"groups": np.arange(9) % 2}, time_varying=time_varying)


@pytest.mark.slow
def test_a_generator_draws_the_same_paths_as_in_python(rng):
    def draw(emission, transition, count, rng):
        return nk.chain_sample(emission, transition, sample_shape=(count, 2), rng=rng)

    model = rng.standard_normal((9, 3)), rng.standard_normal((3, 3))
    paths = (each(*model, 20, np.random.default_rng(1)) for each in (numba.njit(draw, fastmath=True), draw))
    assert_array_equal(*paths, strict=True)
