"""The vector functions over their whole range, and the conversions between dtypes."""

import functools
import platform
import re

import ml_dtypes
import numpy as np
import pytest

from numkern import _lanes as simd
from numkern._cpu.planning import plan
from numkern._dispatch import Input, Layout, Result, Task
from numkern._dispatch.plans.lowering import lower
from numkern._ir.stages import Kernel, elementwise
from numkern._lanes.target import HAS_FMA, REGISTER_BYTES

from ..kit import avx512, reference
from ..kit.machine_code import library_of
from ..kit.processes import run_script

FUNCTIONS = ["exp", "expm1", "log", "log1p"]


@functools.cache
def kernel_for(name):
    function = getattr(simd, name, None)
    formula = (lambda x: function(x)) if function else (lambda x: x)
    formula.__qualname__ = name  # the name that it is cached under
    return Kernel(name, elementwise("out")(formula), inputs=("x",))


def apply(name, x, out=None, precision=None):
    out = np.empty_like(x) if out is None else out
    task = Task(
        kernel_for(name),
        x.shape,
        (0,),
        precision or x.dtype,
        (Input("x", "x"),),
        (Result("out", x.shape, out.dtype),),
    )
    layouts = {label: Layout(a.shape, a.strides, a.dtype) for label, a in (("x", x), ("out", out))}
    plan(lower(task, layouts).work)((x, out))
    return out


def samples(dtype, rng):
    """Random bit patterns cover every binade; the rest crowd where reductions switch and limits lie."""
    info = np.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(400_000 * dtype.itemsize), dtype)
    edges = np.array(
        [*np.log([info.max, info.tiny, info.smallest_subnormal]), -1, 1, 0.5**0.5, 2**0.5, 2**0.5 - 1]
    )
    near = edges[:, None] * (1 + float(info.eps) * np.arange(-300, 300))
    spans = [rng.uniform(-span, span, 300_000) for span in (0.01, 1.1, 3, 40, 1.2 * np.log(info.max))]
    limits = [0, np.inf, -np.inf, np.nan, info.max, -info.max, info.tiny, info.smallest_subnormal]
    return np.concatenate(
        [patterns[~np.isnan(patterns)], *(np.ravel(a).astype(dtype) for a in (near, *spans, limits))]
    )


def ulps(got, want):
    with np.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        spacing = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max / 2))
        return (np.abs(got - want) / spacing)[finite]


def as_on_avx512(name, monkeypatch):
    """The name of a twin of this function that takes AVX-512's way, on any processor."""
    if not HAS_FMA:
        pytest.skip("a processor with AVX-512 has FMA")
    avx512.emulate(monkeypatch)
    monkeypatch.setattr(simd, f"emulated_{name}", getattr(simd, name), raising=False)
    return f"emulated_{name}"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_two_ulp(name, dtype, rng):
    x = samples(dtype, rng)
    assert ulps(apply(name, x), getattr(reference, name)(reference.wide(x))).max() <= 2


@pytest.mark.parametrize(("name", "most"), [("exp", 2), ("log", 1.25)])
def test_the_way_of_avx512(name, most, dtype, rng, monkeypatch):
    x = samples(dtype, rng)
    got = apply(as_on_avx512(name, monkeypatch), x)
    assert ulps(got, getattr(reference, name)(reference.wide(x))).max() <= most


def test_log_at_its_limits(dtype):
    x = np.array([1, 0, -0.0, np.inf, -np.inf, -1, -np.finfo(dtype).smallest_subnormal, np.nan], dtype)
    np.testing.assert_array_equal(apply("log", x), [0, -np.inf, -np.inf, np.inf, *[np.nan] * 4])


@pytest.mark.parametrize("emulated", [False, True])
def test_quick_exp(emulated, dtype, rng, monkeypatch):
    name = as_on_avx512("exp_nonpositive", monkeypatch) if emulated else "exp_nonpositive"
    lowest = np.log(np.finfo(dtype).tiny)
    x = np.concatenate([rng.uniform(lowest, 0, 300_000), rng.uniform(-2, 0, 300_000)]).astype(dtype)
    assert np.all(ulps(apply(name, x), reference.exp(reference.wide(x))) <= 1.1 + np.abs(x) / 20)
    limits = np.array([0, -np.inf, np.nan, lowest - 1, -np.finfo(dtype).max], dtype)
    np.testing.assert_array_equal(apply(name, limits), [1, 0, np.nan, 0, 0])


def test_quick_log1p_and_excess(dtype, rng):
    x = np.concatenate([np.exp(rng.uniform(-80, 60, 300_000)), rng.uniform(0, 4, 300_000), [0]]).astype(dtype)
    assert ulps(apply("log1p_moderate", x), reference.log1p(reference.wide(x))).max() <= 2
    assert np.isnan(apply("log1p_moderate", np.array([np.nan, -np.nan], dtype))).all()
    x = np.concatenate([rng.uniform(-1, 1, 2000), 1e-8 * rng.standard_normal(100)]).astype(dtype)
    want = (reference.expm1(reference.exact(x)) - reference.exact(x)).astype(float)
    np.testing.assert_allclose(apply("exp_excess", x), want, rtol=2.5 * np.finfo(dtype).eps)


def test_tails_touch_nothing_beyond_their_end(dtype):
    for length in range(1, 70):
        out = np.full(length + 40, 7, dtype)
        apply("exp", np.zeros(length, dtype), out[3 : 3 + length])
        assert out.tolist() == [7] * 3 + [1] * length + [7] * 37


@pytest.mark.parametrize("half", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_half_precision_conversions_match_numpy(half, rng):
    single = np.dtype(np.float32)
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        widened = every.astype(single)
        ties = (widened[:-1].astype(float) + widened[1:]) / 2
        x = np.concatenate([widened, ties.astype(single), samples(single, rng)])
        narrowed = x.astype(half).astype(single)
    np.testing.assert_array_equal(apply("copy", every, np.empty(every.shape, single), single), widened)
    np.testing.assert_array_equal(apply("copy", x, np.empty(x.shape, half), single).astype(single), narrowed)


def test_the_code_uses_whole_registers():
    from numkern._cpu.runtime.memory import load_first, store_first
    from numkern._lanes.values import FLOAT32, zeros

    def exp_in_place(address, count):
        store_first(address, count, simd.exp(load_first(address, count, zeros(address.builder, FLOAT32))))

    x86 = platform.machine().lower() in ("x86_64", "amd64")
    register = {64: "zmm", 32: "ymm", 16: "xmm"}[REGISTER_BYTES] if x86 else ".4s"
    assert register in library_of(exp_in_place).get_asm_str()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM may lack the x86 back end")
def test_avx512_takes_exp_from_a_table_in_registers():
    """The code is only read, so any x86 processor will do."""
    script = """
        from numkern import _lanes
        from numkern._cpu.runtime.memory import load_first, store_first
        from tests.kit.machine_code import library_of
        from numkern._lanes.values import FLOAT32, FLOAT64, zeros

        def both(address, count):
            for dtype in FLOAT32, FLOAT64:
                x = load_first(address, count, zeros(address.builder, dtype))
                store_first(address, count, _lanes.exp_nonpositive(x))

        print(library_of(both).get_asm_str())
    """
    code = run_script(script, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES="+avx512f,+avx512dq,+fma")
    for suffix in "ps", "pd":
        assert len(re.findall(rf"vperm[it]2{suffix}", code)) == 2
        assert len(re.findall(rf"vscalef{suffix}.*{{z}}", code)) == 2
