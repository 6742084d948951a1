"""Draw arrays of any dtype and layout, and hold any call to the promises that all ops make."""

import enum
import math
import os

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from ..kit.accuracy import eps

# Most of an example's time goes on compiling a variant of a kernel, so CI affords few, and
# shrinking a failure would take many minutes.
examples = hypothesis.settings(
    max_examples=int(os.environ.get("NUMKERN_EXAMPLES", "6")), phases=[hypothesis.Phase.generate]
)

# Around the vector widths, and past a tile.
EXTENTS = [3, 1, 33, 2, 0, 7, 16, 31, 64, 97, 256, 700, 5000]
REAL_DTYPES = [
    *map(np.dtype, ["f8", "f4", "f8", "f4", "f2", "i8", "i1", "u2", "?"]),
    np.dtype(ml_dtypes.bfloat16),
]
INDEX_DTYPES = [*map(np.dtype, ["i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"])]


class Values(enum.IntEnum):
    FINITE = 0
    DROPPED = 1  # with -inf, and weights of 0
    SPECIAL = 2  # with +inf, NaN and negative weights too
    ANY_BITS = 3


def _loudly(call):
    """References run with NumPy's warnings off, but no op may warn."""
    return np.errstate(all="warn")(call)


def floating(dtype):
    return np.dtype(float) if dtype.kind in "biu" else dtype.newbyteorder("=")


