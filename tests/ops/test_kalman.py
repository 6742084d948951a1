"""kalman_log_prob, kalman_filter and kalman_smooth."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy import inf, nan
from scipy.linalg import solve_discrete_lyapunov
from scipy.stats import norm

import numkern as nk
import numkern.dask
from numkern._op_types.op import OPS

from ..kit.devices import Cpu, Gpu
from ..kit.state_space import (
    MAY_VARY,
    OWN_AXES,
    arma_model,
    covariance,
    exact_results,
    exact_slopes,
    random_model,
    structural_model,
)

CPU, NAMES, slow = Cpu(), tuple(OWN_AXES), pytest.mark.slow
LEVEL = {
    "transition": 1.0,
    "transition_cov": 1.0,
    "observation": 1.0,
    "observation_cov": 1.0,
    "initial_mean": 0.0,
    "initial_cov": 1.0,
}
MODELS = {
    "one state": lambda rng: random_model(rng, 8, 1, 1),
    "five states": lambda rng: random_model(rng, 7, 5, 3),
    "many measurements": lambda rng: random_model(rng, 5, 2, 6),
    "independent errors": lambda rng: (
        random_model(rng, 6, 2, 5) | {"observation_cov": np.diag([1, 2, 0, 3, 4.0])}
    ),
    "structural": lambda rng: structural_model(rng, 14, 4),
    "arma": lambda rng: arma_model(rng, 12),
    "all singular": lambda rng: (
        random_model(rng, 6, 4, 3)
        | {name: covariance(rng, size, 2) for name, size in zip(NAMES[2::2], (4, 3, 4), strict=False)}
    ),
    "known start": lambda rng: random_model(rng, 6, 3, 1) | {"initial_cov": np.zeros((3, 3))},
    "one step": lambda rng: random_model(rng, 1, 2, 4),
}


def assert_near(got, want, tolerance):
    """Relative to the largest entry."""
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=0))


def assert_state(got, want, tolerance):
    """Each entry is measured in its own standard deviations, so a vague coordinate hides nothing."""
    (mean, cov), (exact_mean, exact_cov) = got, want
    deviations = np.sqrt(np.abs(np.einsum("...ii->...i", exact_cov))) + 1e-3
    assert np.all(abs(mean - exact_mean) <= tolerance * (abs(exact_mean) + deviations))
    scales = deviations[..., None] * deviations[..., None, :]
    assert np.all(abs(cov - exact_cov) <= tolerance * scales)
    np.testing.assert_array_equal(cov, cov.swapaxes(-1, -2))
    assert np.linalg.eigvalsh(cov / scales).min() >= -10 * np.finfo(cov.dtype).eps


def check_values(device, model, tolerance, **options):
    log_prob, *states = exact_results(model)
    got = device.call(nk.kalman_log_prob, **model, **options)
    np.testing.assert_allclose(got, log_prob, tolerance, tolerance)
    assert got.dtype == model["y"].dtype
    assert_state(device.call(nk.kalman_filter, **model, **options), states[:2], tolerance)
    assert_state(device.call(nk.kalman_smooth, **model, **options), states[2:], tolerance)


def check_slopes(device, model, rng, tolerance, names=NAMES, **options):
    g = rng.standard_normal(len(model["y"]))
    gradients = device.linearize(nk.kalman_log_prob, **model, **options, wrt=names).vjp(g)
    for name, gradient in zip(names, gradients, strict=True):
        v = rng.standard_normal(model[name].shape)
        slopes = exact_slopes(model, name, v)
        alone = device.linearize(nk.kalman_log_prob, **model, **options, wrt=name)
        size = max(
            np.abs(slopes).max(), 1
        )  # a vague level takes up all of an offset, which leaves slopes of 0
        np.testing.assert_allclose(alone.jvp(v), slopes, 0, tolerance * size, err_msg=name)
        assert abs(np.sum(gradient * v) - g @ slopes) <= tolerance * size * np.abs(g).sum(), name
        np.testing.assert_array_equal(alone.vjp(g), gradient)
        if name.endswith("cov"):
            np.testing.assert_array_equal(gradient, gradient.swapaxes(-1, -2))


@pytest.mark.parametrize("name", MODELS)
def test_against_high_precision(name, rng):
    model = MODELS[name](rng)
    check_values(CPU, model, 1e-12)
    check_slopes(CPU, model, rng, 1e-11)


def test_likelihood_on_a_gpu(rng):
    model = MODELS["all singular"](rng)
    assert_near(Gpu().call(nk.kalman_log_prob, **model), exact_results(model)[0], 1e-12)
    with pytest.raises(ValueError, match="initial_cov is not positive semidefinite"):
        Gpu().call(nk.kalman_log_prob, **model | {"initial_cov": 2 - np.eye(4)})


@slow
@pytest.mark.parametrize("varying", [(), MAY_VARY], ids=["fixed", "varying"])
def test_everything_on_a_gpu(varying, rng):
    model = random_model(rng, 6, 3, 3, varying)
    check_values(Gpu(), model, 1e-12, time_varying=varying)
    check_slopes(Gpu(), model, rng, 1e-11, time_varying=varying)


def test_all_vary_with_time(rng):
    model = random_model(rng, 6, 3, 3, MAY_VARY)
    for noise in model["observation_cov"], model["observation_cov"] * np.eye(3):
        model["observation_cov"] = noise
        assert_near(nk.kalman_log_prob(**model, time_varying=MAY_VARY), exact_results(model)[0], 1e-13)
        check_slopes(CPU, model, rng, 1e-11, time_varying=MAY_VARY)
    model["transition_cov"][3, 1, 1] = -1
    with pytest.raises(ValueError, match=r"transition_cov has a negative variance at step 3$"):
        nk.kalman_log_prob(**model, time_varying=MAY_VARY)


@slow
@pytest.mark.parametrize("name", MAY_VARY)
def test_one_varies_with_time(name, rng):
    model = random_model(rng, 6, 3, 2, (name,))
    check_values(CPU, model, 1e-12, time_varying=name)
    check_slopes(CPU, model, rng, 1e-11, time_varying=name)


def test_a_varying_array_may_leave_out_axes_of_length_one(rng):
    model = random_model(rng, 6, 3, 1, MAY_VARY)
    short = {name: x.squeeze() for name, x in model.items()}
    np.testing.assert_array_equal(
        *(nk.kalman_log_prob(**each, time_varying=MAY_VARY) for each in (short, model))
    )


VAGUE = {
    "structural": lambda rng: structural_model(rng, 16, 4),
    "a season not yet seen": lambda rng: (
        structural_model(rng, 12, 4)
        | {"y": np.where(np.arange(12) % 4 == 1, nan, np.arange(12) % 5)[:, None]}
    ),
    "dense": lambda rng: random_model(rng, 10, 4, 2),
    "arma": lambda rng: arma_model(rng, 10),
}


@pytest.mark.parametrize("name", VAGUE)
def test_vague_start(name, rng):
    model = VAGUE[name](rng)
    model["initial_cov"] = 1e12 * np.eye(len(model["initial_mean"]))
    check_values(CPU, model, 1e-8)
    # A variance that stays vague magnifies the rounding of the transition itself, and leaves 4 digits.
    tolerance = 1e-4 if name == "a season not yet seen" else 1e-8
    check_slopes(CPU, model, rng, tolerance, tuple(each for each in NAMES if not each.startswith("initial")))


@slow
@pytest.mark.parametrize("name", VAGUE)
def test_vague_start_in_float32(name, rng):
    model = VAGUE[name](rng)
    model["initial_cov"] = 1e10 * np.eye(len(model["initial_mean"]))
    model = {key: x.astype(np.float32) for key, x in model.items()}
    check_values(CPU, model, 1e-6)
    check_slopes(CPU, model, rng, 1e-4, NAMES[:5])


def test_units_do_not_matter(rng):
    model, units = MODELS["all singular"](rng), 2.0 ** np.array([-200, 0, 150, 30])
    scaled = model | {
        "transition": model["transition"] * units[:, None] / units,
        "observation": model["observation"] / units,
        **{name: model[name] * np.outer(units, units) for name in ("transition_cov", "initial_cov")},
        **{name: model[name] * units for name in ("transition_offset", "initial_mean")},
    }
    assert_near(nk.kalman_log_prob(**scaled), nk.kalman_log_prob(**model), 1e-14)
    assert_near(nk.kalman_smooth(**scaled)[0] / units, nk.kalman_smooth(**model)[0], 1e-14)


def test_long_arma_whose_variances_decay_to_nothing(rng):
    """Once the past errors are known, the prediction's variance is the noise's."""
    model = arma_model(rng, 3000) | {"y": rng.standard_normal((3000, 1))}
    mean, cov = nk.kalman_smooth(**model)
    assert_near(mean[:, 0], model["y"][:, 0] - model["observation_offset"], 1e-14)
    assert np.abs(cov[1000:]).max() < 1e-30
    predicted = mean[1000:-1] @ model["transition"][0] + model["transition_offset"][0]
    want = -((mean[1001:, 0] - predicted) ** 2 + np.log(2 * np.pi)) / 2
    assert_near(nk.kalman_log_prob(**model)[1001:], want, 1e-13)


def test_against_statsmodels(rng):
    api = pytest.importorskip("statsmodels.api")
    y = np.cumsum(rng.standard_normal(200)) + np.tile(rng.standard_normal(5), 40)
    y[rng.random(200) < 0.1] = nan
    peer, variances = (
        api.tsa.UnobservedComponents(y, "local linear trend", seasonal=5),
        [0.3, 0.8, 0.01, 0.05],
    )
    peer.ssm.initialize_known(np.zeros(6), 10 * np.eye(6))
    peer.ssm.tolerance = peer.ssm.loglikelihood_burn = 0
    want, noise = peer.smooth(variances), np.diag([*variances[1:], 0, 0, 0])
    model = y, peer["transition"], noise, peer["design"], variances[0], np.zeros(6), 10 * np.eye(6)
    assert_near(nk.kalman_log_prob(*model), want.llf_obs, 1e-11)
    for op, states in (nk.kalman_filter, "filtered_state"), (nk.kalman_smooth, "smoothed_state"):
        mean, cov = op(*model)
        assert_near(mean.T, getattr(want, states), 1e-11)
        assert_near(cov.T, getattr(want, f"{states}_cov"), 1e-11)
    linear = nk.linearize(nk.kalman_log_prob, *model, wrt=("observation_cov", "transition_cov"))
    directions = np.eye(4)[0], np.eye(4, 6, -1)[..., None] * np.eye(6)
    scores = peer.score_obs(variances)
    assert_near(linear.jvp(directions, stacked=True).T, scores, 1e-8)
    assert_near(np.append(linear.vjp()[0], linear.vjp()[1].diagonal()[:3]), scores.sum(0), 1e-8)


def mixed_batch(rng):
    """Neighbouring lanes differ in their gaps, their ranks and their pivots."""
    models = [random_model(rng, 7, 4, 3) for _ in range(11)]
    models[1], models[4]["observation_cov"] = MODELS["all singular"](rng) | {"y": models[1]["y"]}, np.eye(3)
    models[2]["y"][:], models[3]["transition_cov"][:], models[5]["transition"] = nan, 0, np.eye(4)
    return models, {name: np.stack([model[name] for model in models]) for name in NAMES}


def test_a_batch_is_like_its_series(rng):
    (models, batch), g = mixed_batch(rng), rng.standard_normal((11, 7))
    linear = nk.linearize(nk.kalman_log_prob, **batch, wrt=NAMES)
    together = linear.value, *linear.vjp(g)
    for k, model in enumerate(models):
        alone = nk.linearize(nk.kalman_log_prob, **model, wrt=NAMES)
        for got, want in zip(together, (alone.value, *alone.vjp(g[k])), strict=True):
            assert_near(got[k], want, 1e-12)


@slow
def test_states_and_tangents_of_a_batch(rng):
    models, batch = mixed_batch(rng)

    def results(model):
        linear = nk.linearize(nk.kalman_log_prob, **model, wrt=NAMES)
        moved = linear.jvp(tuple(np.cos(x) for x in model.values()))
        return moved, *nk.kalman_filter(**model), *nk.kalman_smooth(**model)

    together = results(batch)
    for k, model in enumerate(models):
        for got, want in zip(together, results(model), strict=True):
            assert_near(got[k], want, 1e-12)


def test_batches_broadcast(rng):
    model = random_model(rng, 5, 2, 2)
    y, noise = rng.standard_normal((2, 1, 5, 2)), covariance(rng, 2, batch=(2,))
    linear = nk.linearize(
        nk.kalman_log_prob, **model | {"y": y, "transition_cov": noise}, wrt="transition_cov"
    )
    for j in range(2):
        each = [model | {"y": y[i, 0], "transition_cov": noise[j]} for i in range(2)]
        alone = [nk.linearize(nk.kalman_log_prob, **one, wrt="transition_cov") for one in each]
        assert_near(linear.value[:, j], [one.value for one in alone], 1e-14)
        assert_near(linear.vjp()[j], sum(one.vjp() for one in alone), 1e-14)


def test_a_fault_names_its_series_and_spoils_no_other(rng):
    _, batch = mixed_batch(rng)
    want = nk.kalman_log_prob(**batch)
    batch["transition"][6, 0, 1] = nan
    with pytest.raises(ValueError, match=r"^transition is not finite, at batch index \(6,\)"):
        nk.kalman_log_prob(**batch)
    op = OPS["kalman_log_prob"]
    want[6] = nan
    np.testing.assert_array_equal(op.evaluate(op.bind(**batch)._replace(tolerant=True)), want)


def test_missing_values_have_no_derivative(rng):
    model = MODELS["five states"](rng)
    missing, linear = np.isnan(model["y"]), nk.linearize(nk.kalman_log_prob, **model, wrt=NAMES)
    assert linear.value[2] == 0
    assert not linear.vjp()[0][missing].any()
    for got, want in zip(linear.vjp(np.where(missing.all(1), nan, 1)), linear.vjp(), strict=True):
        np.testing.assert_array_equal(got, want)
    assert not nk.linearize(nk.kalman_log_prob, **model).jvp(np.where(missing, nan, 0)).any()


@pytest.mark.parametrize("series", [1, 11])
def test_steps_that_do_not_count_spoil_nothing(series):
    """The padding's variance overflows, and one series has an infinity where the cotangent is 0."""
    y, lengths = np.full((series, 3000, 1), nan), 3 + np.arange(series)
    y[:, :20, 0] = np.where(np.arange(20) < lengths[:, None], np.arange(20), nan)
    g = np.arange(3000) < lengths[:, None]
    model = dict(zip(NAMES[1:], map(np.array, ([[1.5]], [[1]], [[1]], [[1]], [0], [[1]])), strict=False))
    model = {name: np.broadcast_to(x * 1.0, (series, *x.shape)).copy() for name, x in model.items()}
    model |= {"transition_offset": np.zeros((series, 1)), "observation_offset": np.zeros((series, 1))}
    alone = {name: x[0] for name, x in model.items()}
    for got, want in zip(nk.kalman_smooth(y[0], **alone), nk.kalman_smooth(y[0, :3], **alone), strict=True):
        assert_near(got[:3], want, 1e-14)
    y[0, 4], y[0, 5] = inf, 1
    together = nk.linearize(nk.kalman_log_prob, y, **model, wrt=NAMES[1:]).vjp(g)
    for k, length in enumerate(lengths):
        wanted = nk.linearize(nk.kalman_log_prob, y[k, :length], **alone, wrt=NAMES[1:]).vjp()
        for got, want in zip(together, wanted, strict=True):
            assert_near(got[k], want, 1e-12)


