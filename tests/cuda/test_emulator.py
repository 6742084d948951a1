"""The emulator computes what NumPy does, and catches the faults planted here."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from .emulator import Fault, Program, Region, UnsupportedPTX

both_orders = pytest.mark.parametrize("reverse", [False, True])


def kernel(body, arrays=1, declarations="", directive=""):
    """Wrap PTX in a kernel where %p0, %p1, ... point at the arrays, %i counts threads and %t is %tid.x."""
    parameters = ", ".join(f".param .u64 array{n}" for n in range(arrays))
    loads = "".join(f"ld.param.u64 %p{n}, [array{n}];" for n in range(arrays))
    return Program(f"""
        .version 8.0
        .target sm_80
        .address_size 64
        {declarations}
        .visible .entry test({parameters}) {directive} {{
            .reg .b64 %p<{arrays}>, %a, %x<6>;
            .reg .b32 %i, %t, %r<6>;
            .reg .pred %q;
            {loads}
            mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x;
            mad.lo.u32 %i, %r0, %r1, %t;
            {body}
            ret;
        }}""")


def launch(program, grid, block, *arrays, reverse=False):
    regions = [Region(array.ctypes.data, array.nbytes, array.flags.writeable) for array in arrays]
    program.launch(grid, block, [region.address for region in regions], regions, reverse)


def per_thread(body, block, grid=1, reverse=False, **options):
    """Return what each thread leaves in %r2."""
    out = np.zeros(grid * block, np.int32)
    program = kernel(body + "mad.wide.u32 %a, %i, 4, %p0; st.u32 [%a], %r2;", **options)
    launch(program, grid, block, out, reverse=reverse)
    return out


def apply(opcode, dtype, *inputs):
    """Apply one instruction to arrays, element by element."""
    out = np.zeros(len(inputs[0]), dtype)
    body = ""
    for n, array in enumerate(inputs, start=1):
        body += f"mad.wide.u32 %a, %i, {array.itemsize}, %p{n}; ld.b{8 * array.itemsize} %x{n}, [%a];"
    body += f"{opcode} {', '.join(f'%x{n}' for n in range(len(inputs) + 1))};"
    body += f"mad.wide.u32 %a, %i, {out.itemsize}, %p0; st.b{8 * out.itemsize} [%a], %x0;"
    launch(kernel(body, 1 + len(inputs)), len(out), 1, out, *inputs)
    return out


def operands(dtype, count):
    """Every combination of the edge values, then random bits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = [0.0, -0.0, 1, -2.5, 0.5, np.inf, -np.inf, np.nan, info.max, info.tiny / 4]
    else:
        edges = [0, 1, 7, np.iinfo(dtype).min, np.iinfo(dtype).max, ~dtype.type(0)]
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*[np.array(edges, dtype)] * count)
    arrays = [np.append(grid, np.frombuffer(rng.bytes(2000 * dtype.itemsize), dtype)) for grid in grids]
    # NumPy's fmin and fmax treat signalling NaNs differently from one platform to the next.
    return (
        [np.where(array != array, array[0] + np.nan, array) for array in arrays]
        if dtype.kind == "f"
        else arrays
    )


