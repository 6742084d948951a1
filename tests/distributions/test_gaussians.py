"""The Gaussians' values, properties and checks."""

import copy
import itertools
import pickle
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from numpy import inf, nan

import numkern as nk
from numkern._dispatch.plans.matrices import run
from numkern._distributions.factors import capacitance, cholesky, low_rank_cholesky
from numkern._distributions.singular.stored import as_stored
from numkern._formulas.gaussians import dense, low_rank

from ..kit import gaussians as reference
from ..kit.accuracy import assert_close
from ..kit.devices import Gpu
from ..kit.gaussians import FORMS, MATRIX_PROPERTIES, build, divergence, pair, random_parameters

each_form = pytest.mark.parametrize("form", FORMS)
both_ways = pytest.mark.usefixtures("linear_algebra")


def log_prob(x, **given):
    return build(**given).log_prob(x)


@each_form
def test_log_prob_and_entropy_match_scipy(device, dtype, form, rng):
    given, x = random_parameters(rng, form, 5, dtype=dtype), rng.standard_normal((21, 5)).astype(dtype)
    peer = scipy.stats.multivariate_normal(given["loc"], reference.covariance(given))
    got = device.call(log_prob, x, **given)
    assert got.dtype == dtype
    assert_close(got, peer.logpdf(x))
    assert_close(device.call(lambda **given: build(**given).entropy(), **given), peer.entropy())


# Points in the lanes, matrices in the lanes, neither, and partial groups.
@both_ways
@pytest.mark.parametrize(
    ("d", "batch", "loc_batch", "points"),
    [
        (1, (), (), (3,)),
        (2, (37,), (37,), (37,)),
        (3, (4,), (4,), (50, 1)),
        (4, (3, 1), (5,), (2, 1, 1)),
        (7, (1, 17), (2, 1), (3, 1, 17)),
        (9, (), (20,), ()),
        (33, (9,), (9,), (9,)),
        (70, (2,), (), (11, 1)),
    ],
)
@pytest.mark.parametrize("form", ["covariance_matrix", "low_rank"])
def test_batches_broadcast(device, dtype, form, d, batch, loc_batch, points, rng):
    given = random_parameters(rng, form, d, batch, loc_batch, dtype, rank=1 + d // 5)
    x = rng.standard_normal((*points, d)).astype(dtype)
    assert_close(device.call(log_prob, x, **given), reference.log_prob(given, x), 16 + 2 * d)


@each_form
@both_ways
def test_properties(device, form, rng):
    d = 4
    given = random_parameters(rng, form, d, (2,), (3, 1))
    matrix = np.broadcast_to(reference.covariance(given), (3, 2, d, d))
    loc, variance = np.broadcast_to(given["loc"], (3, 2, d)), matrix.diagonal(0, -2, -1)
    wanted = {"mean": loc, "mode": loc, "variance": variance, "stddev": np.sqrt(variance)}
    wanted |= dict(
        zip(MATRIX_PROPERTIES, (matrix, np.linalg.inv(matrix), np.linalg.cholesky(matrix)), strict=True)
    )
    got = device.call(lambda **given: tuple(getattr(build(**given), name) for name in wanted), **given)
    for each, want in zip(got, wanted.values(), strict=True):
        assert_close(each, want, 32 * d)
    assert all(np.array_equal(each, each.mT) for each in got[4:6])
    assert not np.triu(got[6], 1).any()
    for name, array in given.items():
        kept = device.call(lambda name=name, **given: getattr(build(**given), name), **given)
        np.testing.assert_array_equal(
            kept, np.broadcast_to(array, (3, 2, *array.shape[2 if name == "loc" else 1 :]))
        )


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["scale_tril", "low_rank"], repeat=2)))
@both_ways
def test_kl_of_each_pair(device, dtype, first, second, rng):
    d = 6
    p = random_parameters(rng, first, d, (3, 1), (2, 1, 1), dtype, rank=2)
    q = random_parameters(rng, second, d, (4,), (), dtype, rank=14)
    got = device.call(divergence, **pair(p, q))
    assert got.dtype == dtype
    assert_close(got, reference.kl(p, q), 8 * d)


