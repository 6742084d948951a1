"""Every derivative of every declared example is linear in its tangent or cotangent, at any scale."""

import functools

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from numkern import SparseRows, linearize
from numkern._commands.cases import WARMED
from numkern._op_types.op import OPS
from numkern._op_types.slices.scan import ScanOp

from ..checked.drawing import examples
from ..kit.gaussians import FORMS, build, random_parameters

# `make test-properties` and CI run these.
pytestmark = pytest.mark.slow

CASES = {case.name: case for case in WARMED if case.order}
LAYOUTS = [((9, 40), 1), ((70, 5), 1), ((12, 40), 0), ((2, 3000), 1)]

# How far a kernel's sums may exceed the result and the sum of the direction. A scan's terms are relative to a
# level that lags behind the running maximum.
HEADROOM, SCAN_HEADROOM = 2.0**8, 2.0**20
# A lazy matrix's own tangent must be representable. Its entries may be this many times the parts' tangents.
LAZY_GAIN = 2.0**16
# A Gaussian's error is relative to at least 1. With variances of 1e-18, a tiny cotangent underflows.
FOOTROOM = {"gaussian kl out of range": 2.0**60}


def draw_point(data, case, dtype):
    """The example's arrays, perhaps spread so far that most weights are tiny, and a cotangent."""
    shape, axis = data.draw(st.sampled_from([(shape, 1) for shape in case.shapes] or LAYOUTS))
    (arrays, g), settings = case.inputs(shape, axis, dtype), case.settings(shape, axis, np.asarray)
    # A state-space model with its transition scaled up would explode.
    spread = 1 if "transition_cov" in arrays else data.draw(st.sampled_from([1, 8, 32]))
    return {name: spread * x for name, x in arrays.items()}, settings, g


def draw_directions(data, rng, like):
    """With one entry that is not 0, a result is not hidden behind the larger ones of other entries."""
    directions = [rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape) for x in like]
    if data.draw(st.booleans()):
        chosen = rng.integers(len(like))
        for k, x in enumerate(directions):
            directions[k] = x * (k == chosen) * (np.arange(x.size) == rng.integers(x.size)).reshape(x.shape)
    return tuple(np.asarray(x, each.dtype) for x, each in zip(directions, like, strict=True))


def as_floats(results):
    results = results if isinstance(results, tuple) else (results,)
    return [np.asarray(x.toarray() if isinstance(x, SparseRows) else x, np.float64) for x in results]


def assert_linear(data, derive, direction, headroom, footroom=1, largest_term=0):
    """At both ends of the range and somewhere between. Scaling by a power of two is exact.

    A result that may cancel is judged beside the `largest_term` that it sums.
    """
    info, plain = np.finfo(direction[0].dtype), as_floats(derive(direction))
    sizes = [np.abs(x[np.isfinite(x)]).max(initial=largest_term) for x in plain]
    total = max(1, *sizes) * sum(np.abs(x).sum(dtype=float) for x in direction)
    lowest = info.minexp + 1 + int(np.log2(footroom))
    highest = info.maxexp - int(np.ceil(np.log2(total * headroom)))
    for power in lowest, data.draw(st.integers(lowest, max(lowest, highest))), max(lowest, highest):
        scaled = as_floats(derive(tuple(np.ldexp(x, power) for x in direction)))
        for got, want, size in zip(scaled, plain, sizes, strict=True):
            # Either call may lose what falls under the smallest normal number.
            allowed = np.ldexp(64 * float(info.eps) * size + 4 * float(info.tiny), power) + 4 * float(
                info.tiny
            )
            wrong = np.isfinite(want) & ~(np.abs(got - np.ldexp(want, power)) <= allowed)
            assert not wrong.any(), f"at 2**{power}: {got[wrong][0]}, not {np.ldexp(want[wrong][0], power)}"


@pytest.fixture(autouse=True, scope="module")
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", CASES)
@examples
@given(data=st.data())
def test_derivatives_scale_with_their_direction(name, data):
    case, rng = CASES[name], np.random.default_rng(data.draw(st.integers(0, 2**32)))
    arrays, settings, g = draw_point(data, case, np.dtype(data.draw(st.sampled_from(["f4", "f8"]))))
    linear, (g,) = case.linearize(arrays, settings), draw_directions(data, rng, [g])
    is_scan = isinstance(OPS.get(name.split()[0]), ScanOp)
    headroom = SCAN_HEADROOM if is_scan else HEADROOM
    check = functools.partial(assert_linear, data, headroom=headroom, footroom=FOOTROOM.get(name, 1))
    note("vjp")
    check(lambda own: linear.vjp(*own), (g,))
    v, offered = draw_directions(data, rng, list(arrays.values())), case.calls(arrays, g, settings)
    along_v = {"headroom": headroom * LAZY_GAIN} if name.startswith("lazy") else {}
    if "jvp" in offered:
        note("jvp")
        check(linear.jvp, v, **along_v)
    if "hvp" in offered:
        note("hvp")
        # A huge direction takes log_matmul's exact way, whose terms cancel with other roundings.
        terms = {"largest_term": 1} if name.startswith("log_matmul") else {}
        check(lambda own: linear.hvp(g, own), v, **along_v, **terms)
        check(lambda own: linear.hvp(*own, v), (g,), **along_v, **terms)


@pytest.mark.parametrize("form", FORMS)
@examples
@given(data=st.data())
def test_a_gaussians_forward_and_second_derivatives_do_too(form, data):
    rng, dtype = (
        np.random.default_rng(data.draw(st.integers(0, 2**32))),
        data.draw(st.sampled_from(["f4", "f8"])),
    )
    parameters, x = (
        random_parameters(rng, form, 5, (9,), dtype=dtype),
        rng.standard_normal((4, 1, 5)).astype(dtype),
    )
    linear = linearize(build(**parameters).log_prob, x, wrt=("value", "loc"))
    v, (g,) = draw_directions(data, rng, [x, parameters["loc"]]), draw_directions(data, rng, [linear.value])
    assert_linear(data, linear.jvp, v, HEADROOM)
    assert_linear(data, lambda own: linear.hvp(g, own), v, HEADROOM)
    assert_linear(data, lambda own: linear.hvp(*own, v), (g,), HEADROOM)