@pytest.mark.parametrize(
    ("opcode", "dtype", "count", "reference"),
    [
        ("add.f32", "f4", 2, np.add),
        ("mul.rn.f64", "f8", 2, np.multiply),
        ("div.rn.f32", "f4", 2, np.divide),
        ("sqrt.rn.f64", "f8", 1, np.sqrt),
        ("min.f64", "f8", 2, np.fmin),
        ("max.f32", "f4", 2, np.fmax),
        ("max.NaN.f32", "f4", 2, np.maximum),
        ("copysign.f32", "f4", 2, lambda a, b: np.copysign(b, a)),
        ("setp.ne.f32", "f4", 2, lambda a, b: (a < b) | (a > b)),
        ("setp.geu.f64", "f8", 2, lambda a, b: ~(a < b)),
        ("cvt.rni.f32.f32", "f4", 1, np.rint),
        ("cvt.rmi.f64.f64", "f8", 1, np.floor),
        ("cvt.sat.f32.f32", "f4", 1, lambda a: np.nan_to_num(a).clip(0, 1)),
        ("abs.ftz.f32", "f4", 1, lambda a: np.where(abs(a) < 2.0**-126, 0, abs(a))),
        (
            "cvt.rzi.s32.f32",
            "f4",
            1,
            lambda a: np.nan_to_num(a).astype("f8").clip(-(2**31), 2**31 - 1).astype("i4"),
        ),
        ("cvt.rn.f32.s64", "i8", 1, lambda a: a.astype("f4")),
        ("cvt.s64.s16", "i2", 1, lambda a: a.astype("i8")),
        ("cvt.rn.f16.f32", "f4", 1, lambda a: a.astype("f2")),
        ("cvt.f32.f16", "f2", 1, lambda a: a.astype("f4")),
    ],
)
def test_instruction_matches_numpy(opcode, dtype, count, reference):
    with np.errstate(all="ignore"):
        inputs = operands(dtype, count)
        expected = reference(*inputs)
    assert_array_equal(apply(opcode, expected.dtype, *inputs), expected)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize(
    ("opcode", "dtype", "count", "reference"),
    [
        ("mul.lo.u16", "u2", 2, lambda a, b: a * b),
        ("mul.hi.s64", "i8", 2, lambda a, b: a * b >> 64),
        ("mul.hi.u64", "u8", 2, lambda a, b: a * b >> 64),
        ("div.s64", "i8", 2, lambda a, b: quotient(a, b) if b else -1),
        ("rem.s32", "i4", 2, lambda a, b: a - b * quotient(a, b) if b else -1),
        ("shr.s32", "i4", 2, lambda a, b: a >> b % 2**32),
        ("shl.b32", "u4", 2, lambda a, b: a << min(b, 32)),
        ("clz.b32", "u4", 1, lambda a: 32 - a.bit_length()),
        ("popc.b32", "u4", 1, int.bit_count),
        ("brev.b32", "u4", 1, lambda a: int(f"{a:032b}"[::-1], 2)),
        ("shf.l.wrap.b32", "u4", 3, lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("bfe.u32", "u4", 3, lambda a, b, c: (a >> b % 256) % 2 ** (c % 256)),
    ],
)
def test_instruction_matches_python_integers(opcode, dtype, count, reference):
    inputs = operands(dtype, count)
    exact = [reference(*values) % 2**64 for values in zip(*(x.tolist() for x in inputs), strict=True)]
    assert_array_equal(apply(opcode, dtype, *inputs), np.array(exact, "u8").astype(dtype))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("bfe.s32 %r2, 0xA50, 8, 4;", 0xFFFFFFFA),
        ("bfi.b32 %r2, 0xAB, 0x11111111, 8, 4;", 0x11111B11),
        ("prmt.b32 %r2, 0x33221100, 0x87665544, 0xF714;", 0xFF871144),
        ("lop3.b32 %r2, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("min.f32 %r2, 0f00000000, 0f80000000;", 0x80000000),
        ("max.f32 %r2, 0f80000000, 0f00000000;", 0),
        ("fma.rn.f32 %r2, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),
        ("cvt.rn.bf16x2.f32 %r2, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("cvt.rn.bf16x2.f32 %r2, 0f7F7FFFFF, 0f00008001;", 0x7F800001),
        ("mov.b32 %r2, 0x12345678; {.reg .b16 l, h; mov.b32 {l, h}, %r2; mov.b32 %r2, {h, l};}", 0x56781234),
        ("mov.b32 %r2, 1; {.reg .b32 %r2; mov.b32 %r2, 2;}", 1),
        ("{.local .b8 b[1]; st.local.u8 [b], 0x80; ld.local.s8 %r2, [b];}", 0xFFFFFF80),
    ],
)
def test_known_bits(body, expected):
    assert per_thread(body, 1).view("u4")[0] == expected


def test_directed_rounding_brackets_the_exact_product():
    a, b = np.random.default_rng(0).normal(size=(2, 1000)).astype("f4")
    down, up, inward, nearest = (apply(f"mul.{mode}.f32", "f4", a, b) for mode in ("rm", "rp", "rz", "rn"))
    exact = a.astype("f8") * b
    assert np.all((down < exact) & (exact < up))
    assert_array_equal(np.nextafter(down, np.float32(np.inf)), up)
    assert_array_equal(inward, np.where(exact > 0, down, up))
    assert_array_equal(nearest, a * b)


@pytest.mark.parametrize(
    ("name", "reference", "ulps"), [("ex2", np.exp2, 2), ("rcp", np.reciprocal, 1), ("lg2", np.log2, 4)]
)
def test_approximations_are_inexact_within_their_bound(name, reference, ulps):
    x = np.linspace(2, 60, 5000, dtype="f4")
    exact = reference(x.astype("f8"))
    result = apply(f"{name}.approx.ftz.f32", "f4", x)
    assert 0.75 < np.max(abs(result - exact) / np.spacing(exact.astype("f4"))) <= ulps
    assert result[0] == exact[0]


@both_orders
@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shuffle(mode, width, reverse):
    control = (32 - width) << 8 | (0 if mode == "up" else 31)
    body = f"shfl.sync.{mode}.b32 %r2|%q, %t, 3, {control}, -1; @!%q not.b32 %r2, %r2;"
    t = np.arange(64)
    source = {"up": t - 3, "down": t + 3, "bfly": t ^ 3, "idx": t // width * width + 3}[mode]
    expected = np.where(source // width == t // width, source, ~t)
    assert_array_equal(per_thread(body, 64, reverse=reverse), expected)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("vote.sync.ballot.b32 %r2, %q, -1;", [-1, 7]),
        ("vote.sync.all.pred %q, %q, -1; selp.b32 %r2, 1, 0, %q;", [1, 0]),
        ("vote.sync.any.pred %q, %q, -1; selp.b32 %r2, 1, 0, %q;", [1, 1]),
        ("bar.red.popc.u32 %r2, 0, %q;", [35, 35]),
    ],
)
def test_vote(instruction, expected):
    assert_array_equal(per_thread("setp.lt.u32 %q, %t, 35;" + instruction, 64), np.repeat(expected, 32))


def test_reverse_flips_blocks_warps_and_lanes():
    body, counter = "atom.global.add.u32 %r2, [counter], 1;", ".global .u32 counter = 5;"
    tickets = 5 + np.arange(3 * 40)
    assert_array_equal(per_thread(body, 40, 3, declarations=counter), tickets)
    assert_array_equal(per_thread(body, 40, 3, reverse=True, declarations=counter), tickets[::-1])


def test_a_block_waits_for_an_earlier_one_by_sleeping():
    """Each block counts its naps until it is its turn."""
    body = """
        bar.sync 0; mov.u32 %r2, 0;
        LOOK: ld.acquire.gpu.global.u32 %r3, [turn]; setp.ne.u32 %q, %r3, %i;
        @%q nanosleep.u32 1; @%q add.u32 %r2, %r2, 1; @%q bra LOOK;
        red.add.u32 [turn], 1;"""
    turn = ".global .u32 turn = 0;"
    assert_array_equal(per_thread(body, 1, 6, declarations=turn), [0, 1, 2, 3, 0, 1])
    with pytest.raises(Fault, match="deadlock"):  # block 0 never gets a place
        per_thread(body, 1, 6, reverse=True, declarations=turn)


@pytest.mark.parametrize(("barrier", "partner"), [("bar.sync 0;", 32), ("bar.warp.sync -1;", 1)])
def test_missing_barrier_changes_the_result(barrier, partner):
    exchange = f"""
        .shared .align 4 .b8 cells[256]; mov.u32 %r3, cells;
        mad.lo.u32 %r4, %t, 4, %r3; st.shared.u32 [%r4], %t;
        {barrier}
        xor.b32 %r5, %t, {partner}; mad.lo.u32 %r4, %r5, 4, %r3; ld.shared.u32 %r2, [%r4];"""
    for reverse in (False, True):
        assert_array_equal(per_thread(exchange, 64, reverse=reverse), np.arange(64) ^ partner)
    racy = exchange.replace(barrier, "")
    assert not np.array_equal(per_thread(racy, 64), per_thread(racy, 64, reverse=True))


@pytest.mark.parametrize(
    "body",
    [
        "setp.eq.u32 %q, %i, 0; @%q mov.b32 %r2, 0;",
        "setp.ne.u32 %q, %i, 0; @%q bra SKIP; mov.b32 %r2, 0; SKIP:",
        ".shared .b32 v; setp.eq.u32 %q, %i, 0; @%q st.shared.b32 [v], 0; ld.shared.b32 %r2, [v];",
        ".local .b32 v; setp.eq.u32 %q, %i, 0; @%q st.local.b32 [v], 0; ld.local.b32 %r2, [v];",
    ],
)
def test_unset_storage_is_nan_in_every_block(body):
    assert_array_equal(per_thread(body, 1, grid=2).view("f4"), [0, np.nan])


def test_vectors_tables_and_calls():
    declarations = """
        .const .align 16 .u32 table[4] = {1, 2, 3};
        .func (.param .b32 result) twice(.param .b32 value) {
            .reg .b32 %r2;
            ld.param.b32 %r2, [value]; add.s32 %r2, %r2, %r2; st.param.b32 [result+0], %r2; ret;
        }"""
    call = "{ .param .b32 in; .param .b32 out; st.param.b32 [in], %r2; call.uni (out), twice, (in);"
    call += "ld.param.b32 %r2, [out]; }"
    body = f"ld.const.v4.u32 {{%r1, %r2, %r3, %r4}}, [table]; {call} {call}"
    body += "st.global.cs.v4.u32 [%p0], {%r4, %r3, %r2, %r1};"
    out = np.ones(4, "u4")
    launch(kernel(body, declarations=declarations), 1, 1, out)
    assert_array_equal(out, [0, 3, 8, 1])


@both_orders
@pytest.mark.parametrize(
    ("kind", "planted"),
    [
        ("out of bounds", "@%q ld.global.u32 %r2, [%p0+64]"),
        ("out of bounds", "@%q st.u8 [%p0+-1], 0"),
        ("out of bounds", "@%q ld.shared.u32 %r2, [first+16]"),
        ("out of bounds", "@%q ld.local.u32 %r2, [stack+16]"),
        ("write to read-only region", "@%q st.global.u32 [%p1], 0"),
        ("write to read-only region", "@%q atom.add.u32 %r2, [%p1], 1"),
        ("misaligned access", "@%q ld.global.nc.v4.f32 {%r2, %r3, %r4, %r5}, [%p0+8]"),
        ("misaligned access", "@%q ld.shared.v2.u32 {%r2, %r3}, [first]"),
        ("shuffle from an absent lane", "@%q shfl.sync.idx.b32 %r2, %t, 0, 31, 32"),
        ("shuffle from an absent lane", "@%q bar.warp.sync 1"),
        ("deadlock", "@%q bar.warp.sync -1"),
        ("trap", "@%q trap"),
    ],
)
def test_planted_fault(kind, planted, reverse):
    variables = (
        ".shared .align 4 .b8 first[16]; .shared .align 4 .b8 second[16]; .local .align 4 .b8 stack[16];"
    )
    program = kernel(f"{variables} setp.eq.u32 %q, %i, 101; {planted}; bar.sync 0;", arrays=2)
    read_only = np.zeros(16, "u4")
    read_only.flags.writeable = False
    with pytest.raises(Fault, match=f"{kind}.* in block 1, thread 37: {re.escape(planted)}"):
        launch(program, 3, 64, np.zeros(16, "u4"), read_only, reverse=reverse)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("divergent barrier", "@%q bar.sync 0; @!%q bar.sync 0;"),
        ("divergent barrier", "@%q ret; bar.sync 0;"),
        ("shuffle from an absent lane", "@%q ret; shfl.sync.bfly.b32 %r2, %t, 1, 31, -1;"),
        ("shuffle from an absent lane", "shfl.sync.down.b32 %r2, %t, 1, 31, -1;"),
        ("deadlock", "SPIN: @%q bra SPIN;"),
        ("deadlock", "NAP: @%q nanosleep.u32 1; @%q bra NAP; bar.sync 0;"),
    ],
)
def test_threads_that_never_meet(kind, body):
    with pytest.raises(Fault) as caught:
        per_thread("setp.eq.u32 %q, %t, 3;" + body, 40)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    "statement",
    [
        "frobnicate.b32 %r2, %t",
        "add.sat.s32 %r2, %t, %t",
        "add.s32 %r2, %t",
        "ld.global.mmio.u32 %r2, [%p0]",
        "ld.global.v2.u32 %r2, [%p0]",
        "bar.sync 0, 32",
        "mov.u32 %r2, %clock",
        "call.uni missing",
        "bra NOWHERE",
        ".extern .shared .b8 dynamic[]",
    ],
)
def test_unknown_text_is_refused_even_if_unreachable(statement):
    with pytest.raises(UnsupportedPTX, match="unknown"):
        kernel(f"ret; {statement};")