@each_form
def test_kl_with_itself_is_zero_and_never_negative(device, dtype, form, rng):
    p = random_parameters(rng, form, 6, (40,), dtype=dtype)
    got = device.call(divergence, **pair(p, p))
    assert np.all((got >= 0) & (got <= 40 * np.finfo(dtype).eps))


@each_form
def test_samples_have_the_right_moments(device, form, rng):
    given, count = random_parameters(rng, form, 3, (2,)), 20_000
    draws = device.call(lambda **given: build(**given).rsample((count,), rng=1), **given)
    assert draws.shape == (count, 2, 3)
    whitened = np.linalg.solve(
        np.linalg.cholesky(reference.covariance(given)), (draws - given["loc"])[..., None]
    )
    assert np.abs(whitened.mean(0)).max() < 4 / np.sqrt(count)
    assert np.abs((whitened @ whitened.mT).mean(0) - np.eye(3)).max() < 6 / np.sqrt(count)


@both_ways
def test_noise_gives_the_documented_draw(device, rng):
    d = 6

    def draw(noise, **given):
        return build(**given).sample((5,), noise=noise)

    full, noise = random_parameters(rng, "scale_tril", d, (2,)), rng.standard_normal((5, 2, 3 + d))
    want = full["loc"] + (full["scale_tril"] @ noise[..., 3:, None])[..., 0]
    assert_close(device.call(draw, noise[..., 3:], **full), want)
    low = random_parameters(rng, "low_rank", d, (2,))
    want = (
        low["loc"]
        + (low["cov_factor"] @ noise[..., :3, None])[..., 0]
        + np.sqrt(low["cov_diag"]) * noise[..., 3:]
    )
    assert_close(device.call(draw, noise, **low), want)


def test_seeds_repeat_and_expanded_members_draw_apart():
    p = nk.MultivariateNormal([0.0, 0], np.eye(2)).expand((3,))
    first = p.sample(rng=7)
    np.testing.assert_array_equal(first, p.rsample(rng=np.random.default_rng(7)))
    assert len(np.unique(first)) == 6
    assert not np.array_equal(p.sample(), p.sample())


@each_form
@both_ways
def test_infinite_and_nan_points(device, dtype, form, rng):
    d = 5
    given, x = random_parameters(rng, form, d, dtype=dtype), np.zeros((6, d), dtype)
    x[1, 0], x[2, :], x[3, -1], x[4, :2], x[5] = inf, -inf, nan, (inf, nan), np.finfo(dtype).max
    got = device.call(log_prob, x, **given)
    assert np.isfinite(got[0])
    np.testing.assert_array_equal(got[1:], [-inf, -inf, nan, nan, -inf])


@each_form
@both_ways
@pytest.mark.parametrize(("d", "batch", "rank"), [(3, (0,), 2), (0, (2,), 2), (3, (2,), 0)])
def test_empty_axes(device, form, d, batch, rank, rng):
    given = random_parameters(rng, form, d, batch, rank=rank)
    x = rng.standard_normal((4, 1, d))
    assert_close(device.call(log_prob, x, **given), reference.log_prob(given, x))
    assert_close(device.call(divergence, **pair(given, given)) + 1, np.ones(batch))
    assert device.call(log_prob, x[:0], **given).shape == (0, *batch)


@pytest.mark.parametrize("form", ["covariance_matrix", "low_rank"])
def test_any_kind_of_array(kind, form, rng):
    given, x = random_parameters(rng, form, 5, (9,)), rng.standard_normal((18, 1, 5))
    p = build(**{name: kind.put(array) for name, array in given.items()})
    assert_close(kind.get(p.log_prob(kind.put(x))), reference.log_prob(given, x))
    assert_close(kind.get(p.covariance_matrix), reference.covariance(given))
    assert_close(
        kind.get(nk.linearize(p.log_prob, kind.put(x), wrt="loc").vjp()),
        nk.linearize(build(**given).log_prob, x, wrt="loc").vjp(),
    )


