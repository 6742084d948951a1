"""`numkern.jax` gives what numkern gives, under each of JAX's transformations."""

import inspect
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import numkern as nk

from ..kit.hosts import HOSTED, NAMES, assert_all_close, sample
from ..kit.processes import run_script

jax = pytest.importorskip("jax")
nkj = pytest.importorskip("numkern.jax")
jnp, callback = jax.numpy, nkj._callback


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The forms that were run."""
    found, fill = [], callback._fill
    monkeypatch.setattr(
        callback, "_fill", lambda binding, *rest: found.append(binding.form) or fill(binding, *rest)
    )
    return found


def test_it_has_the_ops_without_out():
    assert "chain_sample" not in HOSTED
    for name in HOSTED:
        plain = [each for each in inspect.signature(getattr(nk, name)).parameters if each != "out"]
        assert list(inspect.signature(getattr(nkj, name)).parameters) == plain
    with pytest.raises(TypeError, match="takes no out"):
        nkj.softmax(np.ones(2), out=np.ones(2))


@pytest.mark.parametrize("name", NAMES)
def test_every_op_and_its_derivatives(name):
    call = sample(name)
    f, point = partial(call.through, nkj), tuple(call.arrays.values())

    def gradients(*arrays):
        return jax.vjp(f, *arrays)[1](call.g)

    assert_all_close(jax.jit(f)(*point), call.wanted("value"))
    if not call.case.order:
        with pytest.raises(NotImplementedError, match="has no derivatives"):
            jax.jvp(f, point, point)
        return
    assert_all_close(jax.jit(gradients)(*point), call.wanted("vjp"))
    assert_all_close(jax.jvp(f, point, point)[1], call.wanted("jvp"))
    if call.case.order == 1:
        with pytest.raises(NotImplementedError, match="has no second derivatives"):
            jax.jvp(gradients, point, point)
    else:
        assert_all_close(jax.jvp(gradients, point, point)[1], call.wanted("hvp"))


@pytest.mark.parametrize("name", NAMES)
def test_every_op_under_vmap(name):
    """Only the first array is mapped, so the others' gradients must be kept apart."""
    call = sample(name)
    first, *others = call.arrays.values()

    def both(x):
        f = partial(call.through, nkj)
        return (f(x, *others), jax.vjp(f, x, *others)[1](call.g)) if call.case.order else f(x, *others)

    stack = np.stack([first, first * 1.25], -1)
    looped = zip(*(jax.tree.leaves(both(stack[..., k])) for k in range(2)), strict=True)
    assert_all_close(jax.tree.leaves(jax.vmap(both, -1)(stack)), list(map(np.stack, looped)))


def test_vmap_is_one_call_where_the_op_takes_the_batch(calls, rng):
    x, labels, moves = (
        rng.standard_normal((4, 5, 6, 3)),
        rng.integers(3, size=(4, 5, 6)),
        np.log(np.eye(3) + 1),
    )
    twice = lambda f, *axes: jax.vmap(jax.vmap(f, *axes), *axes)  # noqa: E731
    assert_allclose(twice(nkj.logsumexp)(x), nk.logsumexp(x, (2, 3)), 1e-14)
    assert_allclose(twice(nkj.chain_logsumexp, (0, None))(x, moves), nk.chain_logsumexp(x, moves), 1e-14)
    each = twice(jax.vmap(jax.grad(nkj.cross_entropy)))(x, labels)
    assert_allclose(each, nk.linearize(nk.cross_entropy, x, labels, reduction="sum").vjp(), 1e-14)
    assert_array_equal(twice(nkj.embedding, (0, None))(labels, moves), moves[labels])
    assert max(map(calls.count, calls)) == 1


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(["jacfwd", "jacrev"], repeat=2)))
def test_second_derivatives_in_any_order(outer, inner, rng):
    def both(module):
        def loss(p):
            return jnp.sin(module.logsumexp(p[:6].reshape(2, 3), axis=1, b=jnp.exp(p[6:]))).sum()

        return getattr(jax, outer)(getattr(jax, inner)(loss))(point)

    point = rng.standard_normal(9)
    assert_allclose(both(nkj), both(jax.scipy.special), 1e-11, 1e-14)


