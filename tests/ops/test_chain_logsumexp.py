import itertools

import autograd
import dask.array as da
import mpmath
import numba
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.autograd
import numkern.dask
from numkern._op_types.batched.chains import points, runs, sequences, sweeps

from ..kit.derivatives import check_op
from ..kit.devices import Cpu
from ..kit.reference import wide
from .chain_routes import ROUTES, take_route

NAMES = "emission", "transition", "initial"


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    take_route(request.param, monkeypatch)


def model(rng, steps, states, scale=1.0, batch=()):
    return [rng.normal(0, scale, shape) for shape in [(*batch, steps, states), (states, states), (states,)]]


def results(arrays, device=None, **options):
    linear = (device or nk).linearize(nk.chain_logsumexp, *arrays, wrt=NAMES, **options)
    return linear.value, *linear.vjp()


@mpmath.workdps(60)
def by_every_path(*arrays):
    (steps, states), total = arrays[0].shape, 0
    sums = [np.zeros(x.shape, object) for x in arrays]
    for path in itertools.product(range(states), repeat=steps):
        places = [
            *((0, at) for at in enumerate(path)),
            *((1, at) for at in itertools.pairwise(path)),
            (2, path[0]),
        ]
        scores = [float(arrays[k][at]) for k, at in places]
        if -inf not in scores:
            total += (weight := mpmath.exp(mpmath.fsum(scores)))
            for k, at in places:
                sums[k][at] += weight
    return float(mpmath.log(total)), *((x / (total or 1)).astype(float) for x in sums)


def in_logs(emission, transition, initial):
    """The textbook sweeps, in extended precision."""
    emission, transition = wide(emission), wide(transition)
    total, alpha, beta = np.logaddexp.reduce, emission.copy(), np.zeros_like(emission)
    alpha[0] += initial
    for t in range(1, len(alpha)):
        alpha[t] += total(alpha[t - 1, :, None] + transition)
        beta[-1 - t] = total(transition + emission[-t] + beta[-t], 1)
    value = total(alpha[-1])
    posterior = np.exp(alpha + beta - value)
    counts = np.exp(alpha[:-1, :, None] + transition + (emission + beta)[1:, None] - value).sum(0)
    return value, posterior, counts, posterior[0]


def assert_close(got, want, tolerance):
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours, np.asarray(theirs, float), tolerance, tolerance)


@pytest.mark.parametrize("forbidden", [0, 0.3])
def test_against_every_path_as_the_range_grows(route, forbidden, dtype, rng):
    for scale in np.geomspace(0.3, 1000, 14):
        arrays = [
            np.where(rng.random(x.shape) < forbidden, -inf, x).astype(dtype) for x in model(rng, 5, 3, scale)
        ]
        assert_close(results(arrays), by_every_path(*arrays), 8 * np.finfo(dtype).eps * max(1, scale))


def test_state_that_falls_behind_and_comes_back(route, dtype):
    """In one batch, so that sequences on either side of the switch share a vector."""
    depths = np.geomspace(1, 3000, 100).astype(dtype)
    emission = np.zeros((100, 6, 2), dtype)
    emission[:, :3, 1] = emission[:, 3:, 0] = -depths[:, None]
    arrays = emission, np.array([[0, -inf], [-inf, 0]], dtype), np.log([0.25, 0.75], dtype=dtype)
    value, posterior, counts, _ = results(arrays)
    eps = np.finfo(dtype).eps
    assert_allclose(value, -3 * depths, 4 * eps)
    assert (abs(posterior - [0.25, 0.75]).max((1, 2)) <= 8 * eps * depths).all()
    assert counts[0, 1] == counts[1, 0] == 0


@pytest.mark.parametrize(("steps", "states"), [(1, 1), (1, 4), (700, 2), (701, 5), (80, 37), (9, 64)])
@pytest.mark.parametrize("scale", [1, 40], ids=["scaled", "logs"])
def test_sizes(steps, states, scale, dtype, rng):
    arrays = [x.astype(dtype) for x in model(rng, steps, states, scale)]
    assert_close(results(arrays), in_logs(*arrays), scale * max(20 * np.finfo(dtype).eps, 1e-13))


