"""The Gaussians' derivatives, and their accuracy on hard input."""

import itertools

import numpy as np
import pytest

import numkern as nk

from ..kit import gaussians as reference
from ..kit.accuracy import assert_close
from ..kit.derivatives import check_derivatives, check_vjp
from ..kit.devices import Cpu
from ..kit.gaussians import FORMS, allowed, build, pair, random_parameters

each_form = pytest.mark.parametrize("form", FORMS)
both_ways = pytest.mark.usefixtures("linear_algebra")


def at_log_prob(wrt, expand, value, **given):
    return nk.linearize(build(**given).expand(expand).log_prob, value, wrt=wrt)


def at_entropy(wrt, expand, **given):
    return nk.linearize(build(**given).expand(expand).entropy, wrt=wrt)


def at_sample(wrt, expand, noise, **given):
    return nk.linearize(build(**given).expand(expand).rsample, noise.shape[:1], noise=noise, wrt=wrt)


def at_kl(wrt, expand, **both):
    return nk.linearize(nk.kl_divergence, build("p.", **both).expand(expand), build("q.", **both), wrt=wrt)


def check(device, linearize, expand, point, **fixed):
    def on(device):
        return lambda point: device.linearized(linearize, tuple(point), expand, **point, **fixed)

    check_vjp(on(device), point, allowed, nearby=on(Cpu()))


# The matrix's batch, loc's, and what they are expanded to.
BATCHES = [(4, (), (), ()), (3, (2, 1), (3,), (2, 2, 3)), (5, (9,), (9,), (9,))]
each_batch = pytest.mark.parametrize(("d", "batch", "loc_batch", "expand"), BATCHES)


@each_form
@each_batch
@both_ways
def test_log_prob_entropy_and_rsample(device, form, d, batch, loc_batch, expand, rng):
    given = random_parameters(rng, form, d, batch, loc_batch)
    check(device, at_log_prob, expand, given | {"value": rng.standard_normal((6, *(1,) * len(expand), d))})
    check(device, at_entropy, expand, given)
    check(
        device,
        at_sample,
        expand,
        given,
        noise=rng.standard_normal((3, *expand, d + 3 * (form == "low_rank"))),
    )


@each_form
@pytest.mark.parametrize(("batch", "loc_batch"), [((), ()), ((2,), (2,)), ((), (2,)), ((2,), ())])
@pytest.mark.parametrize("points", [(320, 1), (23, 17, 1), (19, 1)])
def test_many_points_under_each_gaussian(device, form, batch, loc_batch, points, rng):
    given = random_parameters(rng, form, 5, batch, loc_batch)
    check(device, at_log_prob, (2,), given | {"value": rng.standard_normal((*points, 5))})


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMS, repeat=2)))
@both_ways
def test_kl(device, first, second, rng):
    p, q = (
        random_parameters(rng, first, 4, (2, 1), (3,), rank=2),
        random_parameters(rng, second, 4, (3,), (2, 1, 1)),
    )
    check(device, at_kl, (2, 2, 2, 3), pair(p, q))


@pytest.mark.parametrize(
    ("first", "second"),
    [*zip(FORMS, FORMS, strict=True), ("low_rank", "diagonal"), ("scale_tril", "diagonal")],
)
@pytest.mark.parametrize("shared", ["", "p", "q"])
@pytest.mark.slow_if_emulated
def test_kl_of_many_pairs(device, first, second, shared, rng):
    p, q = (
        random_parameters(rng, form, 5, () if side == shared else (11,))
        for side, form in (("p", first), ("q", second))
    )
    check(device, at_kl, (11,), pair(p, q))


@pytest.mark.parametrize(("d", "rank", "count"), [(70, 40, 1), (9, 2, 8300), (900, 33, 300)])
def test_low_rank_gradients_of_many_sizes(d, rank, count, rng):
    given, x = random_parameters(rng, "low_rank", d, rank=rank), rng.standard_normal((count, d))
    given["cov_factor"] /= np.sqrt(d)
    g, precision = rng.standard_normal(count), np.linalg.inv(reference.covariance(given))
    solved = (x - given["loc"]) @ precision
    by_matrix = (g * solved.T) @ solved - g.sum() * precision
    wanted = g @ solved, by_matrix @ given["cov_factor"], by_matrix.diagonal() / 2
    for got, want in zip(at_log_prob(tuple(given), (), x, **given).vjp(g), wanted, strict=True):
        assert abs(got - want).max() <= 100 * np.finfo(float).eps * abs(want).max()


