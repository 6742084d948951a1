"""numkern.autograd, against the same formulas written in autograd.numpy."""

import inspect
import itertools
import pickle

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import numkern as nk
import numkern.autograd as nka

from .kit.processes import run_script

IDS = np.array([[0, 2, 2], [1, 0, 3]])
KEPT = np.array([True, False, True])


def plain_log_softmax(x):
    return x - anp.log(anp.sum(anp.exp(x), axis=1, keepdims=True))


def plain_kl(log_q, log_p):
    return anp.sum(anp.exp(log_p) * (log_p - log_q), axis=1)


# Ours, its formula, and the arguments' shapes.
CASES = {
    "logsumexp": (
        lambda a: nka.logsumexp(a, 1, where=KEPT),
        lambda a: anp.log(anp.sum(KEPT * anp.exp(a), axis=1)),
        [(2, 3)],
    ),
    "weighted": (
        lambda a, b: nka.logsumexp(b=b, a=a, axis=1, keepdims=True),
        lambda a, b: anp.log(anp.sum(b * anp.exp(a), axis=1, keepdims=True)),
        [(2, 3), (3,)],
    ),
    "signed": (
        lambda a, b: anp.multiply(*nka.logsumexp(a, 1, b * np.array([[1], [-1]]), False, True)),
        lambda a, b: anp.log(anp.sum(b * anp.exp(a), axis=1)) * np.array([1, -1]),
        [(2, 3), (3,)],
    ),
    "softmax": (lambda x: nka.softmax(x=x, axis=1), lambda x: anp.exp(plain_log_softmax(x)), [(2, 3)]),
    "log_softmax": (lambda x: nka.log_softmax(x, 1), plain_log_softmax, [(2, 3)]),
    "logcumsumexp": (nka.logcumsumexp, lambda x: anp.log(anp.cumsum(anp.exp(x), axis=0)), [(4,)]),
    "kl_div": (nka.kl_div, lambda x, p: anp.mean(p * (anp.log(p) - x)), [(2, 3), (2, 3)]),
    "kl_div_logits": (
        lambda x, t: nka.kl_div_logits(x, target=t, temperature=2),
        lambda x, t: plain_kl(plain_log_softmax(x / 2), plain_log_softmax(t / 2)),
        [(2, 3), (2, 3)],
    ),
    "embedding": (lambda table: nka.embedding(IDS, table, sparse=True), lambda table: table[IDS], [(4, 2)]),
    "embedding_bag": (
        lambda table, w: nka.embedding_bag(IDS, table, per_sample_weights=w),
        lambda table, w: anp.mean(table[IDS] * w[..., None], axis=1),
        [(4, 2), (2, 3)],
    ),
}


def fixed_like(x):
    return np.random.default_rng(1).standard_normal(np.shape(x))


def forward(f, k=0):
    """A function of the same arguments: `f`'s derivative along a fixed tangent of argument `k`."""
    return lambda *point: autograd.make_jvp(f, k)(*point)(fixed_like(point[k]))[1]


def reverse(f, k=0):
    def gradient(*point):
        pull, value = autograd.make_vjp(f, k)(*point)
        return pull(fixed_like(value))

    return gradient


def packed(f, shapes):
    """`f` of one vector, between two curves so that tangents and cotangents depend on the point too."""
    ends = np.cumsum([0, *map(np.prod, shapes)])

    def composed(z):
        parts = [anp.reshape(z[a:b], shape) for a, b, shape in zip(ends, ends[1:], shapes, strict=False)]
        return anp.sin(f(*(anp.exp(part / 2) for part in parts)))

    return composed, np.random.default_rng(2).standard_normal(ends[-1])


def assert_same(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-12)


MODES = [modes for order in (0, 1, 2) for modes in itertools.product((forward, reverse), repeat=order)]


def mode_names(modes):
    return "-".join(mode.__name__ for mode in modes) or "value"


def assert_same_derivatives(ours, formula, shapes, modes):
    results = []
    for f in (ours, formula):
        f, z = packed(f, shapes)
        for mode in modes:
            f = mode(f)
        results.append(f(z))
    assert_same(*results)


@pytest.mark.parametrize("modes", MODES, ids=mode_names)
@pytest.mark.parametrize("case", CASES)
def test_to_second_order(case, modes):
    assert_same_derivatives(*CASES[case], modes)


