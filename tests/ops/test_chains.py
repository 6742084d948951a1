"""All four ops on chains, with `final`, `lengths`, moves that vary, and bands."""

import itertools

import dask.array as da
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import chi2

import numkern as nk
import numkern.dask
from numkern._op_types.batched.chains import runs

from ..kit.derivatives import check_op
from ..kit.devices import Cpu
from .chain_routes import ROUTES, take_route

NAMES = "emission", "transition", "initial", "final"
OPS = nk.chain_logsumexp, nk.chain_viterbi, nk.chain_sample, nk.chain_filter


def on_routes(*usual):
    """For a test that takes `varying`. Each route compiles kernels of its own, so only some are not slow."""
    cases = [
        pytest.param((route, varying), id=name, marks=() if name in usual else pytest.mark.slow)
        for varying in (False, True)
        for route in ROUTES
        for name in [route + "-varying" * varying]
    ]
    return pytest.mark.parametrize("varying", cases, indirect=True)


@pytest.fixture
def varying(request, monkeypatch):
    """Whether the moves vary in time. It also picks the route."""
    take_route(request.param[0], monkeypatch)
    return request.param[1]


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    take_route(request.param, monkeypatch)


def model(rng, steps, states, varying=False, scale=1.0, forbidden=0.0, batch=()):
    moves = (max(steps - 1, 0),) * varying + (states, states)
    shapes = (*batch, steps, states), moves, (states,), (states,)
    arrays = (np.where(rng.random(shape) < forbidden, -inf, rng.normal(0, scale, shape)) for shape in shapes)
    return dict(zip(NAMES, arrays, strict=True))


def by_step(transition, steps):
    return transition[: steps - 1] if transition.ndim == 3 else np.stack([transition] * steps)[1:]


