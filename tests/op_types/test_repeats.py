"""A small call that repeats recorded steps gives the bits of the general way, on new numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import numkern as nk
from numkern._dispatch.plans import recording
from numkern._op_types.op import OPS

from ..dispatch.test_shortcuts import Roundabout, same_bits

RUNS, SHUFFLED = nk.Groups.from_lengths([3, 0, 2]), nk.Groups([2, 0, 2, 1, 2], 4)


def normal(*shape):
    return lambda rng: rng.standard_normal(shape)


def integers(high, *shape):
    return lambda rng: rng.integers(high, size=shape)


LOGITS, LABELS = normal(6, 5), integers(5, 6)
CALLS = {
    "labels": (nk.cross_entropy, {"input": LOGITS, "target": LABELS}, {}),
    "weighted": (
        nk.cross_entropy,
        {"input": LOGITS, "target": LABELS, "weight": lambda rng: rng.random(5)},
        {"ignore_index": 0},
    ),
    "runs": (nk.logsumexp, {"a": LOGITS, "bias": normal(5)}, {"axis": 1, "groups": RUNS}),
    "shuffled": (nk.logsumexp, {"a": LOGITS}, {"axis": 1, "groups": SHUFFLED}),
    "lookup": (nk.embedding, {"weight": LOGITS, "indices": integers(6, 9)}, {"padding_idx": 0}),
    "bags": (nk.embedding_bag, {"weight": LOGITS, "indices": integers(6, 3, 4)}, {"padding_idx": 0}),
    "product": (nk.log_matmul, {"a": normal(2, 6, 5), "b": normal(5)}, {}),
    "chain": (nk.chain_logsumexp, {"emission": normal(2, 6, 5), "transition": normal(5, 5)}, {}),
}


def drawn(call, rng):
    op, builders, options = CALLS[call]
    return op, {name: build(rng) for name, build in builders.items()}, options


@pytest.mark.parametrize("call", CALLS)
def test_repeats_give_the_general_bits(call, rng):
    for turn in range(10):
        op, arrays, options = drawn(call, rng)
        others = {name: x.view(Roundabout) for name, x in arrays.items()}
        same_bits(op(**arrays, **options), wanted := op(**others, **options))
        wrt = tuple(name for name in OPS[op.__name__].differentiable if name in arrays)
        wrt = ("input",) if op is nk.cross_entropy else wrt
        short, long = (nk.linearize(op, **each, **options, wrt=wrt) for each in (arrays, others))
        g = rng.standard_normal(wanted.shape)
        for request in ("value", "vjp", "vjp") if turn % 2 else ("vjp", "value", "jvp"):
            if request == "vjp":
                for found, expected in zip(short.vjp(g), long.vjp(g), strict=True):
                    same_bits(found, expected)
            elif request == "jvp":
                same_bits(*(each.jvp([arrays[name] for name in wrt]) for each in (short, long)))
            else:
                same_bits(short.value, long.value)


@pytest.mark.parametrize("call", CALLS)
def test_a_repeat_needs_no_general_rule(call, rng, monkeypatch):
    def value_and_gradient():
        op, arrays, options = drawn(call, rng)
        linear = nk.linearize(op, **arrays, **options)
        return op(**arrays, **options), linear.value, linear.vjp()

    for _ in range(5):
        value_and_gradient()
    monkeypatch.setattr(OPS[CALLS[call][0].__name__], "sort", None)
    plain, value, _ = value_and_gradient()
    assert_allclose(value, plain, rtol=1e-14)


def test_a_repeat_still_checks_indices():
    x, good, bad = np.zeros((3, 4)), np.array([0, 1, 2]), np.array([0, -1, 2])
    for _ in range(5):
        nk.cross_entropy(x, good), nk.linearize(nk.embedding, good, x).vjp()
    with pytest.raises(IndexError, match=r"target\[1\] is -1"):
        nk.cross_entropy(x, bad)
    with pytest.raises(IndexError, match=r"indices\[1\] is -1"):
        nk.linearize(nk.embedding, bad, x).vjp()


def test_one_array_given_twice_is_not_recorded_as_one(rng):
    x, p = rng.random((2, 7, 3))
    for _ in range(5):
        nk.cross_entropy(x, x), nk.linearize(nk.cross_entropy, x, x).vjp()
    assert_allclose(
        nk.linearize(nk.cross_entropy, x, p).vjp(), (nk.softmax(x, 1) * p.sum(1)[:, None] - p) / 7, 1e-13
    )
    assert_allclose(
        nk.cross_entropy(x, p), (p * (np.log(np.exp(x).sum(1))[:, None] - x)).sum() / 7, rtol=1e-14
    )


def test_unseen_work_spoils_a_recording():
    def doubled(x):
        seen = recording.step(np.negative, 2 * x)
        recording.active().gave(seen, seen)
        return seen

    (recorded := recording.Recording()).add_inputs(x := np.ones(3))
    result, script = recorded.run(lambda: doubled(x))
    assert result.tolist() == [-2] * 3
    assert script is None