@pytest.mark.parametrize("count", [340, 341])
def test_large_covariances_at_many_points(count, dtype, rng):
    given = random_parameters(rng, "covariance_matrix", 170, (2,), dtype=dtype)
    x, g = rng.standard_normal((count, 1, 170)).astype(dtype), rng.standard_normal((count, 2))
    precision = np.linalg.inv(reference.covariance(given))
    solved = np.einsum("kij,nkj->nki", precision, x.astype(float) - given["loc"])
    outer = np.einsum("nk,nki,nkj->kij", g, solved, solved)
    wanted = np.einsum("nk,nki->ki", g, solved), (outer - g.sum(0)[:, None, None] * precision) / 2
    for got, want in zip(at_log_prob(tuple(given), (2,), x, **given).vjp(g), wanted, strict=True):
        assert abs(got - want).max() <= 100 * np.finfo(dtype).eps * abs(want).max()


def test_factor_and_diagonal_of_different_batches(device, rng):
    p = random_parameters(rng, "low_rank", 5, (2, 1)) | {"cov_diag": rng.uniform(1, 2, (3, 5))}
    check(device, at_log_prob, (2, 3), p | {"value": rng.standard_normal(5)})
    check(
        device,
        at_kl,
        (2, 3),
        pair(p, random_parameters(rng, "low_rank", 5) | {"cov_diag": p["cov_diag"] + 1}),
    )
    for form in FORMS[2:]:
        check(device, at_kl, (2, 3), pair(p, random_parameters(rng, form, 5)))
        check(device, at_kl, (2, 3), pair(random_parameters(rng, form, 5), p))


@each_form
@pytest.mark.parametrize("wrt", [("value",), ("loc",), ("loc", "value")])
def test_log_prob_to_second_order(device, form, wrt, rng):
    given = random_parameters(rng, form, 4, (2, 1), (3,)) | {"value": rng.standard_normal((5, 1, 1, 1, 4))}

    def on(device):
        return lambda point: device.linearized(at_log_prob, wrt, (2, 2, 3), **(given | point))

    check_derivatives(on(device), {name: given[name] for name in wrt}, nearby=on(Cpu()))


@pytest.mark.parametrize("form", ["scale_tril", "low_rank", "diagonal"])
@pytest.mark.parametrize("wrt", [("value",), ("loc",), ("loc", "value")])
def test_stacked_directions(device, form, wrt, rng):
    given = random_parameters(rng, form, 4, (2, 1), (3,)) | {"value": rng.standard_normal((5, 1, 1, 1, 4))}
    given["value"][1, ..., 0] = np.inf
    linear, alone = (
        device.linearized(at_log_prob, wrt, (2, 2, 3), **given),
        at_log_prob(wrt, (2, 2, 3), **given),
    )
    v, g = tuple(rng.standard_normal((3, *given[name].shape)) for name in wrt), rng.standard_normal((3, 2, 1))
    assert_close(linear.jvp(v, stacked=True), [alone.jvp(each) for each in zip(*v, strict=True)], 32)
    for got, wanted in (
        (linear.hvp(g[0], v, stacked=True), [alone.hvp(g[0], each) for each in zip(*v, strict=True)]),
        (linear.vjp(g, stacked=True), [alone.vjp(each) for each in g]),
    ):
        for result, want in zip(got, zip(*wanted, strict=True), strict=True):
            assert_close(result, np.stack(want), 32)


@pytest.mark.parametrize("count", [1, 3])
def test_a_large_covariance(count, rng):
    given, x = random_parameters(rng, "covariance_matrix", 150, (2,)), rng.standard_normal((count, 1, 150))
    g, precision = rng.standard_normal((count, 2)), np.linalg.inv(given["covariance_matrix"])
    solved = np.einsum("kij,nkj->nki", precision, x - given["loc"])
    want = np.einsum("nk,nki,nkj->kij", g, solved, solved) - g.sum(0)[:, None, None] * precision
    got = at_log_prob("covariance_matrix", (2,), x, **given).vjp(g)
    assert_close(got, want / 2, 200)
    np.testing.assert_array_equal(got, got.mT)
    assert_close(build(**given).precision_matrix, precision, 200)


