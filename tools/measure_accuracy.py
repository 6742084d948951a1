"""Measure numkern's errors and its peers' against mpmath, and write the tables of docs/accuracy.rst."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import mpmath
import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats
import torch
from pages import fill, grid

import numkern as nk
from numkern._commands.cases import CASES

LIBRARIES = {"numkern": nk, "SciPy": scipy, "PyTorch": torch, "JAX": jax}
SHAPE = 8, 500

Arrays = tuple[np.ndarray, ...]
exp, log, exact = (np.frompyfunc(function, 1, 1) for function in (mpmath.exp, mpmath.log, mpmath.mpf))


class Row(NamedTuple):
    result: str
    input: str
    want: Any  # in mpmath's numbers
    got: dict[str, Any]  # by library


def logsumexp(x: Any) -> Any:
    return log(exp(x).sum(1))


def log_softmax(x: Any) -> Any:
    return x - logsumexp(x)[:, None]


def softmax(x: Any) -> Any:
    return exp(log_softmax(x))


def logcumsumexp(x: Any) -> Any:
    return log(exp(x).cumsum(1))


def kl_div(input: Any, target: Any) -> Any:
    return (target * (log(target) - input)).sum(1)


def kl_div_logits(input: Any, target: Any) -> Any:
    return kl_div(log_softmax(input), softmax(target))


def logmeanexp(x: Any) -> Any:
    return log(exp(x).sum(1) / x.shape[1])


def entropy_logits(x: Any) -> Any:
    return -(softmax(x) * log_softmax(x)).sum(1)


def logdiffexp(a: Any, b: Any) -> Any:
    return log(exp(a) - exp(b))


def log1mexp(x: Any) -> Any:
    return log(1 - exp(x))


VALUES: dict[str, Callable[..., Any]] = {
    f.__name__: f
    for f in (
        *(logsumexp, logmeanexp, softmax, log_softmax, logcumsumexp),
        *(entropy_logits, logdiffexp, log1mexp, kl_div, kl_div_logits),
    )
}
# By the first argument, for the cotangent `g`.
GRADIENTS: dict[str, Callable[..., Any]] = {
    "logsumexp": lambda g, x: g[:, None] * softmax(x),
    "logmeanexp": lambda g, x: g[:, None] * softmax(x),
    "entropy_logits": lambda g, x: -g[:, None] * softmax(x) * (log_softmax(x) + entropy_logits(x)[:, None]),
    "logdiffexp": lambda g, a, b: g / (1 - exp(b - a)),
    "log1mexp": lambda g, x: g / (1 - exp(-x)),
    "softmax": lambda g, x: softmax(x) * (g - (g * softmax(x)).sum(1)[:, None]),
    "log_softmax": lambda g, x: g - softmax(x) * g.sum(1)[:, None],
    "logcumsumexp": lambda g, x: exp(x) * (g / exp(x).cumsum(1))[:, ::-1].cumsum(1)[:, ::-1],
    "kl_div": lambda g, input, target: -g[:, None] * target,
    "kl_div_logits": lambda g, input, target: g[:, None] * (softmax(input) - softmax(target)),
}


def op_inputs(rng: np.random.Generator) -> Iterator[tuple[str, str, Arrays]]:
    x, other = rng.normal(0, 3, (2, *SHAPE))
    dominated = np.where(np.arange(SHAPE[1]) == 0, 0, x - 45)
    for name in ("logsumexp", "softmax", "log_softmax", "logcumsumexp"):
        yield name, "normal", (x,)
        yield name, "normal - 1e5", (x - 1e5,)
        yield name, "0, then normal - 45", (dominated,)
    yield "logcumsumexp", "50,000 of normal + 20", (rng.normal(0, 3, (1, 50_000)) + 20,)
    yield "logmeanexp", "normal", (x,)
    yield "logmeanexp", "abs(normal) * 1e-8", (abs(x) * 1e-8,)
    yield "entropy_logits", "normal", (x,)
    yield "entropy_logits", "0, then normal - 45", (dominated,)
    gaps = np.geomspace(1e-20, 50, x.size).reshape(SHAPE)
    yield "logdiffexp", "-10, less 1e-5 to 50", (np.full(SHAPE, -10.0), -10 - np.maximum(gaps, 1e-5))
    yield "log1mexp", "-1e-20 to -50", (-gaps,)
    yield "kl_div", "from normal logits", (scipy.special.log_softmax(x, 1), scipy.special.softmax(other, 1))
    yield "kl_div_logits", "normal", (x, other)
    yield "kl_div_logits", "0.01 apart", (x + other / 300, x)
    yield "kl_div_logits", "0.01 apart, + 100", (x + other / 300 + 100, x)


def widened(x: np.ndarray) -> Any:
    return exact(x.astype(float).astype(object))


def op_rows(name: str, label: str, arrays: Arrays) -> Iterator[Row]:
    case, (first, *rest) = CASES[name], arrays
    linear = nk.linearize(case.op, *arrays, **case.settings(first.shape, 1, np.asarray))
    g = np.random.default_rng(1).standard_normal(linear.value.shape).astype(first.dtype)
    values, gradients = {"numkern": linear.value}, {"numkern": linear.vjp(g)}
    if "special" in case.peers:
        values["SciPy"] = case.peers["special"](scipy.special, 1, *arrays)
    if "torch" in case.peers:
        leaf = torch.tensor(first, requires_grad=True)
        value = case.peers["torch"](torch, 1, leaf, *map(torch.tensor, rest))
        values["PyTorch"] = value.detach()
        (gradients["PyTorch"],) = torch.autograd.grad(value, leaf, torch.tensor(g))
    if "jax" in case.peers:
        values["JAX"], backward = jax.vjp(functools.partial(case.peers["jax"], jax, 1), *arrays)
        gradients["JAX"] = backward(g)[0]
    point = list(map(widened, arrays))
    yield Row(f"``{name}``", label, VALUES[name](*point), values)
    yield Row("gradient", "", GRADIENTS[name](widened(g), *point), gradients)


def cross_entropy_rows(dtype: str) -> Iterator[Row]:
    """Every label is 0."""
    normal, first = np.random.default_rng(0).normal(0, 3, SHAPE), np.arange(SHAPE[1]) == 0
    labels = np.zeros(SHAPE[0], int)
    for label, logits in ("normal", normal), ("0, then normal - 45", np.where(first, 0, normal - 45)):
        x = logits.astype(dtype)
        linear, leaf = (
            nk.linearize(nk.cross_entropy, x, labels, reduction="none"),
            torch.tensor(x, requires_grad=True),
        )
        theirs = torch.nn.functional.cross_entropy(leaf, torch.tensor(labels), reduction="none")
        theirs.sum().backward()
        values = {"numkern": linear.value, "PyTorch": theirs.detach()}
        yield Row("``cross_entropy``", label, -log_softmax(widened(x))[:, 0], values)
        yield Row(
            "gradient", "", softmax(widened(x)) - first, {"numkern": linear.vjp(), "PyTorch": leaf.grad}
        )


def log_matmul_rows(dtype: str) -> Iterator[Row]:
    """The peers shift by the maxima and multiply."""

    def shifted(xp: Any, a: Any, b: Any) -> Any:
        row, column = xp.amax(a, 1)[:, None], xp.amax(b, 0)
        return xp.log(xp.exp(a - row) @ xp.exp(b - column)) + row + column

    for spread in (3, 300):
        a, b = np.random.default_rng(0).normal(0, spread, (2, 40, 40)).astype(dtype)
        linear, left, right = nk.linearize(nk.log_matmul, a, b), exp(widened(a)), exp(widened(b))
        values = {
            "numkern": linear.value,
            "PyTorch": shifted(torch, torch.tensor(a), torch.tensor(b)),
            "JAX": shifted(jax.numpy, a, b),
        }
        product = left.dot(right)
        yield Row("``log_matmul``", f"40 x 40, spread {spread}", log(product), values)
        yield Row("gradient", "", left * (1 / product).dot(right.T), {"numkern": linear.vjp()})


def lazy_rows(dtype: str, d: int = 32) -> Iterator[Row]:
    """The peers expand the square, as they must for a product's speed."""

    def expanded(x: Any, y: Any) -> Any:
        return 2 * x @ y.T - (x * x).sum(1)[:, None] - (y * y).sum(1)

    for gap in (0, 1000):
        rng = np.random.default_rng(0)
        x, y = (
            (rng.standard_normal((n, d)) + gap * (np.arange(n) % 2)[:, None]).astype(dtype) for n in (8, 100)
        )
        linear = nk.linearize(nk.logsumexp, nk.SquaredDistances(x, y, scale=-1.0), 1)
        leaf = torch.tensor(x, requires_grad=True)
        theirs = torch.logsumexp(expanded(leaf, torch.tensor(y)), 1)
        theirs.sum().backward()
        differences = widened(y) - widened(x)[:, None]
        logits, label = -(differences**2).sum(2), f"2 clusters, {gap} apart"
        values = {"numkern": linear.value, "PyTorch": theirs.detach()}
        yield Row("lazy distances", label, logsumexp(logits), values)
        want = 2 * (softmax(logits)[:, :, None] * differences).sum(1)
        yield Row("gradient", "", want, {"numkern": linear.vjp(), "PyTorch": leaf.grad})