def test_infinite_measurement():
    y = [1.0, -inf, nan, 2.0]
    np.testing.assert_array_equal(nk.kalman_log_prob(y, **LEVEL)[1:], [-inf, 0, nan])
    mean, cov = nk.kalman_filter(y, **LEVEL)
    assert_near(mean[0], [0.5], 1e-15)
    assert np.isnan(mean[1:]).all()
    np.testing.assert_array_equal(cov, nk.kalman_filter([1.0, 0.0, nan, 2.0], **LEVEL)[1])


@pytest.mark.parametrize(("steps", "d", "m"), [(0, 2, 1), (3, 2, 0), (3, 0, 1)])
def test_empty_axes(steps, d, m):
    model = np.zeros((steps, m)), np.eye(d), np.eye(d), np.ones((m, d)), np.eye(m), np.zeros(d), np.eye(d)
    assert_near(nk.kalman_log_prob(*model), np.full(steps, -m * np.log(2 * np.pi) / 2), 1e-15)
    assert [x.shape for x in nk.kalman_smooth(*model)] == [(steps, d), (steps, d, d)]
    assert not nk.linearize(nk.kalman_log_prob, *model, wrt="transition").vjp().any()


def test_input_as_users_hold_it():
    want = nk.kalman_log_prob(np.array([[2.0], [nan], [5.0]]), *np.ones((4, 1, 1)), np.zeros(1), np.eye(1))
    for y in [2, nan, 5], pd.Series([2, nan, 5], index=[7, 1, 3]), pd.DataFrame({"a": [2, nan, 5]}):
        np.testing.assert_array_equal(nk.kalman_log_prob(y, 1, 1, 1, 1, 0, 1), want)
    nullable = pd.DataFrame({"a": [2, None, 5], "b": [None, 1, 1]}, dtype="Float64")
    both = 1, 1, [1, 1], np.eye(2), 0, 1
    np.testing.assert_array_equal(
        nk.kalman_log_prob(nullable, *both), nk.kalman_log_prob([[2, nan], [nan, 1], [5, 1]], *both)
    )
    out = np.empty(6)[::2]
    assert nk.kalman_log_prob([2, nan, 5], **LEVEL, out=out) is out
    np.testing.assert_array_equal(out, want)