@each_form
def test_gradients_have_the_dtypes_that_were_given(form, rng):
    given = random_parameters(rng, form, 3, dtype="f4") | {
        "loc": np.int8([1, 2, 3]),
        "value": np.ones((5, 3), "f2"),
    }
    linear, wide = (
        at_log_prob(tuple(given), (), **each)
        for each in (given, {k: x.astype(float) for k, x in given.items()})
    )
    assert linear.value.dtype == np.float32
    for name, got, want in zip(given, linear.vjp(), wide.vjp(), strict=True):
        assert got.dtype == (float if name == "loc" else given[name].dtype)
        assert_close(got.astype("f4") if name == "loc" else got, want)


@each_form
def test_single_precision_sums_over_many_points_do_not_stall(form, rng):
    given, count = random_parameters(rng, form, 2, dtype="f4"), 300_000
    x = np.float32([3, -2])
    many = at_log_prob(tuple(given), (), np.tile(x, (count, 1)), **given).vjp()
    for got, one in zip(many, at_log_prob(tuple(given), (), x, **given).vjp(), strict=True):
        assert_close(got, count * one.astype(float), 32)


@each_form
@pytest.mark.parametrize("count", [4, 300])
def test_a_point_at_infinity_is_dropped(device, form, count, rng):
    given, x, g = random_parameters(rng, form, 3), rng.standard_normal((count, 3)), rng.standard_normal(count)
    v, wrt = rng.standard_normal(x.shape), ("value", *given)
    by_x, *by_parameters = at_log_prob(wrt, (), x[1:], **given).vjp(g[1:])
    x[0, 1], g[0], v[0] = np.inf, np.nan, np.nan
    got = device.linearized(at_log_prob, wrt, (), x, **given).vjp(g)
    for each, want in zip(got, (np.r_[np.zeros((1, 3)), by_x], *by_parameters), strict=True):
        assert_close(each, want, 200)
    linear = device.linearized(at_log_prob, "value", (), x, **given)
    assert linear.jvp(v)[0] == 0
    assert not linear.hvp(g, v)[0].any()


@pytest.mark.parametrize("count", [4, 300])
def test_a_nan_coordinate_reaches_only_its_row_and_column(count, rng):
    x = rng.standard_normal((count, 3))
    x[2, 0] = np.nan
    given = random_parameters(rng, "precision_matrix", 3)
    got = at_log_prob("precision_matrix", (), x, **given).vjp()
    np.testing.assert_array_equal(np.isnan(got), [[1, 1, 1], [1, 0, 0], [1, 0, 0]])


def test_a_draw_is_held_and_results_are_new_arrays(rng):
    given = random_parameters(rng, "scale_tril", 3)
    linear, g = nk.linearize(build(**given).rsample, wrt=tuple(given)), rng.standard_normal(3)
    by_loc, by_tril = linear.vjp(g)
    noise = np.linalg.solve(given["scale_tril"], linear.value - given["loc"])
    assert_close(by_tril, np.tril(np.outer(g, noise)))
    assert by_loc.flags.writeable
    assert not np.shares_memory(by_loc, g)


def test_out(device, rng):
    given, x = random_parameters(rng, "low_rank", 3), rng.standard_normal((4, 3))
    p, there = build(**{name: device.put(array) for name, array in given.items()}), device.put(x.copy())
    linear = nk.linearize(p.log_prob, there)
    with pytest.raises(ValueError, match="out"):
        linear.vjp(out=device.put(x[0]))
    assert linear.vjp(out=there) is there
    assert_close(device.get(there), (given["loc"] - x) @ np.linalg.inv(reference.covariance(given)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda p: nk.linearize(p.entropy),
            ValueError,
            "no default wrt; name one or more of loc, scale_tril",
        ),
        (lambda p: nk.linearize(p.rsample), ValueError, "no default wrt"),
        (lambda p: nk.linearize(nk.kl_divergence, p, p), ValueError, r"p\.loc, p\.scale_tril, q\.loc"),
        (lambda p: nk.linearize(nk.kl_divergence, p, p, wrt="loc"), ValueError, "wrt='loc'"),
        (
            lambda p: nk.linearize(p.entropy, wrt="covariance_matrix"),
            ValueError,
            "no covariance_matrix was given",
        ),
        (lambda p: nk.linearize(p.rsample, noise=[0.0], wrt="noise"), NotImplementedError, "wrt='noise'"),
        (lambda p: nk.linearize(p.expand, (2,)), NotImplementedError, "no derivatives"),
        (lambda p: nk.linearize(p.log_prob, [1j]), NotImplementedError, "complex"),
        (lambda p: nk.linearize(p.entropy, wrt="loc").jvp([1.0]), NotImplementedError, "entropy has no jvp"),
        (
            lambda p: nk.linearize(p.rsample, wrt="loc").hvp(1, [1.0]),
            NotImplementedError,
            "rsample has no hvp",
        ),
        (
            lambda p: nk.linearize(p.log_prob, [0.0], wrt=("loc", "scale_tril")).hvp(1, ([1.0], [[1.0]])),
            NotImplementedError,
            "no hvp for scale_tril",
        ),
    ],
)
def test_what_is_missing_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(nk.MultivariateNormal([0.0], scale_tril=[[1.0]]))