@pytest.mark.parametrize(
    ("grid", "block", "directive"),
    [(0, 1, ""), (2**31, 1, ""), (1, 0, ""), (1, 1025, ""), (1, 65, ".maxntid 64, 1, 1")],
)
def test_launch_limits(grid, block, directive):
    with pytest.raises(ValueError, match="must have"):
        launch(kernel("", directive=directive), grid, block, np.zeros(1))


def test_scalar_arguments():
    program = Program("""
        .entry test(.param .u8 flag, .param .u64 out, .param .f32 scale, .param .u64 count) {
            .reg .b64 %out; .reg .b32 %r<2>;
            ld.param.u64 %out, [out]; ld.param.f32 %r0, [scale]; ld.param.u32 %r1, [count+4];
            st.v2.b32 [%out], {%r0, %r1};
        }""")
    out = np.zeros(2, "i4")
    memory = [Region(out.ctypes.data, 8, True)]
    program.launch(1, 1, [np.True_, out.ctypes.data, 1.5, -3 << 32], memory)
    assert (out.view("f4")[0], out[1]) == (1.5, -3)
    for wrong in ([1, 0, 1.5], [256, 0, 1.5, 0], [1, 0, np.float64(1), 0], [1, 0, 1.5, 2.0], [1, 0, 1, 0]):
        with pytest.raises(TypeError, match="argument"):
            program.launch(1, 1, wrong, memory)