@pytest.mark.parametrize("points", [1, 5])
def test_low_rank_factors_too_large_for_the_lanes(points, dtype, rng):
    p, q = (random_parameters(rng, "low_rank", 500, (2,), dtype=dtype, rank=70) for _ in range(2))
    x = rng.standard_normal((points, 2, 500)).astype(dtype)
    assert_close(build(**p).log_prob(x), reference.log_prob(p, x), 64)
    assert_close(divergence(**pair(p, q)), reference.kl(p, q), 64)


def test_parameters_from_lists_follow_the_points_and_arrays_do_not():
    gpu, x = Gpu(), np.ones((3, 2))
    listed = nk.MultivariateNormal([0.0, 0], [[1, 0], [0, 1]])
    assert_close(gpu.get(listed.log_prob(gpu.put(x))), listed.log_prob(x))
    there = nk.MultivariateNormal(gpu.put(x), [[1, 0], [0, 1]])
    assert_close(gpu.get(nk.kl_divergence(listed, there)), np.ones(3))
    with pytest.raises(ValueError, match="loc is on GPU 0, but value is on the CPU"):
        there.log_prob(x)
    with pytest.raises(ValueError, match=r"p\.loc is on the CPU, but q\.loc is on GPU 0"):
        nk.kl_divergence(nk.MultivariateNormal(x, np.eye(2)), there)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@each_form
def test_half_precision_is_computed_in_single(half, form, rng):
    given, x = random_parameters(rng, form, 4, dtype=half), rng.standard_normal((9, 4)).astype(half)
    p = build(**given)
    results = p.log_prob(x), p.entropy(), p.sample(), p.scale_tril, nk.kl_divergence(p, p)
    assert {each.dtype for each in results} == {np.dtype(half)}
    assert_close(results[0], reference.log_prob(given, x), 1)


@each_form
def test_wider_points_get_a_wider_factor(form, rng):
    given, x = random_parameters(rng, form, 4, dtype="f4"), rng.standard_normal((9, 4))
    assert_close(log_prob(x, **given), reference.log_prob(given, x))
    assert log_prob(x, **given).dtype == np.float64


def test_a_stored_matrix_still_works_for_wider_points():
    """Rounded to float32 these are indefinite as often as not, and float32's Cholesky cannot tell."""
    roots, indefinite = np.random.default_rng(0).standard_normal((200, 3, 2)), 0
    for matrix in (roots @ roots.mT).astype("f4"):
        try:
            p = as_stored(nk.MultivariateNormal, np.zeros(3, "f4"), matrix)
        except ValueError:
            continue
        if np.linalg.eigvalsh(matrix.astype(float))[0] < 0:
            indefinite += 1
            assert_close(p.log_prob(np.zeros(3, "f4")), p.log_prob(np.zeros(3)))
    assert indefinite


def test_stddev_whose_variance_is_out_of_range():
    scales = np.float32([1e20, 1e-23])
    np.testing.assert_array_equal(
        nk.MultivariateNormal(0 * scales, scale_tril=np.diag(scales)).stddev, scales
    )


def test_integers_become_float64():
    got = nk.MultivariateNormal([1, 2], np.eye(2, dtype=int)).log_prob(np.int8([1, 2]))
    assert type(got) is np.float64
    assert_close(got, -np.log(2 * np.pi))


@each_form
def test_64_dimensions(form, rng):
    given, x = random_parameters(rng, form, 2, (2,)), rng.standard_normal((3, 1, 2))
    p = build(**{name: array.reshape((1,) * 61 + array.shape) for name, array in given.items()})
    assert_close(p.log_prob(x.reshape((1,) * 61 + x.shape)).reshape(3, 2), reference.log_prob(given, x))
    assert nk.kl_divergence(p, p).shape == p.entropy().shape == p.precision_matrix.shape[:-2]


@each_form
def test_bits_do_not_depend_on_threads(form, rng):
    import numba

    given, x = random_parameters(rng, form, 8, (3000,)), rng.standard_normal((3000, 8))
    threaded, threads = log_prob(x, **given), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        np.testing.assert_array_equal(log_prob(x, **given), threaded)
    finally:
        numba.set_num_threads(threads)


