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

from ..kit.processes import run_script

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


@pytest.mark.parametrize("name", sorted({*nk.__all__} - {"Linearization", "SparseRows", "linearize"}))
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
        lambda x: nk.MultivariateNormal(x, np.eye(2)),
        lambda x: nk.MultivariateNormal([0, 0], np.eye(2)).log_prob(x),
        lambda x: nk.linearize(nk.softmax, [1.0, 2.0]).vjp(x),
    ],
)
def test_plain_functions_point_here(use):
    with pytest.raises(TypeError, match=r"traced by autograd.*numkern\.autograd"):
        reverse(use)(np.ones(2))


def test_autograd_is_loaded_only_when_asked_for():
    assert run_script("import sys, numkern; print('autograd' in sys.modules)") == "False"


# The Gaussians, from a batch of two means, and a matrix and a vector that the two share.

D, GAUSSIAN_SHAPES = 3, [(2, 3), (3, 3), (3,)]
POINTS = np.random.default_rng(3).standard_normal((4, 1, D))
NOISE = np.random.default_rng(4).standard_normal((4, 2, 2 * D))
FORMS = ["covariance_matrix", "precision_matrix", "scale_tril", "low_rank"]


def covariance_of(root, diagonal):
    return root @ root.T + diagonal * np.eye(D)


def gaussian(form, loc, root, diagonal, module=nka):
    if form == "low_rank":
        return module.LowRankMultivariateNormal(loc, root, cov_diag=diagonal)
    convert = {"precision_matrix": anp.linalg.inv, "scale_tril": anp.linalg.cholesky}.get(form, lambda x: x)
    return module.MultivariateNormal(loc, **{form: convert(covariance_of(root, diagonal))})


