"""Every slice op and derivative on random shapes, strides and broadcasts, beside a clean copy's result."""

import numpy as np
import pytest

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_close
from ..kit.derivatives import all_derivatives

EXTENTS = [0, 1, 1, 2, 3, 4, 5, 7, 16, 31, 33, 64, 97, 256, 700, 3000]


def scrambled(rng, x):
    """The same numbers, in any order of axes, each axis reversed or strided at random."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 1, -1, 2], x.ndim)
    memory = np.full([x.shape[k] * abs(steps[k]) for k in order], np.nan).transpose(np.argsort(order))
    view = memory[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


def random_call(rng, op):
    shape = (10**9,)
    while np.prod(shape) > 60_000:
        shape = tuple(rng.choice(EXTENTS, rng.integers(1, 5)).tolist())
    narrow = tuple(extent if rng.random() < 0.6 else 1 for extent in shape)
    x, other = 3 * rng.standard_normal(shape), rng.uniform(0.1, 2, narrow)
    axes = tuple(k for k in range(len(shape)) if rng.random() < 0.5)
    if op == "logcumsumexp":
        return {"x": x}, {
            "axis": rng.integers(len(shape)),
            "reverse": rng.integers(2),
            "exclusive": rng.integers(2),
        }
    if op == "logsumexp":
        return {"a": x, "b": other}, {"axis": axes, "keepdims": rng.integers(2)}
    if op in ("softmax", "log_softmax"):
        return {"x": x}, {"axis": axes, "where": other > 0.4}
    return {"input": x, "target": other}, {"axis": axes} | ({"reduction": "sum"} if op == "kl_div" else {})


# The code for layouts is shared, and this op is the dearest to compile.
DEAREST = pytest.param("kl_div_logits", marks=pytest.mark.slow)


@pytest.mark.parametrize("op", ["logsumexp", "softmax", "log_softmax", "logcumsumexp", "kl_div", DEAREST])
def test_any_layout_gives_the_result_of_a_clean_copy(op, rng):
    for _ in range(60):
        point, options = random_call(rng, op)
        clean = nk.linearize(getattr(nk, op), **point, **options, wrt=tuple(point))
        g, v = (
            rng.standard_normal(np.shape(clean.value)),
            [rng.standard_normal(x.shape) for x in point.values()],
        )
        point = {name: scrambled(rng, x) for name, x in point.items()}
        out = scrambled(rng, np.zeros(g.shape)) if g.ndim else np.zeros(())
        linear = nk.linearize(getattr(nk, op), **point, **options, wrt=tuple(point))
        directions = scrambled(rng, g) if g.ndim else g, tuple(scrambled(rng, each) for each in v)
        got = getattr(nk, op)(**point, **options, out=out), *all_derivatives(linear, *directions)
        for result, want in zip(got, (clean.value, *all_derivatives(clean, g, tuple(v))), strict=True):
            np.testing.assert_allclose(result, want, rtol=1e-11, atol=1e-11, strict=True)


# Half vectors with and without a tail, tiled too; whole slices in narrowed tiles; and crowded lines.
@pytest.mark.parametrize(
    "shape", [(90, 40, 11), (30, 40, 40), (1, 3000, 20), (1, 250, 300), (2, 40, 512)], ids=str
)
@pytest.mark.parametrize("op", ["logsumexp", "softmax", "logcumsumexp"])
def test_large_arrays_along_a_middle_axis(op, shape, dtype, rng):
    x = (3 * rng.standard_normal(shape)).astype(dtype)
    x[rng.random(shape) < 0.1] = -np.inf
    assert_close(getattr(nk, op)(x, 1), getattr(reference, op)(reference.wide(x), 1), multiple=8)