def test_python_threads_share_a_program():
    program = kernel(".shared .b32 v; ld.u32 %r2, [%p0]; st.shared.b32 [v], %r2; bar.sync 0;"
                     "ld.shared.b32 %r2, [v]; red.add.u32 [%p0+4], %r2;")  # fmt: skip
    cells = [np.array([n, 0], "u4") for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda cell: launch(program, 500, 128, cell), cells))
    assert [cell[1] for cell in cells] == [500 * 128 * n for n in range(8)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compiled_libdevice_functions(dtype, monkeypatch):
    # numba-cuda 0.30 still refers to this alias, which NumPy 2.5 lacks.
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)
    pytest.importorskip("numba_cuda", reason="compiling kernels to PTX needs numba-cuda")
    from numba import cuda, types

    device = SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)

    def functions(x, out):
        i = cuda.grid(1)
        out[7 * i] = math.exp(x[i])
        out[7 * i + 1] = math.log(x[i])
        out[7 * i + 2] = math.log1p(x[i])
        out[7 * i + 3] = math.expm1(x[i])
        out[7 * i + 4] = math.frexp(x[i])[0]
        out[7 * i + 5] = math.pow(x[i], x[i])
        out[7 * i + 6] = cuda.shfl_xor_sync(0xFFFFFFFF, x[i], 1)

    pointer = types.CPointer(getattr(types, dtype))
    ptx, _ = cuda.compile_ptx(functions, (pointer, pointer), device=False, abi="numba", cc=(8, 0))
    x = np.concatenate(
        [np.geomspace(1e-30, 20, 2040), [0, -1, -2, -50, np.inf, -np.inf, np.nan, 1e30]]
    ).astype(dtype)
    out = np.zeros((len(x), 7), dtype)
    launch(Program(ptx), len(x) // 128, 128, x, out)
    with np.errstate(all="ignore"):
        w = x.astype("f8")
        expected = [
            np.exp(w),
            np.log(w),
            np.log1p(w),
            np.expm1(w),
            np.frexp(w)[0],
            w**w,
            w[np.arange(len(w)) ^ 1],
        ]
        expected = np.array(expected, dtype)
    assert_allclose(out.T, expected, rtol=4 * np.finfo(dtype).eps)