@pytest.mark.parametrize("modes", MODES[3:], ids=mode_names)
@pytest.mark.parametrize("case", ["weighted", "kl_div", "kl_div_logits", "embedding_bag"])
def test_arguments_traced_at_different_levels(case, modes, rng):
    ours, formula, shapes = CASES[case]
    point, (inner, outer) = [rng.uniform(0.5, 2, shape) for shape in shapes], modes
    for first, second in ((0, 1), (1, 0)):
        assert_same(*(outer(inner(f, first), second)(*point) for f in (ours, formula)))


@pytest.mark.parametrize("last", [forward, reverse])
@pytest.mark.parametrize("modes", MODES[3:], ids=mode_names)
def test_a_second_derivative_is_differentiable_by_its_directions(modes, last, rng):
    ours, formula, (shape,) = CASES["softmax"]
    x = rng.standard_normal(shape)

    def along(mode, f, direction):
        if mode is forward:
            return lambda x: autograd.make_jvp(f)(x)(direction)[1]
        return lambda x: autograd.make_vjp(f)(x)[0](direction)

    def second(f):
        return lambda u: along(modes[1], along(modes[0], f, anp.sin(u)), anp.cos(u))(x)

    assert_same(*(last(last(second(f)))(fixed_like(x)) for f in (ours, formula)))


@pytest.mark.parametrize("modes", list(itertools.product((forward, reverse), repeat=3)), ids=mode_names)
def test_third_order_raises(modes):
    f = CASES["softmax"][0]
    for mode in modes:
        f = mode(f)
    with pytest.raises(NotImplementedError, match="softmax has no derivatives beyond the second"):
        f(np.ones((2, 3)))


def test_forward_over_forward_keeps_nan_in_its_slice(rng):
    ours, formula, (shape,) = CASES["log_softmax"]
    x = rng.standard_normal(shape)
    want = forward(forward(formula))(x)
    x[0, 0] = want[0] = np.nan
    assert_same(forward(forward(ours))(x), want)


def test_lists_and_scalars():
    weights = np.exp([1.0, 2.0]) / np.exp([1.0, 2.0]).sum()
    assert_same(autograd.grad(lambda x: nka.logsumexp([x, 2.0]))(1.0), weights[0])
    assert_same(autograd.grad(nka.logsumexp)([1.0, 2.0]), weights)
    assert_same(autograd.grad(lambda b: nka.logsumexp([1.0, 2.0], b=b))(4.0), 0.25)


def test_float32_stays_float32():
    value, gradient = autograd.value_and_grad(nka.logsumexp)(np.zeros(4, np.float32))
    assert value.dtype == gradient.dtype == np.float32


def test_what_has_no_derivative_raises():
    x, out = np.ones((2, 3)), np.zeros((2, 3))
    with pytest.raises(NotImplementedError, match="temperature"):
        autograd.grad(lambda t: nka.kl_div_logits(x, x, temperature=t)[0])(2.0)
    with pytest.raises(NotImplementedError, match="complex"):
        reverse(nka.softmax)(x + 1j)
    with pytest.raises(ValueError, match="out cannot be used while autograd traces x"):
        reverse(lambda x: nka.softmax(x, out=out))(x)
    assert not out.any()


def test_untraced_calls_are_the_plain_ones():
    out = np.empty(2)
    assert nka.softmax(np.zeros(2), out=out) is out
    assert_same(out, [0.5, 0.5])


@pytest.mark.parametrize("name", nka.__all__)
def test_names_and_arguments(name):
    ours = getattr(nka, name)
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(getattr(nk, name)).parameters)
    assert pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.parametrize(
    "use",
    [
        nk.logsumexp,
        lambda x: nk.logsumexp(x[0]),
        lambda x: nk.logsumexp([1.0, 2.0], b=x),
        lambda x: nk.softmax([x, x]),
        lambda x: nk.softmax([[x[0], 1.0]]),
        lambda x: nk.softmax((x, 1.0)),
        lambda x: nk.embedding([0], x[None]),
        lambda x: nk.linearize(nk.softmax, [1.0, 2.0]).vjp(x),
    ],
)
def test_plain_functions_point_here(use):
    with pytest.raises(TypeError, match=r"traced by autograd.*numkern\.autograd"):
        reverse(use)(np.ones(2))


def test_autograd_is_loaded_only_when_asked_for():
    assert run_script("import sys, numkern; print('autograd' in sys.modules)") == "False"
