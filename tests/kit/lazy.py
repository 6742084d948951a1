"""Lazy matrices for tests, and their reference: the op on the whole matrix, and the chain rule in NumPy."""

from typing import NamedTuple

import numpy as np

import numkern as nk

KINDS = [nk.DotProducts, nk.SquaredDistances]


class Matrix(NamedTuple):
    """A lazy matrix of NumPy arrays, which can be put on a device or written out in float64."""

    kind: type
    parts: dict
    skip_diagonal: bool = False

    def lazy(self, put=lambda x: x):
        parts = {name: put(x) if isinstance(x, np.ndarray) else x for name, x in self.parts.items()}
        return self.kind(**parts, skip_diagonal=self.skip_diagonal)

    def _wide(self, moves=None):
        """The parts or their tangents, with `x` and `y` ready to broadcast to `(..., n, m, d)`."""
        given = {"scale": 1.0, "bias": 0.0} | self.parts
        if moves is not None:
            given = {name: moves.get(name, np.zeros(np.shape(x))) for name, x in given.items()}
        x, y, scale, bias = (np.asarray(given[name], np.float64) for name in ("x", "y", "scale", "bias"))
        return x[..., :, None, :], y[..., None, :, :], scale, bias

    def _slopes(self, x, y):
        return (y, x) if self.kind is nk.DotProducts else (2 * (x - y), 2 * (y - x))

    def _pairs(self):
        x, y, _, _ = self._wide()
        return (x * y if self.kind is nk.DotProducts else (x - y) ** 2).sum(-1)

    def _change(self, moves):
        (v_x, v_y, _, _), (by_x, by_y) = self._wide(moves), self._slopes(*self._wide()[:2])
        return (by_x * v_x + by_y * v_y).sum(-1)

    @property
    def kept(self):
        return ~(np.eye(*self._pairs().shape[-2:], dtype=bool) & self.skip_diagonal)

    def dense(self):
        _, _, scale, bias = self._wide()
        return np.where(self.kept, scale * self._pairs() + bias, -np.inf)

    def tangent(self, moves):
        scale, (_, _, v_scale, v_bias) = self._wide()[2], self._wide(moves)
        return np.where(self.kept, v_scale * self._pairs() + scale * self._change(moves) + v_bias, 0)

    def gradients(self, cotangent, change=None, moves=None):
        """For the matrix's cotangent or, given its `change` along `moves`, the gradients' change."""
        x, y, scale, _ = self._wide()
        w = np.where(self.kept, cotangent if change is None else change, 0)
        by_x, by_y = ((w * scale)[..., None] * slope for slope in self._slopes(x, y))
        by_scale = w * self._pairs()
        if change is not None:
            (v_x, v_y, v_scale, _), cotangent = self._wide(moves), np.where(self.kept, cotangent, 0)
            for factor, rows in ((scale, (v_x, v_y)), (v_scale, (x, y))):
                more_x, more_y = ((cotangent * factor)[..., None] * slope for slope in self._slopes(*rows))
                by_x, by_y = by_x + more_x, by_y + more_y
            by_scale = by_scale + cotangent * self._change(moves)
        wide = {"x": by_x.sum(-2), "y": by_y.sum(-3), "scale": by_scale, "bias": w}
        return {name: summed_to(wide[name], np.shape(part)) for name, part in self.parts.items()}


def summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(k for k, extent in enumerate(shape) if extent == 1), keepdims=True)


def random_matrix(rng, kind, n, m, d, batches=((), ()), per_column=True, skip_diagonal=False, dtype=float):
    parts = {
        "x": rng.standard_normal((*batches[0], n, d)) / max(d, 1) ** 0.25,
        "y": rng.standard_normal((*batches[1], m, d)) / max(d, 1) ** 0.25,
        "scale": -rng.uniform(0.3, 0.6, (m,) * per_column),
        "bias": rng.standard_normal((*batches[1], 1, m) if batches[1] else m),
    }
    return Matrix(kind, {name: np.asarray(x, dtype) for name, x in parts.items()}, skip_diagonal)


