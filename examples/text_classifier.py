"""Tell which package of the standard library a docstring is from, with a fastText-style classifier.

A text is the mean of its words' and word pairs' embeddings. The texts are read from this Python's own
sources, and each one's label is the name of the package that it is in.
"""

from __future__ import annotations

import ast
import itertools
import re
import sys
import sysconfig
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import numkern as nk

PACKAGES = "asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml"
ROWS, COLUMNS, TOKENS, PADDING = 2**17, 32, 96, 0
EPOCHS, BATCH, RATE, SMOOTHING = 40, 64, 8.0, 0.05
Step = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float], None]


def docstrings() -> dict[str, int]:
    """Each text once, so that no copy of a held-out text is trained on."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    words = re.findall("[a-z]+", (ast.get_docstring(node) or "").lower())
                    if len(words) >= 5:
                        labels[" ".join(words)] = label
    return labels


def tokens(text: str) -> list[int]:
    """The rows that words and pairs hash to, padded to one length."""
    words = text.split()[: TOKENS // 2]
    rows = [
        1 + zlib.crc32(term.encode()) % (ROWS - 1)
        for term in (*words, *map(" ".join, itertools.pairwise(words)))
    ]
    return rows + [PADDING] * (TOKENS - len(rows))


def numkern_step(
    table: np.ndarray, head: np.ndarray, texts: np.ndarray, labels: np.ndarray, rate: float
) -> None:
    bags = nk.linearize(nk.embedding_bag, texts, table, padding_idx=PADDING, sparse=True)
    by_logits = nk.linearize(nk.cross_entropy, bags.value @ head, labels, label_smoothing=SMOOTHING).vjp()
    gradient = bags.vjp(by_logits @ head.T)
    table[gradient.rows] -= rate * gradient.values
    head -= rate * (bags.value.T @ by_logits)


def numpy_step(
    table: np.ndarray, head: np.ndarray, texts: np.ndarray, labels: np.ndarray, rate: float
) -> None:
    kept = texts != PADDING
    lengths = kept.sum(1, keepdims=True, dtype=np.float32)
    means = table[texts].sum(1) / lengths  # the padding row stays zero
    logits = means @ head
    q = np.exp(logits - logits.max(1, keepdims=True))
    by_logits = q / q.sum(1, keepdims=True) - SMOOTHING / len(PACKAGES)
    by_logits[np.arange(len(labels)), labels] -= 1 - SMOOTHING
    by_logits /= len(labels)
    np.add.at(table, texts[kept], (-rate * (by_logits @ head.T) / lengths)[kept.nonzero()[0]])
    head -= rate * (means.T @ by_logits)


def train(
    step: Step, texts: np.ndarray, labels: np.ndarray, epochs: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """The table, the head, and the seconds that the steps took."""
    rng = np.random.default_rng(0)
    table = np.zeros((ROWS, COLUMNS), np.float32)
    head = rng.standard_normal((COLUMNS, len(PACKAGES)), np.float32) / COLUMNS**0.5
    start = time.perf_counter()
    for epoch in range(epochs):
        for batch in rng.permutation(len(texts))[: len(texts) // BATCH * BATCH].reshape(-1, BATCH):
            step(table, head, texts[batch], labels[batch], RATE * (1 - epoch / epochs))
    return table, head, time.perf_counter() - start


def main() -> None:
    print("A text classifier on the standard library's docstrings (the first run also compiles)", flush=True)
    found = docstrings()
    texts, labels = np.array(list(map(tokens, found))), np.array(list(found.values()))
    held_out, seen = np.split(np.random.default_rng(0).permutation(len(texts)), [len(texts) // 5])
    print(f"{len(seen)} texts to train on and {len(held_out)} held out, from {len(PACKAGES)} packages")
    baseline = np.mean(labels[held_out] == np.bincount(labels[seen]).argmax())
    print(f"{'majority':9} held-out accuracy {baseline:.1%}", flush=True)

    accuracies = []
    for name, step in ("numkern", numkern_step), ("NumPy", numpy_step):
        train(step, texts[seen], labels[seen], 1)
        table, head, seconds = train(step, texts[seen], labels[seen], EPOCHS)
        guesses = (nk.embedding_bag(texts[held_out], table, padding_idx=PADDING) @ head).argmax(1)
        accuracies.append(np.mean(guesses == labels[held_out]))
        print(f"{name:9} held-out accuracy {accuracies[-1]:.1%}, trained in {seconds:.2f} s", flush=True)
    if not (accuracies[0] > 2 * baseline and abs(accuracies[0] - accuracies[1]) < 0.02):
        sys.exit("numkern did not learn as well as NumPy")


if __name__ == "__main__":
    main()
