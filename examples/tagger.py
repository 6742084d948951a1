"""A conditional random field that puts the spaces back into English, trained and then used.

The text is Python's own language reference, which ships with it as `pydoc_data`. Each letter is tagged as the
beginning, the middle or the end of a word, or as a word by itself. Half of the 16 moves between those tags
make no sense, and are forbidden.
"""

from __future__ import annotations

import re
import sys
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

import numkern as nk

BEGIN, MIDDLE, END, SINGLE = TAGS = range(4)
OPENS, CLOSES = np.isin(TAGS, [BEGIN, SINGLE]), np.isin(TAGS, [END, SINGLE])
ALLOWED = CLOSES[:, None] == OPENS  # a word opens exactly when the last one has closed
ENDS: dict[str, Any] = {"initial": np.where(OPENS, 0, -np.inf), "final": np.where(CLOSES, 0, -np.inf)}

# A feature is the letters in one of these windows around a place.
WINDOWS = [(first, first + width) for width in (1, 2, 3) for first in range(-width, 2)]
LETTERS = 27  # with one for beyond the sentence
SIZES = [LETTERS ** (stop - first) for first, stop in WINDOWS]
PENALTY = 0.1


class Corpus(NamedTuple):
    features: np.ndarray  # a row for each letter
    tags: np.ndarray
    sentences: nk.Groups


def read_sentences() -> list[list[str]]:
    found = re.findall(r"[A-Z][a-z,\s]{40,200}\.", " ".join(topics.values()))
    return [
        sentence.split() for sentence in sorted({" ".join(re.findall("[a-z]+", x.lower())) for x in found})
    ]


def features_of(text: str) -> np.ndarray:
    codes, places = np.pad([ord(letter) - ord("a") + 1 for letter in text], 3), np.arange(len(text)) + 3
    columns = [
        sum(codes[places + k] * LETTERS ** (k - first) for k in range(first, stop)) for first, stop in WINDOWS
    ]
    return np.asarray(np.transpose(columns) + np.cumsum([0, *SIZES[:-1]]))


def corpus_of(sentences: list[list[str]]) -> Corpus:
    texts, words = ["".join(each) for each in sentences], [word for each in sentences for word in each]
    tags = [[BEGIN, *[MIDDLE] * (len(word) - 2), END] if len(word) > 1 else [SINGLE] for word in words]
    lengths = nk.Groups.from_lengths([len(text) for text in texts])
    return Corpus(np.concatenate([features_of(text) for text in texts]), np.concatenate(tags), lengths)


def moves_within(tags: np.ndarray, sentences: nk.Groups) -> tuple[np.ndarray, np.ndarray]:
    """The tags on either side of each move, leaving out those from one sentence to the next."""
    places = np.delete(np.arange(len(tags)), np.cumsum(sentences.lengths) - 1)
    return tags[places], tags[places + 1]


def train(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's score for each tag, and the scores of the moves."""
    seen, features = np.unique(corpus.features, return_inverse=True)
    features, visits, counts = (
        features.reshape(corpus.features.shape),
        np.eye(4)[corpus.tags],
        np.zeros((4, 4)),
    )
    np.add.at(counts, moves_within(corpus.tags, corpus.sentences), 1)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log of the total over all taggings, less the score of the true one."""
        moves, weights = np.split(point.reshape(-1, 4), [4])
        emission = nk.linearize(nk.embedding_bag, features, weights, mode="sum")
        scores = emission.value, np.where(ALLOWED, moves, -np.inf)
        total = nk.linearize(
            nk.chain_logsumexp, *scores, **ENDS, groups=corpus.sentences, wrt=("emission", "transition")
        )
        posterior, expected = total.vjp()
        value = total.value.sum() - (visits * emission.value).sum() - (counts * moves).sum()
        gradient = np.concatenate([expected - counts, emission.vjp(posterior - visits)]).ravel()
        return value + PENALTY * point @ point / 2, gradient + PENALTY * point

    start, weights = np.zeros(4 * (4 + len(seen))), np.zeros((sum(SIZES), 4))
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
    moves, weights[seen] = np.split(best.reshape(-1, 4), [4])
    return weights, np.where(ALLOWED, moves, -np.inf)


def spaced(text: str, tags: np.ndarray) -> str:
    return "".join(letter + " " * int(CLOSES[tag]) for letter, tag in zip(text, tags, strict=False)).strip()


def by_the_textbook(emission: np.ndarray, transition: np.ndarray) -> tuple[float, float]:
    """The total and the best score of one sentence."""
    total = best = ENDS["initial"] + emission[0]
    for row in emission[1:]:
        total, best = (
            logsumexp(total[:, None] + transition, 0) + row,
            (best[:, None] + transition).max(0) + row,
        )
    return logsumexp(total + ENDS["final"]), (best + ENDS["final"]).max()


def main() -> None:
    print("A tagger that finds the words in English without spaces (the first run also compiles)", flush=True)
    sentences = read_sentences()
    held_out, rest = sentences[::5], [each for k, each in enumerate(sentences) if k % 5]
    (weights, transition), test = train(corpus_of(rest)), corpus_of(held_out)
    print(f"trained on {len(rest)} sentences, and tested on {len(held_out)} others")

    emission = nk.embedding_bag(test.features, weights, mode="sum")
    options: dict[str, Any] = ENDS | {"groups": test.sentences}
    path, scores = nk.chain_viterbi(emission, transition, **options)
    total = nk.linearize(nk.chain_logsumexp, emission, transition, **options)
    for name, tags in ("the best path", path), ("each letter's likeliest tag", total.vjp().argmax(1)):
        forbidden = (~ALLOWED[moves_within(tags, test.sentences)]).sum()
        print(f"  {name:28}{(tags == test.tags).mean():6.1%} right, with {forbidden} forbidden moves")

    text = "".join(held_out[0])
    print(f"{text}\n  is read as: {spaced(text, path)}")
    for tags in nk.chain_sample(emission[: len(text)], transition, sample_shape=2, **ENDS, rng=0):
        print(f"  or drawn as: {spaced(text, tags)}")

    wanted = by_the_textbook(emission[: len(text)], transition)
    if not np.allclose((total.value[0], scores[0]), wanted, 1e-12, 0):
        sys.exit("numkern and the textbook's loops disagree")
    if not ALLOWED[moves_within(path, test.sentences)].all() or (path == test.tags).mean() < 0.9:
        sys.exit("the tagger is poor, or breaks its rules")


if __name__ == "__main__":
    main()