# A tuple holds entries of `cov_diag`.
LOW_RANK = [
    (1e-3,),
    (1e-6,),
    (5e-8,),
    (1e-10,),
    (1e-14, 1e-7),
    (1e-25, 1e-32),
    (0,),
    "large factor",
    "parallel columns",
]


class TestAccuracy:
    """Within `4 * d * eps * cond`, in units of each coordinate's standard deviation."""

    @staticmethod
    def hard(rng, kind, dtype):
        tiniest, d = float(np.finfo(dtype).tiny) ** 0.9, 6
        given = random_parameters(rng, kind if kind in FORMS else "low_rank", d, rank=2)
        if kind in FORMS:
            scales = np.geomspace(tiniest**0.4, tiniest**-0.4, d)[rng.permutation(d)]
            given["loc"] *= scales
            for name in given.keys() - {"loc"}:
                scaling = scales ** (-1 if name == "precision_matrix" else 1)
                given[name] *= {"cov_diag": scaling**2}.get(name, scaling[:, None]) * (
                    scaling if "matrix" in name else 1
                )
        elif kind == "large factor":
            given["cov_factor"] *= 300
        elif kind == "parallel columns":
            given["cov_factor"] = 30 * given["cov_factor"][:, :1] + given["cov_factor"] / 1000
        else:
            given["cov_diag"][[1, 4][: len(kind)]] = np.maximum(kind, tiniest)
        return {name: array.astype(dtype) for name, array in given.items()}

    @staticmethod
    def assert_within(got, want, bound, scale=1.0):
        want = np.asarray(want, float) * scale
        assert np.abs(got * scale - want).max() <= bound * max(1, np.abs(want).max())

    @pytest.mark.parametrize("kind", [*FORMS, *LOW_RANK], ids=str)
    @both_ways
    def test_values(self, device, dtype, kind, rng):
        given = self.hard(rng, kind, dtype)
        x = build(**given).sample(rng=0)
        other = given | {"loc": x} | {k: given[k] * dtype.type(1.25) for k in given.keys() - {"loc"}}
        with reference.precisely:
            bound = 4 * 6 * np.finfo(dtype).eps * reference.correlation_condition(given)
            wanted = reference.exact_log_prob(x, **given), reference.exact_kl(**pair(other, given))
            precision = (reference.exact_covariance(given) ** -1).tolist()
        self.assert_within(
            device.call(lambda x, **given: build(**given).log_prob(x), x, **given), wanted[0], bound
        )
        self.assert_within(device.call(reference.divergence, **pair(other, given)), wanted[1], bound)
        stddev = np.sqrt(reference.covariance(given).diagonal())
        got = device.call(lambda **given: build(**given).precision_matrix, **given)
        self.assert_within(got, precision, bound, np.outer(stddev, stddev))

    @pytest.mark.parametrize("kind", LOW_RANK, ids=str)
    @pytest.mark.slow_if_emulated
    def test_low_rank_gradients(self, device, dtype, kind, rng):
        given, other = self.hard(rng, kind, dtype), random_parameters(rng, "low_rank", 6, dtype=dtype, rank=1)
        x = build(**given).sample(rng=0)
        cases = [
            (
                at_log_prob,
                given | {"value": x},
                lambda value, **given: reference.exact_log_prob(value, **given),
            ),
            (at_kl, pair(other, given), reference.exact_kl),
            (at_kl, pair(given, other), reference.exact_kl),
        ]
        with reference.precisely:
            bound = 4 * 6 * np.finfo(dtype).eps * max(map(reference.correlation_condition, (given, other)))
            for linearize, point, exact in cases:
                gradients = device.linearized(linearize, tuple(point), (), **point).vjp()
                for name, got in zip(point, gradients, strict=True):
                    self.assert_within(got, reference.exact_gradient(exact, point, name), bound)