def softmax_matmul_rows(dtype: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x, values = rng.normal(0, 3, SHAPE).astype(dtype), rng.random((SHAPE[1], 4)).astype(dtype)
    linear, leaf = nk.linearize(nk.softmax_matmul, x, values), torch.tensor(x, requires_grad=True)
    theirs = torch.softmax(leaf, 1) @ torch.tensor(values)
    theirs.sum().backward()
    got = {"numkern": linear.value, "SciPy": scipy.special.softmax(x, 1) @ values, "PyTorch": theirs.detach()}
    yield Row("``softmax_matmul``", "normal", softmax(widened(x)).dot(widened(values)), got)
    want = GRADIENTS["softmax"](widened(values).sum(1), widened(x))
    yield Row("gradient", "", want, {"numkern": linear.vjp(), "PyTorch": leaf.grad})


def chain_rows(dtype: str, steps: int = 5000, states: int = 4) -> Iterator[Row]:
    for spread in (3, 300):
        rng = np.random.default_rng(0)
        arrays = [rng.normal(0, spread, (rows, states)).astype(dtype) for rows in (steps, states)]
        likelihoods, moves = (exp(widened(x)) for x in arrays)
        alpha, beta = likelihoods.copy(), np.ones_like(likelihoods)
        for t in range(1, steps):
            alpha[t] *= alpha[t - 1].dot(moves)
            beta[-1 - t] = moves.dot(likelihoods[-t] * beta[-t])
        linear, total = nk.linearize(nk.chain_logsumexp, *arrays), alpha[-1:].sum(1)
        label = f"{steps:,} steps, spread {spread}"
        yield Row("``chain_logsumexp``", label, log(total), {"numkern": linear.value[None]})
        yield Row("gradient", "", alpha * beta / total, {"numkern": linear.vjp()})
        others = alpha.dot(1 - np.eye(states, dtype=int))
        filtered = -np.frompyfunc(mpmath.log1p, 1, 1)(others / alpha)  # which keeps its digits near 0
        yield Row("``chain_filter``", "", filtered, {"numkern": nk.chain_filter(*arrays)})
        rows, moves = map(widened, arrays)
        best = rows[0]
        for row in rows[1:]:
            best = (best[:, None] + moves).max(0) + row
        score = nk.chain_viterbi(*arrays)[1]
        yield Row("``chain_viterbi``", "", best.max(keepdims=True), {"numkern": score[None]})


def embedding_row(dtype: str) -> Row:
    hits = 200_000
    table, indices, g = np.zeros((1, 2), dtype), np.zeros(hits, int), np.full((hits, 2), 0.1, dtype)
    leaf = torch.tensor(table, requires_grad=True)
    torch.nn.functional.embedding(torch.tensor(indices), leaf).backward(torch.tensor(g))
    got = {
        "numkern": nk.linearize(nk.embedding, indices, table).vjp(g),
        "PyTorch": leaf.grad,
        "JAX": jax.vjp(lambda weight: weight[indices], table)[1](g)[0],
    }
    return Row("``embedding`` gradient", f"0.1 sent {hits:,} times", hits * widened(g[:1]), got)


def log_density(covariance: Any, points: Any) -> Any:
    """For a mean of 0."""
    matrix = mpmath.matrix(covariance.tolist())
    squares = (points.dot(np.array(mpmath.inverse(matrix).tolist())) * points).sum(1)
    return -(squares + mpmath.log(mpmath.det(2 * mpmath.pi * matrix))) / 2


def dense_row(condition: str, dtype: str, d: int = 16) -> Row:
    rng = np.random.default_rng(0)
    root = np.linalg.qr(rng.standard_normal((d, d)))[0] * np.geomspace(float(condition), 1, d) ** 0.5
    covariance, points = (root @ root.T).astype(dtype), (rng.standard_normal((100, d)) @ root.T).astype(dtype)
    loc = np.zeros(d, dtype)
    theirs = torch.distributions.MultivariateNormal(torch.tensor(loc), torch.tensor(covariance))
    got = {
        "numkern": nk.MultivariateNormal(loc, covariance).log_prob(points),
        "SciPy": scipy.stats.multivariate_normal(loc, covariance).logpdf(points).astype(dtype),
        "PyTorch": theirs.log_prob(torch.tensor(points)),
        "JAX": jax.scipy.stats.multivariate_normal.logpdf(points, loc, covariance),
    }
    return Row(
        "``log_prob``", f"condition {condition}", log_density(widened(covariance), widened(points)), got
    )


def low_rank_row(least: str, dtype: str, d: int = 16) -> Row:
    rng = np.random.default_rng(0)
    loc, factor, diagonal = np.zeros(d, dtype), rng.standard_normal((d, 3)).astype(dtype), np.ones(d, dtype)
    diagonal[0], points = float(least), rng.standard_normal((100, d)).astype(dtype)
    got = {"numkern": nk.LowRankMultivariateNormal(loc, factor, diagonal).log_prob(points), "PyTorch": None}
    with contextlib.suppress(torch.linalg.LinAlgError):
        theirs = torch.distributions.LowRankMultivariateNormal(*map(torch.tensor, (loc, factor, diagonal)))
        got["PyTorch"] = theirs.log_prob(torch.tensor(points))
    covariance = widened(factor).dot(widened(factor).T) + np.diag(widened(diagonal))
    return Row(
        "low-rank ``log_prob``", f"one cov_diag at {least}", log_density(covariance, widened(points)), got
    )


def diagonal_row(dtype: str, d: int = 16) -> Row:
    rng = np.random.default_rng(0)
    loc, diagonal = np.full(d, 1e4, dtype), rng.uniform(0.5, 2, d).astype(dtype)
    points = (loc + rng.standard_normal((100, d))).astype(dtype)
    theirs = torch.distributions.Normal(torch.tensor(loc), torch.tensor(diagonal).sqrt())
    got = {
        "numkern": nk.DiagonalNormal(loc, diagonal).log_prob(points),
        "PyTorch": theirs.log_prob(torch.tensor(points)).sum(-1),
    }
    want = log_density(np.diag(widened(diagonal)), widened(points) - widened(loc))
    return Row("diagonal ``log_prob``", "mean at 1e4", want, got)


def fit_row(dtype: str, d: int = 16) -> Row:
    rng = np.random.default_rng(0)
    points, weights = (1e4 + rng.standard_normal((100, d))).astype(dtype), rng.random(100).astype(dtype)
    got = {
        "numkern": nk.MultivariateNormal.fit(points, weights).variance,
        "PyTorch": torch.cov(torch.tensor(points.T), correction=0, aweights=torch.tensor(weights)).diagonal(),
    }
    shares = widened(weights) / widened(weights).sum()
    gaps = widened(points) - shares.dot(widened(points))
    return Row("``fit``, variances", "mean at 1e4", shares.dot(gaps * gaps), got)


def observe_row(precision: str, dtype: str, d: int = 16) -> Row:
    """The first four coordinates are measured. SciPy's column has the textbook update."""
    root = np.random.default_rng(0).standard_normal((d, d))
    covariance, noise = (root @ root.T / d + np.eye(d)).astype(dtype), np.full(4, 1 / float(precision), dtype)
    prior, error = nk.MultivariateNormal(0 * covariance[0], covariance), nk.DiagonalNormal(0 * noise, noise)
    cross, spread = covariance[:4], covariance[:4, :4] + np.diag(noise)
    got = {
        "numkern": prior.observe(np.eye(4, d, dtype=dtype), error, noise)[0].variance,
        "SciPy": np.diag(covariance - cross.T @ scipy.linalg.solve(spread, cross, assume_a="pos")),
    }
    exact_spread = mpmath.matrix((widened(cross[:, :4]) + np.diag(widened(noise))).tolist())
    shrinkage = widened(cross).T.dot(np.array((exact_spread**-1).tolist())).dot(widened(cross))
    return Row(
        "``observe``, variances", f"precision {precision}", np.diag(widened(covariance) - shrinkage), got
    )


def textbook_kalman(
    y: Any, move: Any, noise: Any, row: Any, error: Any, mean: Any, cov: Any
) -> tuple[Any, Any]:
    """The log-densities, and the smoothed variances of the first state."""
    log_probs, first, joint = [], cov.diagonal(), cov
    for value in y:
        cross, gap = cov.dot(row), value - row.dot(mean)
        variance, first_cross = row.dot(cross) + error, joint.dot(row)
        log_probs.append(-(gap * gap / variance + mpmath.log(2 * mpmath.pi * variance)) / 2)
        first, joint = first - first_cross**2 / variance, joint - np.outer(first_cross, cross) / variance
        mean, cov = mean + cross * gap / variance, cov - np.outer(cross, cross) / variance
        mean, cov, joint = move.dot(mean), move.dot(cov).dot(move.T) + noise, joint.dot(move.T)
    return np.array(log_probs), first


def kalman_rows(start: str, dtype: str, steps: int = 40) -> Iterator[Row]:
    """A level, its slope and a fixed season of four steps."""
    move, y = np.eye(5, k=-1), np.random.default_rng(0).standard_normal(steps)
    move[:3], move[:2, :2], move[2, 2:] = 0, [[1, 1], [0, 1]], -1
    given = y, move, np.diag([0.5, 0.1, 0, 0, 0]), [1, 0, 1, 0, 0], 1, np.zeros(5), float(start) * np.eye(5)
    model: list[Any] = [np.array(x, dtype) for x in given]
    point, step = list(map(widened, model)), mpmath.mpf("1e-35")
    log_probs, variances = textbook_kalman(*point)
    moved = [
        textbook_kalman(point[0], point[1] + v * step, *point[2:])[0] for v in np.eye(25).reshape(25, 5, 5)
    ]
    gradient = ((np.array(moved) - log_probs).sum(1) / step).reshape(5, 5)
    linear, label = nk.linearize(nk.kalman_log_prob, *model, wrt="transition"), f"initial_cov {start}"
    yield Row("``kalman_log_prob``", label, log_probs, {"numkern": linear.value})
    yield Row("gradient", "", gradient, {"numkern": linear.vjp()})
    yield Row("``kalman_smooth``", label, variances, {"numkern": nk.kalman_smooth(*model)[1][0].diagonal()})


def rows(dtype: str) -> Iterator[Row]:
    for name, label, arrays in op_inputs(np.random.default_rng(0)):
        yield from op_rows(name, label, tuple(x.astype(dtype) for x in arrays))
    yield from cross_entropy_rows(dtype)
    yield from log_matmul_rows(dtype)
    yield from softmax_matmul_rows(dtype)
    yield from lazy_rows(dtype)
    yield from chain_rows(dtype)
    yield embedding_row(dtype)
    yield from (dense_row(condition, dtype) for condition in ("10", "1e5"))
    yield from (low_rank_row(least, dtype) for least in ("1", "1e-6", "1e-12"))
    yield from (diagonal_row(dtype), fit_row(dtype))
    yield from (observe_row(precision, dtype) for precision in ("1", "1e8"))
    for start in ("1", "1e12"):
        yield from kalman_rows(start, dtype)


def error(row: Row, library: str, dtype: str) -> str:
    if library not in row.got:
        return ""
    if row.got[library] is None:
        return "raises"
    got = np.asarray(row.got[library])
    assert (got.dtype.name, got.shape) == (dtype, row.want.shape)
    if not np.isfinite(got).all():
        return "not finite"
    scale = abs(row.want).max(-1, keepdims=True) if "gradient" in row.result else abs(row.want)
    # A result under the smallest normal number may be 0.
    info = np.finfo(dtype)
    worst = float((abs(widened(got) - row.want) / (scale * float(info.eps) + float(info.tiny))).max())
    if worst < 1e4:
        return f"{worst:.{int(worst < 10)}f}"
    return f"{worst:.0e}".replace("+0", "").replace("+", "")


def table(dtype: str) -> str:
    cells = [["Result", "Input", *LIBRARIES]]
    cells += [
        [row.result, row.input, *(error(row, name, dtype) for name in LIBRARIES)] for row in rows(dtype)
    ]
    return "\n".join([dtype, "-" * len(dtype), "", grid(cells)])


def main() -> None:
    mpmath.mp.dps = 80
    jax.config.update("jax_enable_x64", True)
    versions = ", ".join(f"{name} {module.__version__}" for name, module in LIBRARIES.items())
    measured = [f"Measured on {platform.machine()} with {versions}.\n", table("float32"), table("float64")]
    fill("accuracy.rst", "measured", *measured)


if __name__ == "__main__":
    main()
