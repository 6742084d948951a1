"""A linear-chain conditional random field: train it by L-BFGS, and then tag new sentences."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

SENTENCES, LONGEST, TAGS = 1000, 40, 12
KINDS, VALUES = 5, 40  # a word has one feature of each kind, and a kind has this many
PENALTY = 5.0  # times the sum of the squared weights


def sentences(rng: np.random.Generator, moves: np.ndarray, cues: np.ndarray) -> Arrays:
    """Each word's features and tag, with the sentences padded to one length, and their lengths."""
    tags = rng.integers(TAGS, size=(SENTENCES, LONGEST))
    for t in range(1, LONGEST):
        tags[:, t] = (moves[tags[:, t - 1]] + rng.gumbel(size=(SENTENCES, TAGS))).argmax(1)
    values = (cues[tags] + rng.gumbel(size=(*tags.shape, KINDS, VALUES))).argmax(-1)
    return values + VALUES * np.arange(KINDS), tags, rng.integers(5, LONGEST + 1, SENTENCES)


def data(rng: np.random.Generator) -> Arrays:
    """Sentences to train on, and others without their tags."""
    model = rng.standard_normal((TAGS, TAGS)), rng.standard_normal((TAGS, KINDS, VALUES))
    features, _, lengths = sentences(rng, *model)
    return *sentences(rng, *model), features, lengths


def present(lengths: np.ndarray) -> np.ndarray:
    return np.asarray(np.arange(LONGEST) < lengths[:, None])


def split(point: Any) -> tuple[Any, Any]:
    """The scores of the moves, and of each feature for each tag."""
    rows = point.reshape(-1, TAGS)
    return rows[:TAGS], rows[TAGS:]


def train(total_and_gradient: Callable[..., Any], features: Any, tags: Any, lengths: Any) -> Any:
    """The loss is the log of the total over all taggings, less the score of the true one."""
    kept, counts = present(lengths), np.zeros((TAGS + KINDS * VALUES) * TAGS)
    move_counts, feature_counts = split(counts)
    np.add.at(move_counts, (tags[:, :-1][kept[:, 1:]], tags[:, 1:][kept[:, 1:]]), 1)
    np.add.at(feature_counts, (features[kept], tags[kept, None]), 1)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        total, expected = total_and_gradient(point)
        value = float(total) + point @ (PENALTY * point - counts)
        return value, np.asarray(expected) - counts + 2 * PENALTY * point

    return minimize(loss, 0 * counts, jac=True, method="L-BFGS-B", options={"ftol": 1e-9}).x


def tag_counts(tags: Any) -> np.ndarray:
    """The answer. Nearly tied paths may differ between programs, so it says how often each tag was given."""
    return np.bincount(tags, minlength=TAGS)


def with_numkern(features: Any, tags: Any, lengths: Any, new: Any, new_lengths: Any) -> Any:
    words, groups = features[present(lengths)], nk.Groups.from_lengths(lengths)

    def total_and_gradient(point: np.ndarray) -> Any:
        moves, weights = split(point)
        emission = nk.linearize(nk.embedding_bag, words, weights, mode="sum")
        total = nk.linearize(
            nk.chain_logsumexp, emission.value, moves, groups=groups, wrt=("emission", "transition")
        )
        posterior, expected = total.vjp()
        return total.value.sum(), np.concatenate([expected, emission.vjp(posterior)]).ravel()

    moves, weights = split(train(total_and_gradient, features, tags, lengths))
    emission = nk.embedding_bag(new[present(new_lengths)], weights, mode="sum")
    return tag_counts(nk.chain_viterbi(emission, moves, groups=nk.Groups.from_lengths(new_lengths))[0])


def with_crfsuite(features: Any, tags: Any, lengths: Any, new: Any, new_lengths: Any) -> Any:
    """It takes strings, and keeps its model in a file."""
    import pycrfsuite

    def spelt(rows: np.ndarray, lengths: np.ndarray) -> list[Any]:
        return [row[:length].tolist() for row, length in zip(rows.astype(str), lengths, strict=True)]

    every = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer = pycrfsuite.Trainer(params={"c2": PENALTY, "delta": 1e-7} | every, verbose=False)
    for sentence in zip(spelt(features, lengths), spelt(tags, lengths), strict=True):
        trainer.append(*sentence)
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(path := str(Path(folder, "model")))
        with (tagger := pycrfsuite.Tagger()).open(path):
            return tag_counts([int(tag) for each in spelt(new, new_lengths) for tag in tagger.tag(each)])


@jitted
def jax_total(jax: Any, point: Any, features: Any, kept: Any) -> Any:
    """The scaled recursion on plain exps, which is quicker than one in logs. Time is the first axis."""
    jnp = jax.numpy

    def total(point: Any) -> Any:
        moves, weights = split(point)
        factors, likelihoods = jnp.exp(moves), jnp.exp(weights[features].sum(2))

        def step(predicted: Any, likelihood: Any) -> Any:
            evidence = (joint := predicted * likelihood).sum(1)
            return (joint / evidence[:, None]) @ factors, evidence

        evidence = jax.lax.scan(step, jnp.ones((SENTENCES, TAGS)), likelihoods)[1]
        return jnp.where(kept, jnp.log(evidence), 0).sum()

    return jax.value_and_grad(total)(point)


@jitted
def jax_viterbi(jax: Any, point: Any, features: Any, kept: Any) -> Any:
    jnp, (moves, weights) = jax.numpy, split(point)
    emission = weights[features].sum(2)

    def forward(best: Any, step: Any) -> Any:
        scores, (row, is_kept) = best[:, :, None] + moves, step
        pointers = jnp.where(is_kept[:, None], scores.argmax(1), jnp.arange(TAGS))
        return jnp.where(is_kept[:, None], scores.max(1) + row, best), pointers

    def back(tag: Any, pointers: Any) -> Any:
        return pointers[jnp.arange(SENTENCES), tag], tag

    best, pointers = jax.lax.scan(forward, emission[0], (emission[1:], kept[1:]))
    first, later = jax.lax.scan(back, best.argmax(1), pointers, reverse=True)
    return jnp.concatenate([first[None], later])


def with_jax(features: Any, tags: Any, lengths: Any, new: Any, new_lengths: Any) -> Any:
    by_time, kept = on_jax(features.swapaxes(0, 1), present(lengths).T), present(new_lengths).T
    point = train(lambda point: jax_total(point, *by_time), features, tags, lengths)
    return tag_counts(np.asarray(jax_viterbi(point, new.swapaxes(0, 1), kept))[kept])


JOB = Job(
    f"A conditional random field with {TAGS} tags and {KINDS} features a word, trained by L-BFGS on "
    f"{SENTENCES:,} sentences of 5 to {LONGEST} words, and then the best tags for as many others.",
    data,
    {"numkern": with_numkern, "python-crfsuite": with_crfsuite, "jax": with_jax},
    tolerance=5e-3,
)
