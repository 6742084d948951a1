"""A small call of a length that was never seen shares its plans with the lengths near it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import numkern as nk
from numkern._cpu.runtime import parallel

# Each gives an op, its arguments, and its value and first gradient by NumPy.


def loss(rng, n):
    x, labels = rng.standard_normal((n, 5)), np.arange(n) % 5
    counted, logs = labels > 0, special.log_softmax(x, 1)
    gradient = counted[:, None] * (np.exp(logs) - np.eye(5)[labels]) / counted.sum()
    return (
        nk.cross_entropy,
        (x, labels),
        {"ignore_index": 0},
        -logs[range(n), labels][counted].mean(),
        gradient,
    )


def runs(rng, n):
    x, labels = rng.standard_normal(n), np.arange(n) // 7
    totals = np.bincount(labels, np.exp(x))
    return nk.logsumexp, (x,), {"groups": nk.Groups(labels)}, np.log(totals), np.exp(x) / totals[labels]


def lookup(rng, n):
    indices, table = rng.integers(100, size=n), rng.standard_normal((100, 3))
    return (
        nk.embedding,
        (indices, table),
        {},
        table[indices],
        np.outer(np.bincount(indices, minlength=100), [1] * 3),
    )


def product(a, b):
    left, right = np.exp(a), np.exp(b)
    return nk.log_matmul, (a, b), {}, np.log(left @ right), left * ((1 / (left @ right)) @ right.T)


def chain(emission, transition, time_varying=False):
    steps, states = emission.shape[-2:]
    moves = np.broadcast_to(np.exp(transition), (steps - 1, states, states))
    forward, backward = np.exp(emission), np.ones(emission.shape)
    for t in range(1, steps):
        forward[..., t, :] *= forward[..., t - 1, :] @ moves[t - 1]
        backward[..., -1 - t, :] = (backward[..., -t, :] * np.exp(emission[..., -t, :])) @ moves[-t].T
    total = forward[..., -1, :].sum(-1)
    posterior = forward * backward / total[..., None, None]
    return (
        nk.chain_logsumexp,
        (emission, transition),
        {"time_varying": time_varying},
        np.log(total),
        posterior,
    )


CALLS = {
    "loss": loss,
    "runs": runs,
    "lookup": lookup,
    "product": lambda rng, n: product(rng.random((n, 3)), rng.random((3, 2))),
    "products": lambda rng, n: product(rng.random((2, n, 3)), rng.random((3, 2))),
    "chain": lambda rng, n: chain(rng.random((n, 5)), rng.random((5, 5))),
    "chains": lambda rng, n: chain(rng.random((2, 3, n, 2)), rng.random((2, 2))),
    "chains backwards": lambda rng, n: chain(rng.random((6, n, 2))[::-1, ::-1], rng.random((2, 2))),
    "chains cut from longer ones": lambda rng, n: chain(rng.random((6, 67, 2))[:, :n], rng.random((2, 2))),
    "moves that vary": lambda rng, n: chain(rng.random((6, n, 2)), rng.random((n - 1, 2, 2)), True),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_ragged_loop(name, rng, monkeypatch):
    plans, enter = [], parallel.entry
    monkeypatch.setattr(parallel, "entry", lambda launch: plans.append(launch) or enter(launch))

    def check(n):
        op, arrays, options, value, gradient = CALLS[name](rng, n)
        assert_allclose(op(*arrays, **options), value, 1e-13, 1e-15)
        linear = nk.linearize(op, *arrays, **options)
        assert_allclose(linear.value, value, 1e-13, 1e-15)
        assert_allclose(linear.vjp(), gradient, 1e-12, 1e-15)

    for n in (*range(2, 35), 60):
        check(n)
    plans.clear()
    for n in range(35, 60):
        check(n)
    assert not plans
