"""Every declared op and derivative gives the same on the CPU and the GPU, on extreme values too."""

import numpy as np
import pytest
from numpy import inf, nan

from numkern._commands.cases import CASES

from ..kit.derivatives import all_derivatives
from ..kit.devices import Cpu, Gpu

# The others refuse parameters that are not finite, or are not ops themselves.
ARRAY_OPS = [
    name for name in CASES if CASES[name].order and not name.startswith(("gaussian", "kalman", "lazy"))
]


def extreme(rng, x):
    """Ordinary numbers, with a few special ones in most rows and nothing else in some."""
    info = np.finfo(x.dtype)
    special = np.array(
        [-inf, -inf, inf, nan, info.min, -1e30, -1e9, -110, 0, info.smallest_subnormal], x.dtype
    )
    rows = (*x.shape[:-1], 1)
    share = rng.choice([0, 0.1, 0.1, 0.3, 1], rows) if x.ndim > 1 else 0.1
    picks = np.where(rng.random(rows) < 0.5, rng.choice(special, rows), rng.choice(special, x.shape))
    return np.where(rng.random(x.shape) < share, picks, x)


def results(device, case, arrays, settings, g, v):
    linear = device.linearize(case.op, **arrays, **settings, wrt=tuple(arrays))
    return [linear.value, *all_derivatives(linear, g, v)]


def assert_agree(on_gpu, on_cpu, label):
    """Each row to a few hundred eps of its largest number or of 1, and the special values exactly."""
    on_gpu, on_cpu = np.atleast_1d(on_gpu, on_cpu)
    finite = np.isfinite(on_cpu)
    np.testing.assert_array_equal(np.where(finite, 0, on_gpu), np.where(finite, 0, on_cpu), label)
    size = np.abs(np.where(finite, on_cpu, 0))
    size = np.maximum(size.max(-1, keepdims=True, initial=0) if size.ndim > 1 else size, 1)
    error = np.abs(np.where(finite, on_gpu, 0) - np.where(finite, on_cpu, 0))
    assert np.all(error <= 300 * np.finfo(on_cpu.dtype).eps * size), label


@pytest.mark.parametrize("name", ARRAY_OPS)
def test_extreme_values_on_cpu_and_gpu(name, dtype, rng):
    case, gpu = CASES[name], Gpu()
    for shape in case.shapes[:1] or [(400, 12), (0, 12)] + [(3, 0)] * (dtype == "f8"):
        arrays = {key: extreme(rng, x) for key, x in case.build(shape, dtype).items()}
        settings = case.settings(shape, 1, np.asarray)
        value = case.op(**arrays, **settings)
        # Small directions, so that no order of summing a slice overflows.
        g, *v = (rng.choice([0, 0.06, -0.07, 0.01], x.shape).astype(dtype) for x in (value, *arrays.values()))
        both = (results(device, case, arrays, settings, g, tuple(v)) for device in (gpu, Cpu()))
        for number, pair in enumerate(zip(*both, strict=True)):
            assert_agree(*pair, f"result {number} of shape {shape}")