@pytest.mark.parametrize("way", ["pieces", "whole", "small"])
def test_long_chain_in_float32_keeps_its_accuracy(way, rng, monkeypatch):
    emission, *rest = model(rng, 100_000, 3)
    arrays = [x.astype("f4") for x in (emission - 50, *rest)]
    want = results([x.astype(float) for x in arrays])
    if way != "pieces":
        take_route(way, monkeypatch)
        monkeypatch.setattr(sequences, "_STEPS", 10**6)
    assert_close(results(arrays), want, 1e-6)


@pytest.mark.parametrize("unrolled_steps", [0, 6000], ids=["pieces", "unrolled"])
@pytest.mark.parametrize("stay", [0, 1, 2, 3, 30])
def test_chains_that_forget_their_start_ever_more_slowly(stay, unrolled_steps, rng, monkeypatch):
    monkeypatch.setattr(points, "_UNROLLED_STEPS", unrolled_steps)
    emission, _, initial = model(rng, 6000, 2, 0.3)
    arrays = emission, stay * (np.eye(2) - 1), initial
    assert_close(results(arrays), in_logs(*arrays), 1e-13)
    emission[3100] = -inf
    value, *gradients = results(arrays)
    assert value == -inf
    assert not any(map(np.any, gradients))


def test_against_hmmlearn(rng):
    hmm = pytest.importorskip("hmmlearn.hmm")
    peer, lengths, symbols = hmm.CategoricalHMM(4), [300, 1, 50], rng.integers(6, size=351)
    peer.startprob_, peer.transmat_ = rng.dirichlet(np.ones(4)), rng.dirichlet(np.ones(4), 4)
    peer.emissionprob_ = rng.dirichlet(np.ones(6), 4)
    arrays = map(np.log, (peer.emissionprob_.T[symbols], peer.transmat_, peer.startprob_))
    value, posterior, *_ = results(arrays, groups=nk.Groups.from_lengths(lengths))
    assert_close((value.sum(), posterior), peer.score_samples(symbols[:, None], lengths), 1e-11)


@pytest.mark.parametrize("scale", [1, 300], ids=["scaled", "logs"])
def test_runs_of_any_length(route, scale, rng, monkeypatch):
    monkeypatch.setattr(runs, "_MOST_COUNTS", 20)
    monkeypatch.setattr(runs, "_LEAST_RUNS", 1)
    monkeypatch.setattr(runs, "_SPARE_WORK", 0)
    lengths = [3, 0, 1, 11, 9, 1, 1, 10, 4, 0]
    emission, *rest = model(rng, sum(lengths), 3, scale, (2,))
    emission[1, 5] = nan  # in the run of 11, and in the padding of no other
    emission[0, -1] = -inf
    value, posterior, *_ = results([emission, *rest], groups=np.repeat(np.arange(10), lengths))
    for item, run in itertools.product(range(2), range(9)):
        own = item, slice(sum(lengths[:run]), sum(lengths[: run + 1]))
        want = results([emission[own], *rest])[:2]
        assert_close((value[item, run], posterior[own]), want, 1e-14 * scale)
    assert (np.isnan(value).sum(), value[0, 1], value[0, 8]) == (1, 0, -inf)


def test_derivatives_with_groups(route, rng):
    emission, transition, initial = model(rng, 20, 3)
    transition[0, 1] = emission[2, 2] = -inf
    point = dict(zip(NAMES, (emission, transition, np.stack([initial, -initial])), strict=True))
    check_op(Cpu(), nk.chain_logsumexp, point, groups=nk.Groups.from_lengths([7, 0, 1, 6, 6]))


def test_derivatives_with_broadcast_batches(rng, monkeypatch):
    take_route("whole", monkeypatch)
    point = {"emission": rng.standard_normal((2, 1, 5, 3)), "transition": rng.standard_normal((4, 3, 3))}
    check_op(Cpu(), nk.chain_logsumexp, point)


def test_runs_on_both_devices(device, rng, monkeypatch):
    """One run is long enough to cut, and one needs logs."""
    monkeypatch.setattr(runs, "_SPARE_WORK", 2000)
    arrays, groups = model(rng, 266, 2), nk.Groups.from_lengths([3, 260, 0, 3])
    arrays[0][1, 0], arrays[1][1, 0] = -900, -inf
    parts = [in_logs(part, *arrays[1:]) for part in np.split(arrays[0], [3, 263])]
    values, posteriors, counts, firsts = zip(*parts, strict=True)
    want = np.insert(values, 2, 0), np.concatenate(posteriors), sum(counts), sum(firsts)
    assert_close(results(arrays, device, groups=groups), want, 1e-12)
    check_op(device, nk.chain_logsumexp, dict(zip(NAMES, arrays, strict=True)), groups=groups)


