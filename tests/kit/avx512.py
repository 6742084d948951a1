"""The two AVX-512 intrinsics in generic IR, lane by lane as Intel's manual defines them."""

import numpy as np

from numkern._lanes import avx512, floor
from numkern._lanes.values import INT32, Vector


def call(name, like, *arguments):
    builder, result = like.builder, like.llvm
    if name == "mask.scalef":
        x, power = (Vector(builder, each) for each in arguments[:2])
        half = floor(floor(power) * 0.5)
        return x * _power_of_two(half) * _power_of_two(floor(power) - half)
    low, index, high = arguments
    both = Vector(builder, low).pick(range(2 * like.lanes), Vector(builder, high))
    for lane in map(INT32, range(like.lanes)):
        pick = builder.and_(builder.extract_element(index, lane), index.type.element(2 * like.lanes - 1))
        result = builder.insert_element(result, builder.extract_element(both.llvm, pick), lane)
    return Vector(builder, result)


def _power_of_two(n):
    info = np.finfo(n.dtype)
    return ((n + (1.5 * 2.0**info.nmant + info.maxexp - 1)).bits() << int(info.nmant)).as_floats()


def emulate(monkeypatch):
    monkeypatch.setattr(avx512, "REGISTER_BYTES", 64)
    monkeypatch.setattr(avx512, "_call", call)
