"""Any op and its derivatives through `@njit` code that sets fastmath, which must make no difference."""

import functools

import numba
import numpy as np

import numkern as nk

from .accuracy import assert_close


def _any_layout(x):
    """A type that every layout converts to, so that a function compiles once."""
    if isinstance(x, tuple):
        return numba.types.Tuple(list(map(_any_layout, x)))
    kind = numba.typeof(x)
    return kind.copy(layout="A", readonly=True) if isinstance(x, np.ndarray) else kind


@functools.cache
def _compiled(source, op, kinds):
    exec(source, scope := {"nk": nk, "op": op})
    return numba.njit(kinds, fastmath=True)(scope["use"])


def _run(body, op, varying, constants, **extra):
    """`body` is a line with `{}` for the op's arguments."""
    words = [f"{name}={name}" for name in varying] + [f"{name}={x!r}" for name, x in constants.items()]
    given = varying | extra
    source = f"def use({', '.join(given)}): {body.format(', '.join(words))}"
    return _compiled(source, op, _any_layout(tuple(given.values())).types)(*given.values())


def compiled_value(op, varying, **constants):
    return _run("return op({})", op, varying, constants)


class CompiledLinearization:
    """Like `nk.linearize(op, **varying, **constants)`."""

    def __init__(self, op, varying, **constants):
        self._call = op, varying, constants

    @property
    def value(self):
        return _run("return nk.linearize(op, {}).value", *self._call)

    def vjp(self, g):
        return _run("return nk.linearize(op, {}).vjp(g)", *self._call, g=g)

    def jvp(self, v):
        return _run("return nk.linearize(op, {}).jvp(v)", *self._call, v=v)

    def hvp(self, g, v):
        return _run("return nk.linearize(op, {}).hvp(g, v)", *self._call, g=g, v=v)


def assert_derivatives_like_python(op, varying, wrt, multiple=64, second=True, **constants):
    """The value and the derivatives for the tuple `wrt`, with `vjp` both before and after the value."""
    rng, theirs = np.random.default_rng(0), nk.linearize(op, **varying, wrt=wrt, **constants)
    g = rng.standard_normal(np.shape(theirs.value))
    v = tuple(rng.standard_normal(np.shape(varying[name])) for name in wrt)
    rest = "at.vjp(g) + (at.value, at.jvp(v)) + at.vjp(g)" + " + at.hvp(g, v)" * second
    ours = _run("at = nk.linearize(op, {}); return " + rest, op, varying, constants | {"wrt": wrt}, g=g, v=v)
    wanted = (
        *theirs.vjp(g),
        theirs.value,
        theirs.jvp(v),
        *theirs.vjp(g),
        *(theirs.hvp(g, v) if second else ()),
    )
    for got, want in zip(ours, wanted, strict=True):
        assert getattr(got, "dtype", want.dtype) == want.dtype
        assert_close(np.asarray(got, want.dtype), want, multiple)