def on_device(put, arguments):
    return {
        name: x.lazy(put) if isinstance(x, Matrix) else put(x) if isinstance(x, np.ndarray) else x
        for name, x in arguments.items()
    }


def written_out(op, arguments):
    """The arguments of the same call on whole matrices in float64."""
    dense = {}
    for name, x in arguments.items():
        floating = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        dense[name] = x.dense() if isinstance(x, Matrix) else x.astype(float) if floating else x
        if isinstance(x, Matrix) and op is nk.logmeanexp:
            return written_out(None, arguments) | {"where": x.kept & arguments.get("where", True)}
    return dense


def point_of(arguments, wrt):
    pairs = (name.partition(".") for name in wrt)
    return [arguments[name].parts[part] if part else arguments[name] for name, _, part in pairs]


class Reference:
    """Like a `Linearization` with a tuple for `wrt`."""

    def __init__(self, op, arguments, wrt):
        self._arguments, self._wrt = arguments, [name.partition(".")[::2] for name in wrt]
        self._whole = tuple(dict.fromkeys(name for name, _ in self._wrt))
        self._linear = nk.linearize(op, **written_out(op, arguments), wrt=self._whole)
        self.value = self._linear.value

    def _moves(self, v, argument):
        return {part: x for (name, part), x in zip(self._wrt, v, strict=True) if name == argument}

    def _tangents(self, v):
        moves = {name: self._moves(v, name) for name in self._whole}
        return tuple(own[""] if "" in own else self._arguments[k].tangent(own) for k, own in moves.items())

    def largest_terms(self, g, v):
        """That the vjp and hvp sum for the bias and the scale of the first argument, or 1."""
        name, cotangents = self._whole[0], (self._linear.vjp(g), self._linear.hvp(g, self._tangents(v)))
        sizes = np.abs([each[0] for each in cotangents])
        terms = {"bias": sizes, "scale": sizes * np.abs(self._arguments[name]._pairs())}
        return {f"{name}.{part}": x.max(initial=1) for part, x in terms.items()}

    def jvp(self, v):
        return self._linear.jvp(self._tangents(v))

    def vjp(self, g):
        w = dict(zip(self._whole, self._linear.vjp(g), strict=True))
        return tuple(self._arguments[k].gradients(w[k])[part] if part else w[k] for k, part in self._wrt)

    def hvp(self, g, v):
        w = dict(zip(self._whole, self._linear.vjp(g), strict=True))
        change = dict(zip(self._whole, self._linear.hvp(g, self._tangents(v)), strict=True))
        return tuple(
            self._arguments[k].gradients(w[k], change[k], self._moves(v, k))[part] if part else change[k]
            for k, part in self._wrt
        )


