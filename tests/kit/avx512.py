"""The AVX-512 intrinsics in generic IR, lane by lane as Intel's manual defines them."""

import numpy as np

from numkern._lanes import avx512, exponent, floor, maximum, minimum, select
from numkern._lanes.values import INT32, Vector


def call(name, like, *arguments):
    builder, result = like.builder, like.llvm
    if name == "mask.scalef":
        x, power = (Vector(builder, each) for each in arguments[:2])
        return _scaled(x, floor(power))
    if name == "mask.getexp":
        return _exponent(like)
    if name == "mask.getmant":
        assert arguments[1].constant == 0b1111  # in [0.75, 1.5), and NaN for a negative number
        m = _scaled(like, -_exponent(like))
        m = select((like == 0) | (like == np.inf), 1, select(m < 1.5, m, 0.5 * m))
        return select(like < 0, np.nan, m)
    low, index, high = arguments
    both = Vector(builder, low).pick(range(2 * like.lanes), Vector(builder, high))
    for lane in map(INT32, range(like.lanes)):
        pick = builder.and_(builder.extract_element(index, lane), index.type.element(2 * like.lanes - 1))
        result = builder.insert_element(result, builder.extract_element(both.llvm, pick), lane)
    return Vector(builder, result)


def _exponent(x):
    info = np.finfo(x.dtype)
    n = select(abs(x) < info.tiny, exponent(x * 2.0**info.nmant) - info.nmant, exponent(x))
    return select(x == 0, -np.inf, select(abs(x) < np.inf, n, abs(x)))


def _scaled(x, n):
    """In steps that are normal numbers, the largest last, so that the result is seldom rounded twice."""
    most, steps = np.finfo(x.dtype).maxexp - 2, []
    for _ in range(3):
        steps.insert(0, minimum(maximum(n, -most), most))
        n -= steps[0]
    for step in steps:
        x *= _power_of_two(step)
    return x


def _power_of_two(n):
    info = np.finfo(n.dtype)
    return ((n + (1.5 * 2.0**info.nmant + info.maxexp - 1)).bits() << int(info.nmant)).as_floats()


def emulate(monkeypatch):
    monkeypatch.setattr(avx512, "REGISTER_BYTES", 64)
    monkeypatch.setattr(avx512, "_call", call)