def test_what_is_missing_is_named():
    x = jnp.arange(3.0)
    with pytest.raises(NotImplementedError, match="beyond the second order"):
        jax.jacfwd(jax.hessian(nkj.logsumexp))(x)
    with pytest.raises(NotImplementedError, match="no derivative for weight"):
        jax.grad(lambda w: nkj.cross_entropy(x, 0, weight=w))(x)
    with pytest.raises(TypeError, match="groups must be static"):
        jax.jit(lambda labels: nkj.softmax(x, groups=labels))(np.arange(3))
    with pytest.raises(ValueError, match="do not broadcast"):
        jax.eval_shape(lambda x: nkj.softmax(x, bias=x[:2]), x)
    with pytest.raises(NotImplementedError, match="CPU back end, not cuda"):
        jax.jit(nkj.softmax).trace(x).lower(lowering_platforms=("cuda",))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"target\[0\] is 7"):
        jax.jit(nkj.cross_entropy)(x[None], np.array([7])).block_until_ready()


def test_inside_a_scan(rng):
    def loss(module, rows):
        return jax.lax.scan(lambda total, row: (module.logsumexp(row + total), None), 0.0, rows)[0]

    rows = rng.standard_normal((5, 4))
    assert_allclose(*(jax.grad(partial(loss, each))(rows) for each in (nkj, jax.scipy.special)), 1e-13)


def test_the_extremes_stay_right():
    x = np.float32([-inf, -1e9, -1e9])
    assert_allclose(jax.grad(lambda x: nkj.logcumsumexp(x)[1:].sum())(x), [0, 1.5, 0.5], 1e-6)
    assert_allclose(jax.jit(nkj.log1mexp)(np.float32([-1e-40])), np.log(1e-40), 1e-6)
    assert nkj.logsumexp(x, b=2.0).dtype == nkj.logsumexp(x, b=2).dtype == np.float32
    assert_allclose(jax.grad(lambda z: nkj.cross_entropy([0.0, z], 1))(0.0), -0.5)


def test_a_sign_is_a_constant():
    f = partial(nkj.logsumexp, jnp.zeros(2), return_sign=True)
    (size, sign), by_b = jax.value_and_grad(lambda b: f(b=b), has_aux=True)(jnp.array([1.0, -3.0]))
    assert_allclose([size, sign, *by_b], [np.log(2), -1, -0.5, -0.5], 1e-14)


def test_a_gradient_goes_on_from_its_value(monkeypatch, rng):
    made, linearize = [], nkj._ops.OpFunction.linearize
    monkeypatch.setattr(nkj._ops.OpFunction, "linearize", lambda *args: made.append(1) or linearize(*args))
    f = jax.jit(jax.grad(lambda x: (nkj.logcumsumexp(x) ** 2).sum()))
    for x in rng.standard_normal((2, 50)):
        assert_allclose(f(x), nk.linearize(nk.logcumsumexp, x).vjp(2 * nk.logcumsumexp(x)), 1e-13)
    assert len(made) == 2


def test_lazy_matrices(rng):
    x, y, values = rng.standard_normal((3, 2, 5, 3))

    def lazy(x, y, scale):
        distances = nkj.SquaredDistances(x, y, scale=scale)
        return nkj.logsumexp(distances, 1).sum() + nkj.softmax_matmul(distances, values[0]).sum()

    def dense(x, y, scale):
        distances = scale * ((x[:, None] - y) ** 2).sum(-1)
        return jax.nn.logsumexp(distances, 1).sum() + (jax.nn.softmax(distances) @ values[0]).sum()

    found, wanted = (jax.vmap(jax.grad(f, (0, 1, 2)), (0, None, None))(x, y[0], -0.5) for f in (lazy, dense))
    assert_all_close(found, wanted)