class TestSharing:
    @pytest.fixture
    def factored(self, monkeypatch):
        """How many matrices each factorisation was given."""
        counts = []

        def counting(device, kernel, matrices, *others, **options):
            if kernel in (dense.cholesky, low_rank.capacitance, low_rank.triangularise):
                counts.append(matrices[..., 0, 0].size)
            return run(device, kernel, matrices, *others, **options)

        for module in cholesky, capacitance, low_rank_cholesky:
            monkeypatch.setattr(module, "run", counting)
        return counts

    @pytest.mark.parametrize("form", ["covariance_matrix", "precision_matrix", "low_rank"])
    def test_each_matrix_is_factored_once(self, factored, form, rng):
        given = random_parameters(rng, form, 20, (3,), (50, 1), rank=2)
        wide = build(**given).expand((7, 50, 3))
        wide.log_prob(given["loc"]), wide.entropy(), wide.sample(), wide.precision_matrix
        nk.linearize(nk.kl_divergence, wide, wide, wrt=tuple(pair(given, given))).vjp()
        assert factored == [3]

    @each_form
    def test_a_batch_of_a_million_costs_only_its_results(self, form, rng):
        given = random_parameters(rng, form, 32)
        p = build(**given)

        def use(count):
            wide = p.expand((count,))
            assert all(getattr(wide, name).shape == (count, 32, 32) for name in MATRIX_PROPERTIES)
            nk.linearize(wide.entropy, wrt=tuple(given)).vjp()
            nk.linearize(nk.kl_divergence, wide, p, wrt=tuple(pair(given, given))).vjp()
            nk.linearize(wide.log_prob, given["loc"], wrt=tuple(given)).vjp()
            return wide

        use(2)
        assert peak_bytes(lambda: use(10**6)) < 400_000
        assert peak_bytes(lambda: nk.kl_divergence(use(10**6), p)) < 8_400_000

    @each_form
    def test_gradients_build_no_matrix_for_a_point(self, form, rng):
        given, x = random_parameters(rng, form, 40, (2,)), rng.standard_normal((2000, 1, 40))
        p = build(**given)

        def gradients():
            nk.linearize(p.log_prob, x, wrt=tuple(given)).vjp()
            nk.linearize(p.rsample, (2000,), wrt=tuple(given)).vjp()

        gradients()
        assert peak_bytes(gradients) < 6 * 2 * x.nbytes

    @pytest.mark.parametrize("smallest", [1, 1e-30])
    def test_low_rank_never_costs_d_squared(self, smallest, rng):
        given = random_parameters(rng, "low_rank", 4000, rank=2)
        given["cov_diag"][5] = smallest

        def use():
            p = build(**given)
            p.sample(), p.stddev
            nk.linearize(p.log_prob, np.zeros(4000), wrt=tuple(given)).vjp()
            linear = nk.linearize(nk.kl_divergence, p, p, wrt=tuple(pair(given, given)))
            linear.value, linear.vjp()

        use()
        assert peak_bytes(use) < 4000**2 / 4


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class TestImmutability:
    @each_form
    def test_later_changes_do_not_reach_it(self, device, form, rng):
        given = random_parameters(rng, form, 3)
        want = reference.log_prob(given, [0.0, 0, 0])
        p = build(**{name: device.put(array) for name, array in given.items()})
        for array in given.values():
            array[...] = nan
        assert_close(device.get(p.log_prob([0.0, 0, 0])), want)
        assert all(np.isfinite(device.get(getattr(p, name))).all() for name in (*given, *MATRIX_PROPERTIES))

    @each_form
    def test_properties_are_read_only_views(self, form, rng):
        given = random_parameters(rng, form, 3)
        p = build(**given).expand((4,))
        for name in (*given, *MATRIX_PROPERTIES, "variance", "stddev"):
            view = getattr(p, name)
            assert view.strides[0] == 0
            with pytest.raises(ValueError, match="read-only"):
                view[...] = 0
            with pytest.raises(ValueError, match="WRITEABLE"):
                view.setflags(write=True)
        with pytest.raises(AttributeError, match="immutable"):
            p.loc = given["loc"]

    def test_other_kinds_get_copies(self):
        import array_api_strict as xp

        p = nk.MultivariateNormal(xp.zeros(2), scale_tril=xp.eye(2))
        p.loc[0], p.scale_tril[0, 0] = 5.0, 5.0
        assert_close(np.from_dlpack(p.log_prob(xp.zeros(2))), -np.log(2 * np.pi))

    @each_form
    def test_pickles_and_copies(self, device, form, rng):
        given = random_parameters(rng, form, 3, (2,), dtype="f4")
        p = build(**{name: device.put(array) for name, array in given.items()}).expand((5, 2))
        for twin in pickle.loads(pickle.dumps(p)), copy.deepcopy(p):
            assert (type(twin), repr(twin)) == (type(p), repr(p))
            np.testing.assert_array_equal(device.get(twin.sample(rng=0)), device.get(p.sample(rng=0)))
        assert b"numkern._" not in pickle.dumps(p)

    @pytest.mark.parametrize("module", ["numkern", "numkern.autograd", "numkern.dask"])
    @pytest.mark.parametrize(
        ("name", "arguments"),
        [("MultivariateNormal", "(F1\nlNN((F2\nll"), ("LowRankMultivariateNormal", "(F1\nl((F1\nll(F3\nl")],
    )
    def test_the_stored_format_opens(self, module, name, arguments):
        """Written out by hand: the public name, the constructor's arguments, and the batch shape."""
        opened = pickle.loads(f"c{module}\n{name}\n({arguments}tR(dVbatch_shape\n(I4\ntsb.".encode())
        stored = pickle.dumps(opened, protocol=0)
        assert re.findall(rb"numkern.*\n.*", stored) == [f"{module}\n{name}".encode()]
        for p in opened, pickle.loads(stored):
            np.testing.assert_array_equal(p.mean, np.full((4, 1), 1.0), strict=True)
            np.testing.assert_array_equal(p.variance, np.full((4, 1), 4.0), strict=True)


