"""Calls so small that they are mostly Python: on a known shape, on a new one, and with nothing compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import numkern as nk

from .skipping import skips_what_is_missing

_TABLE, _COVARIANCE = np.ones((100, 8)), np.eye(2)


def _on_numbers(function: Callable[[np.ndarray], object]) -> Callable[[int], Callable[[], object]]:
    return lambda n: functools.partial(function, np.ones(n))


def _table_gradient(indices: np.ndarray) -> object:
    return nk.linearize(nk.embedding, indices, _TABLE).vjp()


@functools.cache
def _gaussian() -> nk.MultivariateNormal:
    return nk.MultivariateNormal(np.zeros(2), _COVARIANCE)


# For each name, the call on `n` numbers, indices or points.
_CALLS: dict[str, Callable[[int], Callable[[], object]]] = {
    "logsumexp": lambda n: functools.partial(nk.logsumexp, np.ones(n)),
    "logsumexp vjp": _on_numbers(lambda x: nk.linearize(nk.logsumexp, x).vjp()),
    "softmax of rows": lambda n: functools.partial(nk.softmax, np.ones((3, n)), axis=1),
    "logcumsumexp": lambda n: functools.partial(nk.logcumsumexp, np.ones(n)),
    "kl_div": _on_numbers(lambda x: nk.kl_div(x, x)),
    "cross_entropy": lambda n: functools.partial(nk.cross_entropy, np.ones((n, 5)), np.zeros(n, int)),
    "embedding": lambda n: functools.partial(nk.embedding, np.zeros(n, int), _TABLE),
    "embedding_bag": lambda n: functools.partial(nk.embedding_bag, np.zeros((n, 3), int), _TABLE),
    "embedding vjp": lambda n: functools.partial(_table_gradient, np.zeros(n, int)),
    "groups": lambda n: functools.partial(nk.logsumexp, np.ones(n), groups=nk.Groups(np.arange(n) // 5)),
    "log_matmul": lambda n: functools.partial(nk.log_matmul, np.ones((n, 2)), np.ones((2, 1))),
    "chain_logsumexp": lambda n: functools.partial(nk.chain_logsumexp, np.ones((n, 2)), _COVARIANCE),
    "log_prob": lambda n: functools.partial(_gaussian().log_prob, np.ones((n, 2))),
}


class KnownShape:
    params, param_names = list(_CALLS), ("call",)

    @skips_what_is_missing
    def setup(self, name: str) -> None:
        self.call = _CALLS[name](10)
        for _ in range(4):  # a shape is known once its steps have been recorded
            self.call()

    def time_call(self, name: str) -> None:
        self.call()


class NewShapes:
    """A shape is new only once, so each round is one pass in a process of its own."""

    params, param_names = list(_CALLS), ("call",)
    number, repeat, warmup_time, rounds = 1, 1, 0, 5

    @skips_what_is_missing
    def setup(self, name: str) -> None:
        for n in (300, 301):  # these compile, and plan for the lengths up to 512
            _CALLS[name](n)()
        self.calls = [_CALLS[name](n) for n in range(400, 500)]

    def time_100_calls(self, name: str) -> None:
        for call in self.calls:
            call()


class SmallGaussian:
    @skips_what_is_missing
    def setup(self) -> None:
        self.point = np.zeros(2)
        self.time_build_and_one_density()

    def time_build_and_one_density(self) -> None:
        nk.MultivariateNormal(self.point, _COVARIANCE).log_prob(self.point)


def timeraw_first_result_with_nothing_compiled() -> tuple[str, str]:
    setup = """
        import os, tempfile
        folder = tempfile.TemporaryDirectory()
        os.environ["NUMBA_CACHE_DIR"] = folder.name
        import numkern
    """
    return "numkern.logsumexp([0.0, 1.0])", setup
