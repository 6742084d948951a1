"""Run numkern, SciPy, PyTorch and JAX on a few hard inputs, and write that table of the README.

The exact answers come from mpmath, or from the mathematics where an input is infinite.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import mpmath
import numpy as np
import scipy.special
import scipy.stats
import torch
from pages import ROOT, fill, grid, paragraph, versions

import numkern as nk

LIBRARIES = "numkern", "SciPy", "PyTorch", "JAX"
TOLERANCE = 1e-4  # relative, so a bold answer is wrong in a digit that the table shows


class Question(NamedTuple):
    text: str
    exact: float
    answers: dict[str, Any]  # by library, for those that have the function


def everyones(name: str, x: np.ndarray) -> dict[str, Any]:
    """A function that all four have under one name."""
    return {
        "numkern": getattr(nk, name)(x),
        "SciPy": getattr(scipy.special, name)(x),
        "PyTorch": getattr(torch, name)(torch.tensor(x), 0),
        "JAX": getattr(jax.nn, name)(x),
    }


def likely_class() -> Question:
    answers = {name: value[0] for name, value in everyones("log_softmax", np.array([0.0, -40.0])).items()}
    return Question("``log_softmax([0, -40])[0]``", -mpmath.log1p(mpmath.exp(-40)), answers)


def certain_class() -> Question:
    answers = {name: value[1] for name, value in everyones("softmax", np.array([0.0, np.inf])).items()}
    return Question("``softmax([0, inf])[1]``", 1.0, answers)


def close_distributions() -> Question:
    """The others have no such function, so they get the usual formula on their own `log_softmax`."""
    q, p = np.array([[0, 1.0001, 2], [0, 1, 2]], np.float32)
    log_q, log_p = everyones("log_softmax", q), everyones("log_softmax", p)
    answers = {
        name: np.exp(np.asarray(log_p[name])) @ np.asarray(log_p[name] - log_q[name]) for name in LIBRARIES
    }
    answers["numkern"] = nk.kl_div_logits(q, p)
    exps_q, exps_p = ([mpmath.exp(float(logit)) for logit in logits] for logits in (q, p))
    ratio = sum(exps_q) / sum(exps_p)
    exact = sum(a * mpmath.log(ratio * a / b) for a, b in zip(exps_p, exps_q, strict=True)) / sum(exps_p)
    return Question("KL between float32 logits 0.0001 apart", exact, answers)


def first_slope(function: Callable[[Any], Any], x: np.ndarray) -> Any:
    """PyTorch's derivative of the sum of `function`, with respect to the first entry of `x`."""
    leaf = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(leaf).sum(), leaf)[0].ravel()[0]


def masked_scan() -> Question:
    """The first result is the first entry, and the second has half its weight on it."""
    x = np.full(2, -1e9, np.float32)
    answers = {
        "numkern": nk.linearize(nk.logcumsumexp, x).vjp()[0],
        "PyTorch": first_slope(lambda x: x.logcumsumexp(0), x),
        "JAX": jax.grad(lambda x: jax.lax.cumlogsumexp(x).sum())(x)[0],
    }
    return Question("Gradient of ``logcumsumexp`` at float32 ``[-1e9, -1e9]``", 1.5, answers)


def common_word() -> Question:
    table, indices, g = (
        np.zeros((1, 1), np.float32),
        np.zeros(10**6, int),
        np.full((10**6, 1), 0.1, np.float32),
    )
    lookup = torch.nn.functional.embedding
    answers = {
        "numkern": nk.linearize(nk.embedding, indices, table).vjp(g)[0, 0],
        "PyTorch": first_slope(lambda table: lookup(torch.tensor(indices), table) * torch.tensor(g), table),
        "JAX": jax.vjp(lambda table: table[indices], table)[1](g)[0][0, 0],
    }
    return Question("A float32 embedding's gradient: 0.1, a million times", math.fsum(g.ravel()), answers)


def infinite_point() -> Question:
    mean, covariance, point = np.zeros(2), np.eye(2), np.array([np.inf, 0.0])
    torchs = torch.distributions.MultivariateNormal(torch.tensor(mean), torch.tensor(covariance))
    answers = {
        "numkern": nk.MultivariateNormal(mean, covariance).log_prob(point),
        "SciPy": scipy.stats.multivariate_normal(mean, covariance).logpdf(point),
        "PyTorch": torchs.log_prob(torch.tensor(point)),
        "JAX": jax.scipy.stats.multivariate_normal.logpdf(point, mean, covariance),
    }
    return Question("A Gaussian's log-density at ``[inf, 0]``", -math.inf, answers)


def shown(number: Any) -> str:
    return f"{float(number):,.0f}" if 1000 <= abs(float(number)) < math.inf else f"{float(number):.4g}"


def cell(question: Question, library: str) -> str:
    if library not in question.answers:
        return ""
    answer = float(question.answers[library])
    return (
        shown(answer) if math.isclose(answer, question.exact, rel_tol=TOLERANCE) else f"**{shown(answer)}**"
    )


def main() -> None:
    mpmath.mp.dps = 50
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", RuntimeWarning)  # SciPy warns of the NaN that it then returns
    asked = likely_class, certain_class, close_distributions, masked_scan, common_word, infinite_point
    cells = [["Result", "Exact", *LIBRARIES]]
    for question in (ask() for ask in asked):
        cells.append([question.text, shown(question.exact), *(cell(question, name) for name in LIBRARIES)])
    source = f"``tools/compare_answers.py`` wrote this table, using {versions('scipy', 'torch', 'jax')}."
    print(grid(cells))
    fill(ROOT / "README.rst", "answers", grid(cells), paragraph(source))


if __name__ == "__main__":
    main()