@pytest.mark.parametrize(
    ("name", "matrix", "message"),
    [
        ("transition_cov", [[1, 0], [0, -1e-300]], "has a negative variance"),
        ("transition_cov", [[1, 0.5], [0.4, 1]], "is not symmetric"),
        ("observation_cov", [[1, 1.000001], [1.000001, 1]], "is not positive semidefinite"),
        ("initial_cov", [[0, 1], [1, 0]], "is not positive semidefinite"),
        ("initial_cov", [[inf, 0], [0, 1]], "is not finite"),
        ("observation", [[1, 0], [nan, 1]], "is not finite"),
        ("initial_mean", [0, inf], "is not finite"),
    ],
)
def test_refused_arrays(name, matrix, message, rng):
    model = random_model(rng, 1, 2, 2) | {name: matrix}
    for op in nk.kalman_log_prob, nk.kalman_filter, nk.kalman_smooth:
        with pytest.raises(ValueError, match=f"^{name} {message}$"):
            op(**model)
    with pytest.raises(ValueError, match=f"^{name} {message}$"):
        nk.linearize(nk.kalman_log_prob, **model).vjp()


@pytest.mark.parametrize("name", ["transition_cov", "observation_cov", "initial_cov"])
def test_a_subnormal_variance_counts_as_0(name):
    got, want = (nk.kalman_log_prob([2, 3, 5], **LEVEL | {name: variance}) for variance in (1e-310, 0.0))
    np.testing.assert_array_equal(got, want)