@pytest.mark.parametrize("shared", [True, False], ids=["one transition", "a transition each"])
def test_counts_as_a_product_where_some_sequences_need_logs(device, shared, rng, monkeypatch):
    take_route("whole", monkeypatch)
    monkeypatch.setattr(sweeps, "MANY_STATES", 0)
    emission, transition, initial = model(rng, 4, 3, batch=(5,))
    transition[1:, 0], emission[1, 1, 0], emission[4, 2] = -inf, -900, -inf
    emission[1, 2:, 0] += 450
    given, g = transition if shared else np.stack([transition] * 5), np.array([1, 2, 0, 1e-250, nan])
    got = device.linearize(nk.chain_logsumexp, emission, given, initial, wrt=NAMES[:2]).vjp(g)
    _, posterior, counts, _ = zip(
        *(by_every_path(each, transition, initial) for each in emission), strict=True
    )
    posterior, counts = (np.nan_to_num(g)[:, None, None] * x for x in (posterior, counts))
    assert_allclose(got[0], posterior, 1e-12)
    assert_allclose(got[1], counts.sum(0) if shared else counts, 1e-12)


@pytest.mark.parametrize("states", [19, pytest.param(300, marks=pytest.mark.slow)])
def test_many_states_on_both_devices(device, states, rng, monkeypatch):
    """The second sequence needs logs, since only the first state leads to itself."""
    take_route("whole", monkeypatch)
    emission, transition, initial = model(rng, 3, states, batch=(2,))
    transition[1:, 0], emission[1, 0, 0], emission[1, 2, 0] = -inf, -900, 900
    value, *gradients = zip(*(in_logs(each, transition, initial) for each in emission), strict=True)
    want = value, gradients[0], sum(gradients[1]), sum(gradients[2])
    assert_close(results([emission, transition, initial], device), want, 1e-12)
    check_op(device, nk.chain_logsumexp, {"emission": emission, "transition": transition})


def test_hvp_of_a_long_chain_runs_in_pieces_and_keeps_its_accuracy(rng, monkeypatch):
    """The chain hardly mixes, so a tangent reaches far beyond its own piece."""
    take_route("whole", monkeypatch)
    emission, _, initial = model(rng, 1500, 3, 0.05)
    arrays, v = (emission, 7 * (np.eye(3) - 1), initial), tuple(model(rng, 1500, 3))
    # The textbook sweeps have extended precision, so their central difference is good to about 1e-9.
    ahead, behind = (
        in_logs(*(x + np.longdouble(step) * own for x, own in zip(arrays, v, strict=True)))[1:]
        for step in (1e-6, -1e-6)
    )
    want, steps, run = [(x - y) / 2e-6 for x, y in zip(ahead, behind, strict=True)], [], sweeps.run
    monkeypatch.setattr(
        sweeps, "run", lambda *call, **rest: steps.append(call[2].shape[-2]) or run(*call, **rest)
    )
    assert_close(nk.linearize(nk.chain_logsumexp, *arrays, wrt=NAMES).hvp(1, v), want, 1e-6)
    assert max(steps) < 100


def test_special_values(route):
    emission, stay = np.zeros((5, 4, 2)), np.array([[0, -inf], [-inf, 0]])
    emission[0, 1, 0] = emission[0, 3, 1] = -inf  # no path
    emission[1, 0, 0], emission[1, 2, 0] = nan, -inf  # NaN on a dropped path
    emission[2, 0, 0], emission[2, 2, 0] = inf, -inf
    emission[3, 2, 0], emission[4, 1, 1] = inf, nan
    linear = nk.linearize(nk.chain_logsumexp, emission, stay)
    assert_array_equal(linear.value, [-inf, 0, 0, inf, nan])
    want = np.broadcast_to(np.array([[0, 0], [0, 1], [0, 1], [1, 0], [nan, nan]])[:, None], emission.shape)
    assert_array_equal(linear.vjp([nan, 1, 1, 1, 1]), want)
    v = np.where(emission == -inf, nan, 1)
    assert_array_equal(linear.jvp(v), [0, 4, 4, 4, nan])
    assert_array_equal(linear.hvp([nan, 1, 1, 1, 1], v), 0 * want)