def assert_like_reference(device, op, arguments, wrt, tolerance=1e-12, stack=None, cancels=False):
    """The value and every derivative, to a tolerance relative to the largest entry of each or to 1.

    Along a long slice that shares one bias and one scale, the gradient of each `cancels`, in the reference
    too: the bias's may be exactly 0. Their error is then relative to the largest term, as in the contract.
    """
    rng, want = np.random.default_rng(1), Reference(op, arguments, wrt)
    got = device.linearize(op, **on_device(device.put, arguments), wrt=wrt)
    point, value = point_of(arguments, wrt), got.value

    def same(results, wanted, dtypes):
        for name, result, exact, dtype in zip(wrt * 2, results, wanted, dtypes, strict=False):
            assert (np.shape(result), result.dtype) == (np.shape(exact), dtype), name
            size = np.abs(exact)[np.isfinite(exact)].max(initial=least.get(name, 1))
            np.testing.assert_allclose(result, exact, rtol=0, atol=tolerance * size, err_msg=name)

    def directions(*stack):
        g = np.asarray(rng.standard_normal((*stack, *value.shape)), value.dtype)
        return g, tuple(np.asarray(rng.standard_normal((*stack, *x.shape)), x.dtype) for x in point)

    (g, v), dtypes = directions(), [x.dtype for x in point]
    least = want.largest_terms(g, v) if cancels else {}
    same([value, got.jvp(v)], [want.value, want.jvp(v)], [value.dtype] * 2)
    same(got.vjp(g), want.vjp(g), dtypes)
    same(got.hvp(g, v), want.hvp(g, v), dtypes)
    if stack is not None:
        gs, vs = directions(stack)
        each = list(zip(*vs, strict=True))
        same([got.jvp(vs, stacked=True)], [np.stack([want.jvp(v) for v in each])], [value.dtype])
        same(got.vjp(gs, stacked=True), map(np.stack, zip(*map(want.vjp, gs), strict=True)), dtypes)
        changes = zip(*(want.hvp(g, v) for v in each), strict=True)
        same(got.hvp(g, vs, stacked=True), map(np.stack, changes), dtypes)


def parts(argument):
    return tuple(f"{argument}.{part}" for part in ("x", "y", "scale", "bias"))


def calls(rng, matrix, axis):
    """Calls that use the ops' options, by name: the op, its arguments and all that can be in `wrt`."""
    shape = matrix.dense().shape
    dtype, classes = matrix.parts["x"].dtype, shape[axis]

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    masks = {"bias": normal(shape[-2], 1), "where": rng.random(shape) < 0.8, "axis": axis}
    labels = rng.integers(max(classes, 1), size=np.delete(shape, axis))
    soft = (rng.random(shape) * matrix.kept).astype(dtype)
    whole = matrix._replace(skip_diagonal=False)
    other = matrix._replace(parts={name: x * dtype.type(0.8) for name, x in matrix.parts.items()})
    other.parts["scale"] = np.asarray(other.parts["scale"])
    loss = {"input": whole, "axis": axis, "weight": np.exp(normal(classes))}
    return {
        "logsumexp": (nk.logsumexp, {"a": matrix, "axis": axis}, parts("a")),
        "weighted": (
            nk.logsumexp,
            {"a": matrix, "b": np.exp(normal(shape[-1])), "keepdims": True, **masks},
            (*parts("a"), "b", "bias"),
        ),
        "logmeanexp": (nk.logmeanexp, {"a": matrix, **masks}, (*parts("a"), "bias")),
        "softmax": (nk.softmax, {"x": matrix, **masks}, (*parts("x"), "bias")),
        "log_softmax": (nk.log_softmax, {"x": matrix, "axis": axis}, parts("x")),
        "entropy": (nk.entropy_logits, {"x": matrix, "axis": axis, "where": masks["where"]}, parts("x")),
        "labels": (nk.cross_entropy, loss | {"target": labels, "ignore_index": 1}, parts("input")),
        "smoothed": (
            nk.cross_entropy,
            loss | {"target": soft, "label_smoothing": 0.1, "reduction": "none"},
            (*parts("input"), "target"),
        ),
        "kl": (
            nk.kl_div_logits,
            {"input": matrix, "target": other, "axis": axis, "temperature": 2.0},
            (*parts("input"), *parts("target")),
        ),
        "kl to an array": (
            nk.kl_div_logits,
            {"input": normal(*shape), "target": matrix, "axis": axis},
            ("input", *parts("target")),
        ),
        "softmax_matmul": (
            nk.softmax_matmul,
            {"x": matrix, "values": normal(shape[-1], 3), "bias": masks["bias"], "where": masks["where"]},
            (*parts("x"), "values", "bias"),
        ),
    }


CALLS = list(calls(np.random.default_rng(0), random_matrix(np.random.default_rng(0), KINDS[0], 2, 2, 1), -1))