def test_an_arma_start_from_scipys_solver(rng):
    transition, noise, y = np.eye(10, k=1), np.diag(np.eye(10)[0]), rng.normal(size=3)
    for first, second in rng.uniform(-0.45, 0.45, (40, 2)):
        transition[:2, 0] = first, second
        start = solve_discrete_lyapunov(transition, noise)
        np.fill_diagonal(start, abs(start.diagonal()))
        found = nk.kalman_log_prob(y, transition, noise, noise[0], 0, np.zeros(10), start)
        assert found[2] == pytest.approx(norm.logpdf(y[2], first * y[1] + second * y[0]), rel=1e-12)


@pytest.mark.parametrize(
    "rounded", [[[1, 1e-17], [1e-17, 1e-40]], [[1, 1e-17], [1e-17, 0]], [[1, 0], [1e-30, 1e-20]]]
)
def test_a_covariance_from_a_subtraction_is_accepted(rounded, rng):
    model = random_model(rng, 5, 2, 2)
    got, want = (nk.kalman_log_prob(**model | {"initial_cov": x}) for x in (rounded, np.diag([1.0, 0])))
    assert_near(got, want, 1e-13)


@slow
def test_a_float32_covariance_is_allowed_its_own_rounding(rng):
    model, noise = random_model(rng, 5, 6, 2), covariance(rng, 6, 2)
    got, want = (nk.kalman_log_prob(**model | {"transition_cov": x}) for x in (noise.astype("f4"), noise))
    assert_near(got, want, 1e-5)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("cause", ["repeated row", "repeated step", "shared error", "moved into view"])