class Drawer:
    """One example. It remembers the memory behind each of its arrays, with the gaps between entries."""

    def __init__(self, data):
        self._data, self._memories = data, []
        self.rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
        self.values = self.choice([Values.FINITE, Values.DROPPED, *Values])
        self.dtype = self.choice(REAL_DTYPES)

    def choice(self, options):
        return self._data.draw(st.sampled_from(list(options)))

    def one_in(self, count):
        return self.choice(range(count)) == count - 1

    def shape(self, ranks=range(5), most=70_000):
        shape = []
        for _ in range(self.choice(sorted(ranks, key=lambda rank: abs(rank - 2)))):
            room = most // max(math.prod(filter(None, shape)), 1)
            shape.append(self.choice(extent for extent in EXTENTS if extent <= room))
        return tuple(shape)

    def broadcasting_to(self, shape):
        narrow = tuple(1 if self.one_in(3) else extent for extent in shape)
        return narrow[1:] if self.one_in(4) else narrow

    def axes(self, rank):
        if not rank or self.one_in(4):
            return None
        if self.one_in(3):
            return tuple(k - rank * self.choice([0, 1]) for k in range(rank) if self.one_in(2))
        return self.choice(range(-rank, rank))

    def _dtype(self):
        """Mostly the example's own. bfloat16 is never mixed, because NumPy may not promote it."""
        mixed = self.dtype.kind != "V" and self.one_in(4)
        return self.choice(REAL_DTYPES[:-1]) if mixed else self.dtype

    def _sprinkled(self, x, dropped, special):
        dtype = self._dtype()
        if dtype.kind in "biu":
            return self.placed(np.abs(x).astype(dtype) if dtype.kind == "u" else x.astype(dtype))
        if self.values is Values.ANY_BITS:
            return self.placed(np.frombuffer(self.rng.bytes(x.size * dtype.itemsize), dtype).reshape(x.shape))
        if self.values >= Values.DROPPED:
            x[self.rng.random(x.shape) < self.choice([0.3, 0.9])] = dropped
        if self.values >= Values.SPECIAL and x.size:
            x.flat[self.rng.integers(x.size, size=3)] = self.rng.choice(special, 3)
        return self.placed(x.astype(dtype))

    def logits(self, shape):
        return self._sprinkled(np.array(self.rng.normal(0, 2, shape)), -np.inf, [np.inf, np.nan, -0.0])

    def weights(self, shape):
        return self._sprinkled(np.array(self.rng.uniform(0.25, 2, shape)), 0, [-0.5, np.nan, -0.0])

    def numbers(self, shape):
        """Finite, unless the example has special values."""
        return self._sprinkled(np.array(self.rng.normal(0, 2, shape)), 0, [np.inf, -np.inf, np.nan])

    def direction(self, shape, scale=1):
        x = np.array(self.rng.uniform(-1, 1, shape) * scale)
        return self.placed(x.astype(floating(self._dtype())), may_repeat=False)

    def mask(self, shape):
        return self.placed(np.array(self.rng.random(self.broadcasting_to(shape)) < 0.7))

    def placed(self, x, writable=False, may_repeat=True):
        """`x` transposed, strided, reversed, unaligned, byte-swapped, read-only or broadcast."""
        order = self.rng.permutation(x.ndim) if self.one_in(3) else np.arange(x.ndim)
        steps = [self.choice([-1, 2, 1]) if self.one_in(4) else 1 for _ in x.shape]
        dtype = x.dtype.newbyteorder() if x.dtype.kind != "V" and not writable and self.one_in(8) else x.dtype
        extents, start = [x.shape[k] * abs(steps[k]) for k in order], int(self.one_in(6))
        memory = np.full(start + math.prod(extents) * dtype.itemsize, 0xFF, np.uint8)  # NaN, or -1
        view = memory[start:].view(dtype).reshape(extents).transpose(np.argsort(order))
        view = view[(*(slice(None, None, step) for step in steps), ...)]
        view[...] = x
        self._memories.append((memory, memory.copy()))
        if not writable and may_repeat and x.ndim and self.one_in(8):
            view = np.broadcast_to(view[(slice(None),) * self.choice(range(x.ndim)) + (slice(1),)], x.shape)
        view.flags.writeable = writable
        return view

    def out(self, shape, dtype):
        return self.placed(np.full(shape, 7, dtype), writable=True)

    def assert_unchanged(self):
        for memory, before in self._memories:
            np.testing.assert_array_equal(memory, before)

    def result(self, call, shape, dtype):
        """`call(out=...)`, perhaps with an `out`. Nothing else may change, nor the gaps in `out`."""
        out = self.out(shape, dtype) if self.one_in(2) else None
        got = _loudly(call)(out=out)
        assert (got.shape, got.dtype) == (shape, dtype)
        if out is not None:
            assert got is out
            got, out[...] = out.copy(), 7
        self.assert_unchanged()
        return got

    def results(self, call, like):
        """As `result`, for a tuple of gradients."""
        outs = tuple(self.out(x.shape, floating(x.dtype)) for x in like) if self.one_in(2) else None
        got = [np.array(each) for each in _loudly(call)(out=outs)]
        assert [(each.shape, each.dtype) for each in got] == [(x.shape, floating(x.dtype)) for x in like]
        for out in outs or ():
            out[...] = 7
        self.assert_unchanged()
        return got

    def assert_refused(self, error, call, *arguments, **options):
        with pytest.raises(error):
            call(*arguments, **options)
        self.assert_unchanged()

    def assert_faults_refused(self, op, given, shape, dtype, faults):
        """Each of the op's own `faults`, pairs of an error and some arguments, and those common to all."""
        name, out, locked = next(iter(given)), self.out(shape, dtype), self.placed(np.zeros(shape, dtype))
        common = [
            (TypeError, {name: np.zeros(given[name].shape, "U1")}),
            (TypeError, {name: np.ma.masked_array(given[name])}),
            (TypeError, {name: None}),
            (ValueError, {"out": self.out((*shape, 2), dtype)}),
            (ValueError, {"out": locked}),
            ((TypeError, ValueError), {"out": self.out(shape, np.dtype(int))}),
        ]
        for error, changes in common + faults:
            self.assert_refused(error, op, **(given | {"out": out} | changes))

    def assert_bad_directions_refused(self, linear, like, shape, dtype):
        outs = tuple(self.out(x.shape, floating(x.dtype)) for x in like)
        v, long_v = tuple(np.ones(x.shape) for x in like), tuple(np.ones((*x.shape, 2)) for x in like)
        self.assert_refused(ValueError, linear.vjp, np.ones((2, *shape)), out=outs)
        self.assert_refused(ValueError, linear.vjp, out=(*outs[:-1], self.out((2, *like[-1].shape), dtype)))
        self.assert_refused(NotImplementedError, linear.hvp, 1j, v, out=outs)
        self.assert_refused(ValueError, linear.jvp, long_v, out=self.out(shape, dtype))


def wide(x):
    return np.asarray(x).astype(np.float64).astype(np.longdouble)


def working_eps(*dtypes):
    """Half precision is computed in float32."""
    return max(eps(np.promote_types(dtype, np.float32)) for dtype in dtypes)


def assert_agrees(got, want, size=1, precision=float, noise=0):
    """Within a rounding to `got`'s dtype and 64 eps of `size`: this looks for faults, not the last bits."""
    working = working_eps(got.dtype, precision)
    got, want, info = wide(got), np.asarray(want), ml_dtypes.finfo(got.dtype)
    allowed = float(info.eps) * np.abs(want) + (64 * working + noise) * (np.abs(want) + size)
    overflows = np.isinf(got) & (np.sign(got) * want + allowed > float(info.max)) & np.isfinite(want)
    near = np.abs(got - want) <= allowed + float(info.smallest_subnormal)
    right = np.where(np.isfinite(want), near | overflows, (got == want) | np.isnan(got) & np.isnan(want))
    assert right.all(), f"at {np.argwhere(~right)[0]}: {got[~right][0]}, not {want[~right][0]}"