def test_huge_masks_hide_no_small_scores(route):
    emission, transition = np.full((3, 2), -1e9, "f4"), np.log([[1, 3], [1, 3]], dtype="f4")
    emission[2] = np.finfo("f4").min
    assert_allclose(results([emission, transition, transition[0]])[1], [[0.25, 0.75]] * 3, 1e-6)


@pytest.mark.parametrize(("shape", "want"), [((0, 2), 0), ((3, 0), -inf), ((0, 3, 2), np.zeros(0))])
def test_nothing_to_sum(shape, want):
    arrays = np.zeros(shape), np.zeros(shape[-1:] * 2), np.zeros(shape[-1:])
    value, *gradients = results(arrays)
    assert_array_equal(value, np.float64(want), strict=True)
    for gradient, zeros in zip(gradients, arrays, strict=True):
        assert_array_equal(gradient, zeros, strict=True)


def test_results_are_the_users_own(route, rng):
    arrays = model(rng, 5, 3)
    linear, want = nk.linearize(nk.chain_logsumexp, *arrays, wrt=NAMES), by_every_path(*arrays)[1:]
    linear.vjp()[0][...] = nan
    posterior, counts, first = linear.vjp()
    assert not np.shares_memory(posterior, first)
    assert_close((posterior, counts, first), want, 1e-14)
    assert_close(linear.vjp([1, 2], stacked=True), [np.stack([x, 2 * x]) for x in want], 1e-14)


@pytest.mark.parametrize(
    ("shapes", "groups", "message"),
    [
        ([(3,), (3, 3)], None, "emission must have shape"),
        ([(4, 3), (3, 2)], None, r"transition must end in \(3, 3\)"),
        ([(4, 3), (3, 3), ()], None, r"initial must end in \(3,\)"),
        ([(2, 4, 3), (3, 3, 3)], None, "batches do not broadcast.*time_varying=True"),
        ([(3, 2), (2, 2)], [0, 1, 0], "groups must be consecutive runs"),
        ([(3, 2), (2, 2)], [0, 1], "groups is for 2 entries"),
    ],
)
def test_bad_arguments(shapes, groups, message):
    for op in (nk.chain_logsumexp, numkern.dask.chain_logsumexp):
        with pytest.raises(ValueError, match=message):
            op(*map(np.zeros, shapes), groups=groups)


def test_short_chain_in_njit_needs_no_python(rng, monkeypatch):
    compiled = numba.njit(lambda e, t, i: nk.chain_logsumexp(e, t, i), fastmath=True)
    long = model(rng, 5000, 3)
    assert_allclose(compiled(*long), float(in_logs(*long)[0]), 1e-14)
    assert compiled(long[0][:0], *long[1:]) == 0
    with pytest.raises(ValueError, match="initial must end in"):
        compiled(*model(rng, 5, 3)[:2], np.zeros(2))
    monkeypatch.delattr("numkern._op_types.batched.op.BatchedOp.evaluate")
    for scale in 1, 1000:
        arrays = model(rng, 5, 3, scale)
        arrays[1][0, 1] = -inf
        assert_allclose(compiled(*arrays), by_every_path(*arrays)[0], 1e-14)


def test_njit_autograd_and_dask(rng):
    (emission, transition, initial), labels = model(rng, 4, 3, batch=(3,)), np.array([0, 0, 1, 1])
    want = [[by_every_path(part, transition, initial)[0] for part in np.split(x, 2)] for x in emission]
    compiled = numba.njit(lambda e, t, i, labels: nk.chain_logsumexp(e, t, i, groups=labels).copy())
    assert_allclose(compiled(emission, transition, initial, labels), want, 1e-14)
    lazy = numkern.dask.chain_logsumexp(da.from_array(emission, 2), transition, initial, groups=labels)
    assert lazy.chunks == ((2, 1), (2,))
    assert_allclose(lazy.compute(), want, 1e-14)
    counts = autograd.grad(lambda t: numkern.autograd.chain_logsumexp(emission[0], t, initial))(transition)
    assert_allclose(counts, by_every_path(emission[0], transition, initial)[2], 1e-14)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_do_not_overflow_on_the_way_to_a_finite_total(sign, dtype):
    huge = sign * np.finfo(dtype).max
    emission = np.array([[huge, huge, -huge], [huge, huge, huge], [0, -np.inf, 0]], dtype)[..., None].repeat(
        2, -1
    )
    got = nk.chain_logsumexp(emission, np.zeros((2, 2), dtype))
    np.testing.assert_array_equal(got, [huge, sign * np.inf, -np.inf])