def test_singular_prediction(cause, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 2, 4, 2) | {
        "y": np.array([[1, nan], [2, 3.0]]),
        "observation_cov": np.zeros((2, 2)),
    }
    model["initial_cov"] *= 10.0 ** rng.integers(12)
    rows, factor = model["observation"], rng.standard_normal()
    if cause in ("repeated row", "shared error"):
        rows[1] = factor * rows[0]
    if cause == "shared error":
        model["observation_cov"] = np.outer([1, factor], [1, factor])
    if cause == "repeated step":
        model |= {"transition": np.eye(4), "transition_cov": np.zeros((4, 4))}
    if cause == "moved into view":
        rows[1], model["transition"][2] = np.eye(4)[2], rows[0]
        model["transition_cov"] = np.diag([1, 1, 0, 1.0])
    with pytest.raises(ValueError, match=r"^y has a singular predicted covariance at step 1$"):
        nk.kalman_log_prob(**model)


@pytest.mark.parametrize("error", [0, 1e-20])
def test_variances_far_apart_are_not_singular(error):
    """The second row is the first plus a coordinate of tiny variance."""
    start, rows = np.diag([1e30, 1e-10]), [[1, 0], [1, 1]]
    got = nk.kalman_log_prob(np.zeros((1, 2)), np.eye(2), np.eye(2), rows, error * np.eye(2), [0, 0], start)
    assert_near(got, [-np.log(2 * np.pi * 1e10)], 1e-10)
    walk = nk.kalman_log_prob(np.zeros(3), 1.0, 1e-10, 1.0, error, 0.0, 1e30)
    assert_near(walk, -np.log(2 * np.pi * np.array([1e30, 1e-10, 1e-10])) / 2, 1e-10)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"initial_cov": 1e6}, ValueError, r"initial_cov must end in \(3, 3\).*np\.eye"),
        ({"observation": np.ones((3, 3))}, ValueError, r"observation must end in \(2, 3\)"),
        ({"initial_mean": 0.0}, ValueError, r"initial_mean must end in \(3,\)"),
        ({"time_varying": True}, TypeError, "time_varying must be the name"),
        ({"time_varying": "initial_cov"}, ValueError, "but not 'initial_cov'"),
        ({"time_varying": "transition", "transition": np.ones((4, 3, 3))}, ValueError, r"must end in \(3, "),
        ({"time_varying": "observation"}, ValueError, r"observation must end in \(4, 2, 3\)"),
        (
            {"initial_mean": np.ones((2, 3)), "initial_cov": np.ones((4, 3, 3))},
            ValueError,
            "do not broadcast.*time_varying",
        ),
    ],
)
def test_bad_shapes_and_options(change, error, message, rng):
    with pytest.raises(error, match=message):
        nk.kalman_log_prob(**random_model(rng, 4, 3, 2) | change)


def test_dask_names_the_series_in_the_whole_batch():
    noise = np.ones((6, 1, 1))
    noise[4] = -1
    lazy = numkern.dask.kalman_log_prob([2.0, 5.0], 1, da.from_array(noise, 3), 1, 1, 0, 1)
    with pytest.raises(ValueError, match=r"transition_cov .* at batch index \(4,\)"):
        lazy.compute(scheduler="sync")


def test_missing_derivatives_are_refused():
    with pytest.raises(NotImplementedError, match="hvp"):
        nk.linearize(nk.kalman_log_prob, [1.0], **LEVEL).hvp([1.0], [1.0])
    for op in nk.kalman_filter, nk.kalman_smooth:
        with pytest.raises(NotImplementedError, match=op.__name__):
            nk.linearize(op, [1.0], **LEVEL)