class TestValidation:
    @both_ways
    @pytest.mark.parametrize(
        ("form", "entry", "number", "fault"),
        [
            ("covariance_matrix", (0, 2), nan, "is not finite"),
            ("covariance_matrix", (1, 1), inf, "is not finite"),
            ("covariance_matrix", (2, 2), -1, "is not positive definite"),
            ("covariance_matrix", (0, 0), 0, "is not"),
            ("covariance_matrix", (0, 1), 5, "is not symmetric"),
            ("precision_matrix", (2, 1), -inf, "is not finite"),
            ("precision_matrix", (0, 0), 1e-9, "is not positive definite"),
            ("precision_matrix", (0, 1), 5, "is not symmetric"),
            ("scale_tril", (2, 0), inf, "is not finite"),
            ("scale_tril", (0, 2), 1e-300, "is not lower triangular"),
            ("scale_tril", (1, 1), 0, "does not have a positive diagonal"),
            ("scale_tril", ([0, 1], [0, 1]), -1, "does not have a positive diagonal"),
        ],
    )
    def test_the_first_bad_matrix_is_named(self, device, form, entry, number, fault, rng):
        d = 3
        given = random_parameters(rng, form, d, (3, 3))
        given[form][1, 2][entry] = given[form][2, 0][entry] = number
        with pytest.raises(ValueError, match=rf"{form} at batch index \(1, 2\) {fault}"):
            device.call(build, **given)

    @both_ways
    @pytest.mark.parametrize(
        ("name", "number"),
        [("cov_factor", nan), ("cov_factor", inf), *(("cov_diag", x) for x in (0, -50, inf, nan))],
    )
    def test_the_first_bad_low_rank_parameter_is_named(self, device, name, number, rng):
        given = random_parameters(rng, "low_rank", 5, (9,))
        given[name][[4, 7], 1:3] = number
        with pytest.raises(ValueError, match=rf"{name} at batch index \(4,\) is not"):
            device.call(build, **given)

    @both_ways
    @pytest.mark.parametrize("form", FORMS[:2])
    def test_a_small_asymmetry_passes_and_is_averaged(self, device, dtype, form):
        d, gap = 2, 0.9 * max(np.sqrt(np.finfo(dtype).eps), 1e-5)
        matrix, loc = np.diag(np.geomspace(1e-6, 1e6, d)).astype(dtype), np.zeros(d, dtype)
        matrix[0, -1] = gap
        mean, x = (
            (matrix + matrix.T) / 2,
            dtype.type([1e-3, 1e3] if form == "covariance_matrix" else [1e3, 1e-3]),
        )
        assert device.call(log_prob, x, loc=loc, **{form: matrix}) == device.call(
            log_prob, x, loc=loc, **{form: mean}
        )
        kept = device.call(lambda **given: getattr(build(**given), form), loc=loc, **{form: matrix})
        np.testing.assert_array_equal(kept, mean)
        matrix[0, -1] *= 1.3
        with pytest.raises(ValueError, match=f"{form} is not symmetric"):
            device.call(build, loc=loc, **{form: matrix})

    @pytest.mark.parametrize(
        ("call", "error", "message"),
        [
            (lambda p: nk.MultivariateNormal([0.0]), ValueError, "exactly one of"),
            (
                lambda p: nk.MultivariateNormal([0.0], [[1]], [[1]]),
                ValueError,
                "covariance_matrix and precision_matrix",
            ),
            (lambda p: nk.MultivariateNormal(0.0, np.eye(2)), ValueError, "d = 1 as in loc"),
            (lambda p: nk.MultivariateNormal([0.0, 0], 1.0), ValueError, r"d = 2 as in loc, not \(\)"),
            (lambda p: nk.MultivariateNormal([0.0], [1]), ValueError, "covariance_matrix must have shape"),
            (lambda p: nk.MultivariateNormal([0.0], np.eye(2)), ValueError, "d = 1 as in loc"),
            (
                lambda p: nk.MultivariateNormal(np.zeros((2, 1)), np.ones((3, 1, 1))),
                ValueError,
                "do not broadcast",
            ),
            (lambda p: nk.MultivariateNormal([1j], [[1]]), TypeError, "loc must be real"),
            (lambda p: nk.MultivariateNormal(None, [[1]]), TypeError, "loc must hold numbers"),
            (
                lambda p: nk.LowRankMultivariateNormal([0.0], [1], [1]),
                ValueError,
                "cov_factor must have shape",
            ),
            (lambda p: nk.LowRankMultivariateNormal([0.0], [[1]], 1), ValueError, "cov_diag must have shape"),
            (lambda p: p.log_prob(0.0), ValueError, r"value must have shape \(\.\.\., 2\)"),
            (lambda p: p.log_prob(np.zeros((3, 1))), ValueError, "value must have shape"),
            (lambda p: p.log_prob(np.zeros((4, 2))), ValueError, r"\(4,\) of value"),
            (lambda p: p.log_prob(["a", "b"]), TypeError, "value must hold numbers"),
            (lambda p: p.expand((4,)), ValueError, "batch_shape"),
            (lambda p: p.expand(()), ValueError, "batch_shape"),
            (lambda p: p.expand((-1,)), ValueError, "batch_shape must not have a negative"),
            (lambda p: p.sample((1.5,)), TypeError, "sample_shape must be"),
            (lambda p: p.sample(rng="seed"), TypeError, "rng must be"),
            (lambda p: p.sample(rng=0, noise=np.zeros((3, 2))), ValueError, "rng or noise"),
            (lambda p: p.sample(noise=np.zeros(2)), ValueError, r"noise must have the shape \(3, 2\)"),
            (lambda p: nk.kl_divergence(p, np.zeros(2)), TypeError, "q must be one of"),
            (lambda p: nk.kl_divergence(p, nk.MultivariateNormal([0.0], [[1]])), ValueError, "event shape"),
            (
                lambda p: nk.kl_divergence(p, nk.MultivariateNormal(np.eye(2), np.eye(2))),
                ValueError,
                "do not broadcast",
            ),
        ],
    )
    def test_bad_arguments_are_named(self, call, error, message):
        with pytest.raises(error, match=message):
            call(nk.MultivariateNormal(np.zeros((3, 2)), np.eye(2)))