def test_a_refused_covariance_spoils_only_its_own_series():
    def loss(q):
        return nkj.kalman_log_prob(jnp.array([0.0, 3.0]), 1.0, q, 1.0, 1.0, 0.0, 1.0).sum()

    value, slope = jax.vmap(jax.value_and_grad(loss))(jnp.array([0.0, -1.0]))
    assert_allclose(value, [nk.kalman_log_prob([0.0, 3.0], 1.0, 0.0, 1.0, 1.0, 0.0, 1.0).sum(), nan])
    assert_allclose(slope, [(9 / 1.5 - 1) / 3, nan])


class TestGaussians:
    def test_against_jax(self, rng):
        def loss(density, loc, root):
            return density(x, loc, root @ root.T + jnp.eye(3)).sum()

        x, loc, root = rng.standard_normal((7, 3)), rng.standard_normal((2, 3)), rng.standard_normal((3, 3))
        densities = (
            lambda x, *p: nkj.MultivariateNormal(*p).log_prob(x),
            jax.scipy.stats.multivariate_normal.logpdf,
        )
        found, wanted = (
            jax.vmap(jax.grad(partial(loss, f), (0, 1)), (0, None))(loc, root) for f in densities
        )
        assert_all_close(found, wanted)
        assert_allclose(*(jax.hessian(partial(loss, f))(loc[0], root) for f in densities), 1e-12)
        with pytest.raises(NotImplementedError, match="forward-mode derivative for covariance_matrix"):
            jax.jacfwd(partial(loss, densities[0], loc[0]))(root)

    def test_entropy_and_kl_of_pytrees(self, rng):
        factor, diagonal = rng.standard_normal((3, 2)), rng.uniform(1, 2, 3)
        p, q = (
            nkj.LowRankMultivariateNormal(np.zeros(3), factor, diagonal),
            nkj.DiagonalNormal(np.ones(3), diagonal),
        )
        cov = factor @ factor.T + np.diag(diagonal)
        assert_allclose(jax.jit(type(p).entropy)(p), stats.multivariate_normal(cov=cov).entropy(), 1e-13)
        assert_allclose(jax.grad(nkj.kl_divergence)(p, q).loc, -1 / diagonal, 1e-13)

    def test_a_refused_covariance_spoils_only_its_own_item(self):
        def densities(cov):
            return nkj.MultivariateNormal(jnp.zeros(2), cov).log_prob(jnp.zeros(2))

        covs = np.array([np.eye(2), -np.eye(2)])
        assert_allclose(densities(covs), [-np.log(2 * np.pi), nan])
        assert_allclose(jax.grad(lambda c: densities(c).sum())(covs), [-np.eye(2) / 2, np.full((2, 2), nan)])


def test_from_several_threads(rng):
    f = jax.jit(jax.grad(lambda x: (nkj.logcumsumexp(x, 1) ** 2).sum()))
    points = rng.standard_normal((16, 64, 1024)).astype("f4")
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: np.asarray(f(x)), points))
    for x, gradient in zip(points, found, strict=True):
        assert_array_equal(gradient, f(x))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it cannot be held to one core here")
def test_on_one_core():
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numkern.jax as nkj
        f = jax.jit(jax.grad(lambda x: (nkj.logcumsumexp(x, 1) ** 2).sum()))
        print(all(f(jax.numpy.ones((64, 1024))).shape == (64, 1024) for _ in range(20)))
    """
    assert run_script(script) == "True"


def test_without_jax_the_message_names_the_extra():
    script = """
        import sys
        sys.modules["jax"] = None
        try:
            import numkern.jax
        except ImportError as error:
            print(error)
    """
    assert "numkern's jax extra" in run_script(script)
