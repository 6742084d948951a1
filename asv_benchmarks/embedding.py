"""embedding and embedding_bag. Indices follow Zipf's law, as words do, and row 0 pads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ClassVar

import numpy as np

import numkern as nk

from .common import FRAMEWORKS, OURS, _Benchmark, _place, framework_call, ready
from .skipping import skips_what_is_missing

_LIBRARIES = [*OURS, "numpy", *FRAMEWORKS]
_TABLES = {"wide": ((50_257, 768), (16, 512)), "narrow": ((100_000, 64), (2048, 32))}


def _arrays(table: tuple[int, int], lookups: tuple[int, int]) -> list[np.ndarray]:
    """The indices, the table, and a cotangent for the lookup."""
    rng = np.random.default_rng(0)
    return [rng.zipf(1.1, lookups) % table[0], np.ones(table, "f4"), np.ones((*lookups, table[1]), "f4")]


def _add_at(indices: np.ndarray, weight: np.ndarray, g: np.ndarray) -> np.ndarray:
    gradient = np.zeros(weight.shape, weight.dtype)
    np.add.at(gradient, indices, g)
    gradient[0] = 0
    return gradient


def _forms(library: str) -> dict[str, Callable[..., object]]:
    if library in OURS:
        return {
            "lookup": lambda i, w, g: nk.embedding(i, w, 0),
            "bag": lambda i, w, g: nk.embedding_bag(i, w, mode="sum", padding_idx=0),
            "backward": lambda i, w, g: nk.linearize(nk.embedding, i, w, 0).vjp(g),
        }
    if library == "numpy":
        return {
            "lookup": lambda i, w, g: w.take(i, 0),
            "bag": lambda i, w, g: w.take(i, 0).sum(1),
            "backward": _add_at,
        }
    if library == "jax":
        return {
            "lookup": lambda jax, i, w, g: w[i],
            "bag": lambda jax, i, w, g: w[i].sum(1),
            "backward": lambda jax, i, w, g: jax.numpy.zeros_like(w).at[i].add(g).at[0].set(0),
        }
    return {
        "lookup": lambda torch, i, w, g: torch.nn.functional.embedding(i, w, 0),
        "bag": lambda torch, i, w, g: torch.nn.functional.embedding_bag(i, w, mode="sum"),
        "backward": lambda torch, i, w, g: torch.ops.aten.embedding_dense_backward(g, i, len(w), 0, False),
    }


def _call(case: str, table: tuple[int, int], lookups: tuple[int, int], library: str) -> Callable[[], object]:
    form, arrays = _forms(library)[case], _arrays(table, lookups)
    if library in FRAMEWORKS:
        return ready(library, framework_call(library, form, *arrays))
    return ready(library, functools.partial(form, *map(_place(library).put, arrays)))


class Time(_Benchmark):
    cases: ClassVar = ["lookup", "bag", "backward"]
    others: ClassVar = {"table": list(_TABLES), "library": _LIBRARIES}

    @skips_what_is_missing
    def setup(self, case: str, table: str, library: str) -> None:
        self.call = _call(case, *_TABLES[table], library)

    def time_call(self, *parameters: str) -> None:
        self.call()


class BagsByShape:
    """Short and long bags, in tables whose rows are no multiple of a vector."""

    param_names = ("columns", "length", "library")
    params = [8, 21, 48, 300], [2, 30, 150], ["numkern", *(name for name in FRAMEWORKS if name == "torch")]

    @skips_what_is_missing
    def setup(self, columns: int, length: int, library: str) -> None:
        self.call = _call(
            "bag", (5_000_000 // columns, columns), (2_000_000 // (columns * length), length), library
        )

    def time_call(self, *parameters: object) -> None:
        self.call()


class Memory(_Benchmark):
    """The whole process's peak, of which the table is 147 MiB and the cotangent 24 MiB."""

    cases: ClassVar = ["bag", "backward"]
    others: ClassVar = {"library": [name for name in _LIBRARIES if name != "numkern on GPU"]}

    @skips_what_is_missing
    def setup(self, case: str, library: str) -> None:
        self.call = _call(case, *_TABLES["wide"], library)

    def peakmem_call(self, *parameters: str) -> None:
        self.call()


class BackwardByTableLength(_Benchmark):
    """The sparse gradient's time should stay flat."""

    cases: ClassVar = ["sparse", "dense"]
    others: ClassVar = {"rows": ["10000", "100000", "1000000"]}

    @skips_what_is_missing
    def setup(self, case: str, rows: str) -> None:
        indices, weight, g = _arrays((int(rows), 64), (128, 32))
        self.call = ready(
            "numkern", lambda: nk.linearize(nk.embedding, indices, weight, 0, sparse=case == "sparse").vjp(g)
        )

    def time_call(self, *parameters: str) -> None:
        self.call()