def every_path(emission, transition, initial, final=0):
    """The paths, of which the first step changes fastest, and their scores."""
    (steps, states), at = emission.shape, np.arange(len(emission))
    paths = np.array(list(itertools.product(range(states), repeat=steps)))[:, ::-1]
    moves = by_step(transition, steps)[at[:-1], paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, initial[paths[:, 0]] + emission[at, paths].sum(1) + moves + (final + np.zeros(states))[
        paths[:, -1]
    ]


def gradients_by_every_path(arrays):
    paths, scores = every_path(**arrays)
    weights = softmax(scores) if scores.max() > -inf else np.zeros(len(scores))
    visits = np.eye(arrays["initial"].size)[paths]
    posterior = np.einsum("p,pti->ti", weights, visits)
    moves = np.einsum("p,pti,ptj->tij", weights, visits[:, :-1], visits[:, 1:])
    return posterior, moves if arrays["transition"].ndim == 3 else moves.sum(0), posterior[0], posterior[-1]


def filter_by_every_path(emission, transition, initial):
    rows = []
    for t in range(len(emission)):
        paths, scores = every_path(emission[: t + 1], transition, initial)
        joint = np.array([logsumexp(scores[paths[:, -1] == j]) for j in range(len(initial))])
        rows.append(joint - logsumexp(joint) if joint.max() > -inf else joint)
    return rows


def without_final(arrays):
    return {name: x for name, x in arrays.items() if name != "final"}


def everything(arrays, device=None, **options):
    """The value, its four gradients, the best path, its score, and the filter."""
    device = device or Cpu()
    linear = device.linearize(nk.chain_logsumexp, **arrays, **options, wrt=NAMES)
    decoded = device.call(nk.chain_viterbi, **arrays, **options)
    return (
        linear.value,
        *linear.vjp(),
        *decoded,
        device.call(nk.chain_filter, **without_final(arrays), **options),
    )


def expected(arrays):
    paths, scores = every_path(**arrays)
    best = paths[scores.argmax()] if scores.max() > -inf else np.full(paths.shape[1], -1)
    filtered = filter_by_every_path(**without_final(arrays))
    return logsumexp(scores), *gradients_by_every_path(arrays), best, scores.max(), filtered


def assert_close(got, want, tolerance=1e-13):
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {number}")


@pytest.mark.parametrize("forbidden", [0, 0.3])
@on_routes(*ROUTES, "small-varying")
def test_against_every_path(varying, forbidden, rng):
    for scale, steps in itertools.product(np.geomspace(0.3, 1000, 6), (1, 2, 5)):
        arrays = model(rng, steps, 3, varying, scale, forbidden)
        assert_close(everything(arrays, time_varying=varying), expected(arrays), 1e-14 * max(scale, 1))


@pytest.mark.parametrize("scale", [1, 300], ids=["scaled", "logs"])
@on_routes("whole", "pieces", "wide", "whole-varying")
def test_steps_past_a_length_are_ignored(varying, scale, rng):
    lengths = np.array([5, 1, 0, 2, 3, 4, 5, 0, 3])
    arrays = model(rng, 5, 3, varying, scale, batch=lengths.shape)
    padded = {name: np.stack([x] * 9) if name != "emission" else x.copy() for name, x in arrays.items()}
    for item, length in enumerate(lengths):
        padded["emission"][item, length:] = nan
        if varying or length < 2:
            padded["transition"][item, max(length - 1, 0) * varying :] = nan
    got = everything(padded, lengths=lengths, time_varying=varying)
    drawn = nk.chain_sample(**padded, lengths=lengths, time_varying=varying, rng=0)
    assert_array_equal(drawn < 0, np.arange(5) >= lengths[:, None])
    for item, length in enumerate(lengths):
        want = [
            np.full(x.shape[1:], fill, float)
            for x, fill in zip(got, (0, 0, 0, 0, 0, -1, 0, -inf), strict=True)
        ]
        if length:
            own = expected(arrays | {"emission": arrays["emission"][item, :length]})
            for whole, part in zip(want, own, strict=True):
                whole[tuple(map(slice, np.shape(part)))] = part
        assert_close([x[item] for x in got], want, 1e-14 * scale)


@pytest.mark.parametrize("time_varying", [False, True])
@pytest.mark.parametrize("states", [1, 2, 3, 4, 5])
def test_one_sequence_of_few_states(states, time_varying, rng):
    """It has code of its own, which must give way to the general sweeps as the scores spread."""
    for scale, length in itertools.product(np.geomspace(0.3, 1000, 12), (1, 2, 40)):
        arrays = model(rng, 41, states, time_varying, scale)
        own = {name: arrays[name][: length - k] for k, name in enumerate(NAMES[: 1 + time_varying])}
        want = textbook(**arrays | own)[:5]
        for name, x in own.items():
            arrays[name][len(x) :] = nan
        linear = nk.linearize(
            nk.chain_logsumexp, **arrays, lengths=length, time_varying=time_varying, wrt=NAMES
        )
        for g in 1, -3, 1e-200:
            got = [x / g for x in linear.vjp(g)]
            for k, x in enumerate(own.values()):
                got[k], padding = np.split(got[k], [len(x)])
                assert not padding.any()
            assert_close((linear.value, *got), want, 1e-13 * max(scale, 1))


@pytest.mark.parametrize("time_varying", [False, True])
def test_repeated_calls_go_on_from_their_own_forward_sweep(time_varying, rng):
    for scale, value_first in itertools.product((1, 1, 900, 1, 900), (True, False)):
        arrays = model(rng, 9, 3, time_varying, scale)
        linear, want = (
            nk.linearize(nk.chain_logsumexp, **arrays, time_varying=time_varying, wrt=NAMES),
            textbook(**arrays),
        )
        if value_first:
            assert_close([linear.value], want[:1])
        for _ in range(2):
            assert_close(linear.vjp(), want[1:5], 1e-13 * scale)


@on_routes("whole", "pieces", "whole-varying")
def test_derivatives(varying, rng):
    arrays = model(rng, 6, 3, varying, batch=(9,))
    arrays["transition"][..., 0, 1] = arrays["final"][2] = -inf
    check_op(Cpu(), nk.chain_logsumexp, arrays, lengths=np.arange(9) % 7, time_varying=varying)


@pytest.mark.parametrize("time_varying", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_runs(time_varying, rng, monkeypatch):
    monkeypatch.setattr(runs, "_SPARE_WORK", 0)
    lengths = [3, 0, 1, 5, 2, 5]
    arrays, groups = model(rng, 16, 3, time_varying), nk.Groups.from_lengths(lengths)
    options, want = {"groups": groups, "time_varying": time_varying}, []
    if time_varying:
        arrays["transition"][[2, 3, 8, 10]] = nan  # they lead out of a run
    for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
        own = {name: arrays[name][stop - length : stop] for name in NAMES[: 1 + time_varying]}
        want += [expected(arrays | own)] if length else []
    value, posterior, moves, first, last, path, score, filtered = zip(*want, strict=True)
    moves = (
        np.concatenate([np.pad(x, ((0, 1), (0, 0), (0, 0))) for x in moves])[:-1]
        if time_varying
        else sum(moves)
    )
    value, score = (np.insert(x, 1, 0) for x in (value, score))
    posterior, path, filtered = map(np.concatenate, (posterior, path, filtered))
    want = value, posterior, moves, sum(first), sum(last), path, score, filtered
    assert_close(everything(arrays, **options), want)
    sharp = {name: 1e6 * x for name, x in arrays.items()}
    assert_array_equal(
        nk.chain_sample(**sharp, sample_shape=(2, 3), **options, rng=0), np.tile(path, (2, 3, 1))
    )
    arrays["transition"] = np.nan_to_num(arrays["transition"])
    check_op(Cpu(), nk.chain_logsumexp, arrays, **options)


def textbook(emission, transition, initial, final):
    """What `everything` gives, by dense sweeps in logs."""
    moves, alpha, beta = by_step(transition, len(emission)), emission.copy(), np.zeros_like(emission)
    alpha[0] += initial
    best, beta[-1] = alpha.copy(), final
    for t in range(1, len(alpha)):
        alpha[t] += logsumexp(alpha[t - 1, :, None] + moves[t - 1], 0)
        best[t] += (best[t - 1, :, None] + moves[t - 1]).max(0)
        beta[-1 - t] = logsumexp(moves[-t] + emission[-t] + beta[-t], 1)
    value, path = logsumexp(alpha[-1] + final), [(best[-1] + final).argmax()]
    for t in reversed(range(len(moves))):
        path.insert(0, (best[t] + moves[t, :, path[0]]).argmax())
    posterior = np.exp(alpha + beta - value)
    pairs = np.exp(alpha[:-1, :, None] + moves + (emission + beta)[1:, None] - value)
    gradients = posterior, pairs if transition.ndim == 3 else pairs.sum(0), posterior[0], posterior[-1]
    return value, *gradients, path, (best[-1] + final).max(), alpha - logsumexp(alpha, 1, keepdims=True)


def banded(rng, steps, states, back, ahead, **options):
    arrays, leap = model(rng, steps, states, **options), -np.subtract.outer(*[np.arange(states)] * 2)
    arrays["transition"][..., (leap < -back) | (leap > ahead)] = -inf
    return arrays


@pytest.mark.parametrize(("back", "ahead"), [(0, 0), (0, 2), (9, 1), (1, 20)])
@pytest.mark.parametrize("scale", [1, 300], ids=["scaled", "logs"])
@on_routes(*ROUTES, "small-varying")
def test_bands(varying, back, ahead, scale, rng):
    arrays = banded(rng, 7, 21, back, ahead, varying=varying, scale=scale)
    assert_close(everything(arrays, time_varying=varying), textbook(**arrays), 1e-13 * scale)


@on_routes("small", "wide")
def test_derivatives_in_a_band(varying, rng):
    check_op(Cpu(), nk.chain_logsumexp, banded(rng, 4, 11, 1, 2, varying=varying), time_varying=varying)


@pytest.mark.parametrize("time_varying", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_long_sequences_end_anywhere_in_their_pieces(time_varying, rng):
    """The pieces are long enough for their tails to run only once."""
    arrays = model(rng, 6000, 2, time_varying, 0.3)
    for length in 1, 150, 151, 2020, 2100, 6000:
        own = {name: arrays[name][: length - k] for k, name in enumerate(NAMES[: 1 + time_varying])}
        got, want = everything(arrays, lengths=length, time_varying=time_varying), textbook(**arrays | own)
        assert_close([x[tuple(map(slice, np.shape(y)))] for x, y in zip(got, want, strict=True)], want, 1e-9)
        assert not got[1][length:].any()


def test_counts_of_a_narrow_band_among_many_states(rng):
    arrays = banded(rng, 5, 203, 3, 7)
    assert_close(everything(arrays), textbook(**arrays), 1e-12)


@pytest.mark.slow
def test_items_of_a_batch_have_bands_of_their_own(route, rng):
    items = [banded(rng, 6, 7, k % 3, k // 3) for k in range(9)]
    got = everything({name: np.stack([each[name] for each in items]) for name in NAMES})
    for k, arrays in enumerate(items):
        assert_close([x[k] for x in got], textbook(**arrays))


@on_routes("whole")
def test_on_both_devices(device, varying, rng):
    """The second sequence needs logs."""
    arrays = banded(rng, 4, 6, 1, 2, varying=varying, batch=(2,))
    arrays["emission"][1] *= 500
    lengths = np.array([[4], [3]])
    options = {"lengths": lengths, "time_varying": varying}
    got = everything(arrays, device, **options)
    assert_close(got, everything(arrays, **options), 1e-12)
    want = textbook(**arrays | {"emission": arrays["emission"][1]})
    assert_close([got[k][0, 1] for k in (0, 5, 6, 7)], [want[k] for k in (0, 5, 6, 7)], 1e-12)
    drawn = device.call(nk.chain_sample, **arrays, sample_shape=3, **options, rng=0)
    assert_array_equal(drawn, nk.chain_sample(**arrays, sample_shape=3, **options, rng=0))
    if varying:
        check_op(device, nk.chain_logsumexp, arrays | {"emission": arrays["emission"][0]}, **options)


def test_a_tie_goes_to_the_lowest_state_from_the_last_step_back(route, rng):
    for _ in range(30):
        arrays = {name: np.round(x) for name, x in model(rng, 5, 3, scale=0.6, forbidden=0.1).items()}
        assert_close(nk.chain_viterbi(**arrays), expected(arrays)[5:7], 0)


def test_viterbi_against_hmmlearn(rng):
    hmm = pytest.importorskip("hmmlearn.hmm")
    peer, lengths, points = hmm.GaussianHMM(10), [3000, 1, 50], rng.normal(size=(3051, 1))
    peer.startprob_, peer.transmat_ = rng.dirichlet(np.ones(10)), rng.dirichlet(np.ones(10), 10)
    peer.means_, peer.covars_ = rng.normal(size=(10, 1)), np.ones((10, 1))
    emission = -0.5 * ((points - peer.means_.T) ** 2 + np.log(2 * np.pi))
    groups = nk.Groups.from_lengths(lengths)
    path, score = nk.chain_viterbi(emission, np.log(peer.transmat_), np.log(peer.startprob_), groups=groups)
    assert_close((score.sum(), path), peer.decode(points, lengths), 1e-12)


@pytest.mark.parametrize("states", [2, 9])
def test_long_float32_chain_chooses_as_well_at_its_end(states, rng):
    emission = (-50 + 0.001 * rng.random((100_000, states))).astype("f4")
    path, score = nk.chain_viterbi(emission, np.zeros((states, states), "f4"))
    assert_array_equal(path, emission.argmax(1), strict=True)
    assert_allclose(score, emission.max(1).sum(dtype=float), 1e-7)


@on_routes("whole", "pieces")
def test_samples_by_their_frequencies(varying, rng):
    arrays, count = model(rng, 4, 3, varying, 0.5), 20_000
    arrays["transition"][..., 0, 2] = arrays["final"][1] = -inf
    drawn = nk.chain_sample(**arrays, sample_shape=count, time_varying=varying, rng=rng)
    seen, due = np.bincount(drawn @ 3 ** np.arange(4), minlength=81), count * softmax(every_path(**arrays)[1])
    assert not seen[due == 0].any()
    assert ((seen - due)[due > 0] ** 2 / due[due > 0]).sum() < chi2.isf(1e-6, (due > 0).sum() - 1)


def test_seeds_and_sample_shapes(rng):
    arrays = model(rng, 30, 3, batch=(2,))
    first, again, other = (nk.chain_sample(**arrays, sample_shape=(4, 1), rng=seed) for seed in (1, 1, 2))
    assert (first.shape, first.dtype) == ((4, 1, 2, 30), np.int64)
    assert (first == again).all()
    assert (first != other).any()
    assert len({nk.chain_sample(**arrays, rng=each).tobytes() for each in (None, rng) for _ in range(4)}) == 8
    assert nk.chain_sample(**arrays, sample_shape=0).shape == (0, 2, 30)
    with pytest.raises(MemoryError):
        nk.chain_sample(**arrays, sample_shape=10**15)
    with pytest.raises(ValueError, match="sample_shape"):
        nk.chain_sample(**arrays, sample_shape=-1)
    with pytest.raises(TypeError, match="rng"):
        nk.chain_sample(**arrays, rng="seed")


def test_special_values(route):
    emission, stay = np.zeros((5, 4, 2)), np.array([[0, -inf], [-inf, 0]])
    emission[0, 1, 0] = emission[0, 3, 1] = -inf  # no path
    emission[1, 0, 0], emission[1, 2, 0] = nan, -inf  # NaN on a dropped path
    emission[2, 0, 0], emission[2, 2, 0] = inf, -inf
    emission[3, 2, 0], emission[4, 1, 1] = inf, nan
    want = np.repeat([[-1], [1], [1], [0], [-1]], 4, 1)
    assert_close(nk.chain_viterbi(emission, stay), (want, [-inf, 0, 0, inf, nan]), 0)
    assert_array_equal(nk.chain_sample(emission, stay, rng=0), want)
    last = [[-inf, -inf], [-inf, 0], [-inf, 0], [0, -inf], [nan, nan]]
    assert_array_equal(nk.chain_filter(emission, stay)[:, -1], last)
    spoilt, starts = np.array([[0, -inf], [nan, 0]]), np.array([[0, -inf], [0, 0]])
    assert_close(nk.chain_viterbi(np.zeros((2, 2, 2)), spoilt, starts), ([[0, 0], [-1, -1]], [0, nan]), 0)


def test_huge_scores_and_masks(route):
    huge = np.finfo(float).max
    emission = np.array([[huge, huge / 2], [huge / 2, huge], [-huge, -huge], [-huge, -huge], [4, 5]])
    assert_close(nk.chain_viterbi(emission, np.zeros((2, 2))), ([0, 1, 0, 0, 1], 5), 0)
    assert nk.chain_logsumexp(emission[:, :1] * [[1], [2], [1], [1], [1]], np.zeros((1, 1))) == 4
    masked = np.array([[0, 0.5], [-1e30, -1e30], [-huge, -huge]])
    assert_array_equal(nk.chain_viterbi(masked, np.eye(2))[0], [1, 1, 1])


def test_filter_keeps_the_digits_of_a_state_far_behind_and_of_the_leader(route):
    got = nk.chain_filter([[0, -40.0], [0, -900], [-2000, 0]], [[0, -inf], [-inf, 0]])
    assert_allclose(got, [[-np.exp(-40), -40], [0, -940], [-1060, 0]], 1e-14)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("shape", "total"), [((0, 2), 0), ((3, 0), -inf), ((0, 3, 2), 0)])
def test_nothing_to_choose_from(shape, total, grouped):
    arrays = np.zeros(shape), np.zeros(shape[-1:] * 2)
    options = {"groups": nk.Groups.from_lengths([shape[-2]])} if grouped else {}
    path, score = nk.chain_viterbi(*arrays, **options)
    for each in score, nk.chain_logsumexp(*arrays, **options):
        assert_array_equal(each, np.full(shape[:-2] + (1,) * grouped, total, float), strict=True)
    for each in path, nk.chain_sample(*arrays, **options):
        assert_array_equal(each, np.full(shape[:-1], -1), strict=True)
    assert nk.chain_filter(*arrays, **options).shape == shape
    gradients = nk.linearize(nk.chain_logsumexp, *arrays, **options, wrt=NAMES[:2]).vjp()
    assert_close(gradients, arrays, 0)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("steps", [4, 4000])
def test_bad_arguments(op, steps):
    emission, transition = np.zeros((2, steps, 3)), np.zeros((3, 3))
    for bad in -1, steps + 1:
        with pytest.raises(
            ValueError, match=rf"lengths must be from 0 to .* {steps}, at batch index \(.*1,?\)"
        ):
            op(emission, transition, lengths=[2, bad])
    for error, message, options in [
        (TypeError, "lengths must hold integers", {"lengths": [1.0, 2.0]}),
        (ValueError, "lengths has shape", {"lengths": [1, 2, 3]}),
        (ValueError, "lengths cannot be used with groups", {"lengths": 1, "groups": [0] * steps}),
        (ValueError, "transition must end in", {"time_varying": True}),
        ((TypeError, ValueError), "time_varying", {"time_varying": "transition"}),
    ]:
        with pytest.raises(error, match=message):
            op(emission, transition, **options)
    with pytest.raises(ValueError, match=rf"transition must end in \({steps - 1}, 3, 3\)"):
        op(emission, np.zeros((steps, 3, 3)), time_varying=True)
    if op is not nk.chain_logsumexp:
        with pytest.raises(NotImplementedError, match="no derivatives"):
            nk.linearize(op, emission, transition)


def test_dask(rng):
    arrays, options = model(rng, 5, 3, batch=(4,)), {"lengths": np.array([5, 0, 2, 3])}
    lazy = arrays | {"emission": da.from_array(arrays["emission"], 2)}
    path, score = nk.chain_viterbi(**arrays, **options)
    assert_close(da.compute(*numkern.dask.chain_viterbi(**lazy, **options)), (path, score))
    filtered = numkern.dask.chain_filter(**without_final(lazy), **options)
    assert_allclose(filtered.compute(), nk.chain_filter(**without_final(arrays), **options))
    sharp = {name: 1e6 * x for name, x in lazy.items()}
    drawn = numkern.dask.chain_sample(**sharp, sample_shape=3, **options, rng=0)
    assert_array_equal(drawn.compute(), np.stack([path] * 3), strict=True)
    even = numkern.dask.chain_sample(
        da.zeros((2, 64, 2), chunks=(1, -1, -1)), np.zeros((2, 2)), rng=0
    ).compute()
    assert (even[0] != even[1]).any()


@pytest.mark.slow
@pytest.mark.parametrize("time_varying", [False, True])
@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (1, 2)])
def test_no_moves_on_both_devices(device, shape, time_varying):
    arrays = model(np.random.default_rng(0), *shape, time_varying)
    got = everything(arrays, device, time_varying=time_varying)
    assert_close(
        got[:1],
        [
            np.logaddexp.reduce(arrays["emission"] + arrays["initial"] + arrays["final"], None)
            if shape[0]
            else 0
        ],
    )
    assert_close(got, everything(arrays, time_varying=time_varying))
