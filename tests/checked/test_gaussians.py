"""Any use of the Gaussians gives the right answer or the documented error."""

import functools

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import numkern as nk

from ..kit import gaussians as reference
from ..kit.gaussians import FORMS, build, pair, random_parameters, rescaled
from .drawing import Drawer, Values, assert_agrees, examples, floating

STEP = 1e-5


def draw_parameters(draw, form, d, batch):
    rank, dtype = draw.choice([2, 0, 1, 5, 9]), floating(draw.dtype)
    batches = draw.broadcasting_to(batch), draw.broadcasting_to(batch)
    arrays = random_parameters(draw.rng, form, d, *batches, dtype if dtype.itemsize > 2 else "f4", rank)
    if form == "low_rank":
        arrays["cov_diag"] = draw.rng.uniform(0.5, 2, (*draw.broadcasting_to(batch), d)).astype(
            arrays["loc"].dtype
        )
    return {name: draw.placed(array, may_repeat=False) for name, array in arrays.items()}


def check_gradients(draw, linear, f, point, size):
    """Each by a random projection of differences of the reference."""
    g = draw.direction(draw.broadcasting_to(np.shape(linear.value)))
    gradients = draw.results(functools.partial(linear.vjp, g), list(point.values()))
    for (name, x), gradient in zip(point.items(), gradients, strict=True):
        w = reference.allowed(name, draw.rng.uniform(-1, 1, x.shape)) / max(x.shape[-1], 1)
        ends = [f(point | {name: x.astype(float) + step * w}) for step in (STEP, -STEP)]
        slopes = g.astype(float) * (ends[0] - ends[1]) / (2 * STEP)
        scale = np.linalg.norm(np.broadcast_to(size, slopes.shape))
        assert_agrees(np.sum(gradient * w), slopes.sum(), scale, np.result_type(*gradients, "f4"), 1e-7)


@pytest.mark.parametrize("form", ["covariance_matrix", "low_rank", "diagonal"])
@examples
@given(data=st.data())
def test_any_use(form, data):
    draw = Drawer(data)
    d, batch = draw.choice([3, 1, 4, 7, 18, 0]), draw.shape(range(4), most=700)
    p, q = (draw_parameters(draw, each, d, batch) for each in (form, draw.choice(FORMS)))
    x = draw.numbers((*draw.broadcasting_to(batch), d))
    note(f"{p=} {q=} {x=}")
    dtype, distribution = np.result_type(*p.values()), build(**p)

    got = np.asarray(distribution.log_prob(x))
    draws = draw.rng.standard_normal(
        (*distribution.batch_shape, d + p.get("cov_factor", x[..., :0]).shape[-1])
    )
    assert distribution.sample(noise=draw.placed(draws.astype(dtype))).shape == (*distribution.batch_shape, d)
    if draw.values < Values.ANY_BITS:
        gap = x.astype(float) - p["loc"]
        want = np.where(np.isinf(gap).any(-1) & ~np.isnan(gap).any(-1), -np.inf, reference.log_prob(p, x))
        assert_agrees(got, want, 1 + d)
    divergence = reference.kl(p, q)
    assert_agrees(np.asarray(nk.kl_divergence(distribution, build(**q))), divergence, 1 + d)

    if draw.values < Values.SPECIAL and x.dtype.itemsize > 2:
        point = p | {"value": x}
        linear = nk.linearize(distribution.log_prob, x, wrt=tuple(point))
        check_gradients(draw, linear, lambda at: reference.log_prob(at, at["value"]), point, 1 + np.abs(got))
    linear = nk.linearize(nk.kl_divergence, distribution, build(**q), wrt=tuple(pair(p, q)))
    check_gradients(draw, linear, lambda at: reference.kl(*reference.sides(at)), pair(p, q), 1 + divergence)

    draw.assert_refused(ValueError, distribution.log_prob, np.zeros(d + 1))
    draw.assert_refused(TypeError, distribution.log_prob, np.ma.masked_array(x))
    name, last = list(p.items())[-1]
    if last.size:
        draw.assert_refused(ValueError, build, **p | {name: -last})


@examples
@given(data=st.data())
def test_any_scale_with_masked_members(data):
    """A change of units by a power of two is exact. So is a member that is far away and has a weight of 0."""
    draw = Drawer(data)
    dtype, d = np.dtype(draw.choice(["f8", "f4"])), draw.choice([3, 1, 7, 70])
    forms, limits = (draw.choice(FORMS), draw.choice(FORMS)), np.finfo(dtype)
    reach = 0.8 if set(forms) == {"scale_tril"} else 0.4  # every exact result stays finite
    power = int(limits.maxexp * reach * draw.choice([1, -1, 0.5, -0.5]))
    both = pair(*(random_parameters(draw.rng, form, d, (), (4,), dtype) for form in forms))
    both["value"], g = (
        draw.rng.standard_normal((4, d)).astype(dtype),
        np.array([0, *draw.rng.uniform(-1, 1, 3)]),
    )
    masked = rescaled(both, power)
    masked["value"][0] = masked["q.loc"][0] = draw.choice([limits.min, limits.max, -1e9, np.inf])
    note(f"{forms=} {power=} {masked=}")

    def results(at):
        p, q = build("p.", **at), build("q.", **at)
        names = [name for name in at if name != "value"]
        own = ["value", *(name[2:] for name in names if name.startswith("p."))]
        density = nk.linearize(p.log_prob, at["value"], wrt=tuple(own))
        divergence = nk.linearize(nk.kl_divergence, p, q, wrt=tuple(names))
        gradients = dict(zip(own + names, density.vjp(g) + divergence.vjp(g), strict=True))
        return density.value[1:], divergence.value[1:], p.stddev, gradients

    (density, divergence, stddev, gradients), wanted = results(masked), results(both)
    assert_agrees(density, wanted[0].astype(float) - d * power * np.log(2), 1 + d)
    assert_agrees(divergence, wanted[1], 1 + d)
    assert_agrees(np.ldexp(stddev, -power), wanted[2])
    for name, gradient in rescaled(gradients, power).items():
        assert np.isfinite(gradient).all(), name
        assert_agrees(gradient, wanted[3][name], d * (1 + np.abs(wanted[3][name]).max()))