def plain_log_prob(value, loc, covariance):
    distances = anp.sum(anp.dot(value - loc, anp.linalg.inv(covariance)) * (value - loc), axis=-1)
    return -(distances + anp.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def plain_entropy(covariance):
    return anp.linalg.slogdet(2 * np.pi * np.e * covariance)[1] / 2


@pytest.mark.parametrize("form", FORMS)
def test_gaussian_methods_by_every_parameter(form):
    noise = NOISE if form == "low_rank" else NOISE[..., :D]

    def ours(*parameters):
        p = gaussian(form, *parameters).expand((4, 2))
        return (p.log_prob(value=POINTS) + 2 * p.entropy())[..., None] + p.sample(noise=noise)

    def formula(loc, root, diagonal):
        covariance = covariance_of(root, diagonal)
        if form == "low_rank":
            draws = anp.dot(noise[..., :D], root.T) + noise[..., D:] * anp.sqrt(diagonal)
        else:
            draws = anp.dot(noise, anp.linalg.cholesky(covariance).T)
        return (
            (plain_log_prob(POINTS, loc, covariance) + 2 * plain_entropy(covariance))[..., None] + loc + draws
        )

    for modes in ((), (reverse,)):
        assert_same_derivatives(ours, formula, GAUSSIAN_SHAPES, modes)


@pytest.mark.parametrize("modes", MODES, ids=mode_names)
@pytest.mark.parametrize("form", ["scale_tril", "low_rank"])
def test_log_prob_to_second_order(form, modes):
    spread = fixed_like(np.eye(D)), np.ones(D)
    assert_same_derivatives(
        lambda value, loc: gaussian(form, loc, *spread).log_prob(value),
        lambda value, loc: plain_log_prob(value, loc, covariance_of(*spread)),
        [POINTS.shape, (2, D)],
        modes,
    )


@pytest.mark.parametrize("forms", list(itertools.product(FORMS[2:], (FORMS[0], FORMS[3]))), ids="-".join)
def test_kl_divergence(forms):
    def formula(p_loc, p_root, p_diagonal, q_loc, q_root, q_diagonal):
        p, q = covariance_of(p_root, p_diagonal), covariance_of(q_root, q_diagonal)
        return anp.sum(anp.linalg.inv(q) * p) / 2 - plain_log_prob(p_loc, q_loc, q) - plain_entropy(p)

    def ours(*parameters):
        return nka.kl_divergence(gaussian(forms[0], *parameters[:3]), q=gaussian(forms[1], *parameters[3:]))

    assert_same_derivatives(ours, formula, 2 * GAUSSIAN_SHAPES, (reverse,))


def test_a_diagonal_gaussian():
    def ours(loc, diagonal):
        p = nka.DiagonalNormal(loc, diagonal**2 + 1)
        matrices = p.covariance_matrix + 2 * p.precision_matrix + 3 * p.scale_tril
        divergence = nka.kl_divergence(p, nk.DiagonalNormal(np.zeros(D), np.ones(D)))
        numbers = p.log_prob(POINTS) + p.entropy() + divergence + anp.sum(matrices, (-2, -1))
        return numbers[..., None] + p.sample(4, noise=NOISE[..., :D]) + p.variance + p.stddev

    def formula(loc, diagonal):
        variance = diagonal**2 + 1
        covariance, stddev = variance * np.eye(D), anp.sqrt(variance)
        divergence = anp.sum(variance + loc**2 - 1 - anp.log(variance), -1) / 2
        numbers = plain_log_prob(POINTS, loc, covariance) + plain_entropy(covariance) + divergence
        numbers = numbers + anp.sum(variance + 2 / variance + 3 * stddev)
        return numbers[..., None] + loc + stddev * NOISE[..., :D] + variance + stddev

    assert_same_derivatives(ours, formula, [(2, D), (D,)], (reverse,))


def test_kl_divergence_takes_a_plain_gaussian_but_not_the_other_way_round():
    prior = nk.MultivariateNormal(np.zeros(2), np.eye(2))
    assert_same(
        autograd.grad(lambda x: nka.kl_divergence(nka.MultivariateNormal(x, np.eye(2)), prior))([1.0, 2.0]),
        [1, 2],
    )
    with pytest.raises(TypeError):
        autograd.grad(lambda x: nk.kl_divergence(nka.MultivariateNormal(x, np.eye(2)), prior))(np.ones(2))


def test_a_gradient_belongs_to_the_draw_that_was_returned():
    pull, draws = autograd.make_vjp(
        lambda scale: nka.MultivariateNormal([0.0], scale_tril=scale).rsample((5,))
    )(np.eye(1))
    assert_same(pull(np.ones((5, 1))), [[draws.sum()]])


@pytest.mark.parametrize("form", FORMS)
def test_properties_are_differentiable_or_raise(form):
    def batched(x):
        return x + np.zeros((2,) + (1,) * x.ndim)

    formulas = {
        "variance": anp.diag,
        "stddev": lambda covariance: anp.sqrt(anp.diag(covariance)),
        "covariance_matrix": lambda covariance: covariance,
        "precision_matrix": anp.linalg.inv,
        "scale_tril": anp.linalg.cholesky,
    }
    traceable = {form} if form == "precision_matrix" else {form, "variance", "stddev", "covariance_matrix"}
    for name, formula in formulas.items():
        pair = (
            lambda *parameters, name=name: getattr(gaussian(form, *parameters), name),
            lambda loc, *spread, formula=formula: batched(formula(covariance_of(*spread))),
        )
        if name in traceable:
            assert_same_derivatives(*pair, GAUSSIAN_SHAPES, (reverse,))
        else:
            with pytest.raises(NotImplementedError, match=f"{name} has no derivative for"):
                assert_same_derivatives(*pair, GAUSSIAN_SHAPES, (reverse,))


def test_parameters_are_broadcast_and_traced():
    def total(loc, root, diagonal):
        p = gaussian("low_rank", loc, root, diagonal).expand((5, 2))
        return anp.sum(p.loc + p.mean + p.mode) + anp.sum(p.cov_factor) + anp.sum(p.cov_diag)

    gradients = autograd.grad(total, (0, 1, 2))(*map(np.ones, GAUSSIAN_SHAPES))
    for gradient, shape, count in zip(gradients, GAUSSIAN_SHAPES, (15, 10, 10), strict=True):
        assert_same(gradient, np.full(shape, count))


@pytest.mark.parametrize("modes", [MODES[1], *MODES[3:]], ids=mode_names)
@pytest.mark.parametrize(
    "method",
    [
        lambda p: p.log_prob(POINTS),
        lambda p: p.entropy(),
        lambda p: p.rsample(rng=0),
        lambda p: nka.kl_divergence(p, p),
    ],
    ids=["log_prob", "entropy", "rsample", "kl_divergence"],
)
def test_what_the_gaussians_lack_raises(method, modes):
    def f(diagonal):
        return method(gaussian("low_rank", np.zeros(D), np.eye(D), diagonal))

    for mode in modes:
        f = mode(f)
    with pytest.raises(NotImplementedError, match=r"has no [jh]vp"):
        f(np.ones(D))


def test_traced_noise_raises():
    with pytest.raises(NotImplementedError, match="noise"):
        reverse(lambda noise: nka.MultivariateNormal([0.0], [[1.0]]).rsample(noise=noise))(np.ones(1))


@pytest.mark.parametrize("form", ["covariance_matrix", "low_rank"])
def test_an_untraced_gaussian_is_like_the_plain_one(form):
    ours, plain = (gaussian(form, *map(np.ones, GAUSSIAN_SHAPES), module) for module in (nka, nk))
    names = [name for name in dir(plain) if not name.startswith("_")]
    assert names == [name for name in dir(ours) if not name.startswith("_")]
    restored = pickle.loads(pickle.dumps(ours))
    for name in names:
        if not callable(want := getattr(plain, name)):
            np.testing.assert_array_equal(getattr(restored, name), want)
    with pytest.raises(AttributeError, match="immutable"):
        ours.loc = 0


def test_asymmetric_mixed_terms_raise():
    def pooled(table, weights):
        options = {"mode": "sum", "per_sample_weights": weights, "scale_grad_by_freq": True}
        return nka.embedding_bag([[0, 0]], table, **options).sum()

    def by_table(weights):
        return autograd.grad(pooled)(np.ones((1, 1)), weights)[0, 0]

    assert by_table(np.ones((1, 2))) == 1
    with pytest.raises(NotImplementedError, match="scale_grad_by_freq"):
        autograd.grad(by_table)(np.ones((1, 2)))


def test_a_sign_of_zero_does_not_zero_the_gradient():
    gradient = autograd.grad(lambda a: nka.logsumexp(a, b=np.array([1.0, -1]), return_sign=True)[0])
    np.testing.assert_array_equal(gradient(np.zeros(2)), [np.inf, -np.inf])


def test_plain_kl_divergence_points_to_this_module():
    p = nka.MultivariateNormal([0.0], [[1.0]])
    with pytest.raises(TypeError, match=r"use numkern\.autograd\.kl_divergence"):
        nk.kl_divergence(p, p)
