"""What each instruction means, as C over the helpers in runtime.h and numerics.h.

A form is an opcode with the shape of its operands, such as "add.rn.f32 x,x,x". Patterns must match all of
it, so that a modifier or operand which no rule names is refused.
"""

import functools
import re
from collections import defaultdict
from typing import NamedTuple


class Translation(NamedTuple):
    outputs: int  # how many of the leading operands are written
    code: str


INT = r"\.(?P<T>[su](?P<bits>16|32|64))"
BITS = r"\.(?P<T>b(?P<bits>16|32|64))"
WORD = r"\.(?P<T>[bsu](?P<bits>32|64))"
ANY = r"\.(?P<T>[bsu](?:16|32|64)|f32|f64|pred)"
FTZ = r"(?P<ftz>\.ftz)?"
SAT = r"(?P<sat>\.sat)?"
ROUND = r"\.(?P<round>r[nzmp])"
FLOAT = r"\.(?P<T>f32|f64)"
SINGLE = rf"{FTZ}\.(?P<T>f32)"
TO_INT, FROM_INT = (rf"\.(?P<{name}>[su](?:8|16|32|64))" for name in "TS")
TO_FLOAT, FROM_FLOAT = (rf"\.(?P<{name}>f16|bf16|f32|f64)" for name in "TS")
COMBINE = r"\.(?P<logic>and|or|xor)"
ORDER = r"\.(?P<test>eq|ne|lt|le|gt|ge)"
COMPARE = r"\.(?P<test>(?:eq|ne|lt|le|gt|ge)u?|num|nan)"

# Instructions with one result: the opcode's pattern, the types of the result and of the inputs a, b, c, d,
# and an expression. A group of the pattern can stand for a type, and in braces for its text. W is T at
# twice the width. The groups `round`, `ftz` and `sat` take effect without being mentioned.
EXPRESSIONS = [
    (rf"mov{ANY}", "T T", "a"),
    (rf"selp{ANY}", "T T T pred", "c ? a : b"),
    (r"cvta\.(?P<space>global|const|shared|local)\.u64", "u64 u64", "a + WINDOW_{space}"),
    (r"cvta\.to\.(?P<space>global|const|shared|local)\.u64", "u64 u64", "a - WINDOW_{space}"),
    # Comparisons
    (rf"setp{ORDER}\.(?P<T>[bsu](?:16|32|64))", "pred T T", "TEST_{test}(a, b)"),
    (r"setp\.(?P<test>lo|ls|hi|hs)\.(?P<T>u(?:16|32|64))", "pred T T", "TEST_{test}(a, b)"),
    (rf"setp{COMPARE}{FTZ}{FLOAT}", "pred T T", "TEST_{test}(a, b)"),
    (rf"setp{ORDER}{COMBINE}{INT}", "pred T T pred", "OP_{logic}(TEST_{test}(a, b), c)"),
    (rf"setp{COMPARE}{COMBINE}{FTZ}{FLOAT}", "pred T T pred", "OP_{logic}(TEST_{test}(a, b), c)"),
    (rf"testp\.finite{FLOAT}", "pred T", "isfinite(a)"),
    (rf"testp\.infinite{FLOAT}", "pred T", "isinf(a)"),
    # Integers
    (rf"(?P<op>add|sub|min|max){INT}", "T T T", "OP_{op}(a, b)"),
    (rf"neg{INT}", "T T", "-a"),
    (rf"abs{INT}", "T T", "a < 0 ? -a : a"),
    (rf"mul\.lo{INT}", "T T T", "a * b"),
    (rf"mul\.hi{INT}", "T T T", "({W})a * b >> {bits}"),
    (r"mul\.wide\.(?P<T>[su](?P<bits>16|32))", "W T T", "({W})a * b"),
    (rf"mad\.lo{INT}", "T T T T", "a * b + c"),
    (rf"mad\.hi{INT}", "T T T T", "(({W})a * b >> {bits}) + c"),
    (r"mad\.wide\.(?P<T>[su](?P<bits>16|32))", "W T T W", "({W})a * b + c"),
    # Division by zero is unspecified on a GPU, but must not trap on the host; nor must MIN / -1.
    (rf"div{INT}", "T T T", "b ? ({W})a / b : -1"),
    (rf"rem{INT}", "T T T", "b ? ({W})a % b : -1"),
    # Bits
    (r"(?P<op>and|or|xor)\.(?P<T>b16|b32|b64|pred)", "T T T", "OP_{op}(a, b)"),
    (rf"not{BITS}", "T T", "~a"),
    (r"not\.pred", "pred pred", "!a"),
    (rf"shl{BITS}", "T T u32", "b < {bits} ? a << b : 0"),
    (r"shr\.(?P<T>[bsu](?:16|32|64))", "T T u32", "(s128)a >> OP_min(b, 64)"),
    (r"shf\.l\.wrap\.b32", "b32 b32 b32 u32", "JOIN(a, b) << (c & 31) >> 32"),
    (r"shf\.r\.wrap\.b32", "b32 b32 b32 u32", "JOIN(a, b) >> (c & 31)"),
    (r"shf\.l\.clamp\.b32", "b32 b32 b32 u32", "JOIN(a, b) << OP_min(c, 32) >> 32"),
    (r"shf\.r\.clamp\.b32", "b32 b32 b32 u32", "JOIN(a, b) >> OP_min(c, 32)"),
    (rf"popc{WORD}", "u32 T", "__builtin_popcountll(a)"),
    (rf"clz{WORD}", "u32 T", "{bits} - bit_length(a)"),
    (rf"brev{WORD}", "T T", "reverse_bits(a) >> (64 - {bits})"),
    (r"bfind\.(?P<T>u32|u64)", "u32 T", "bit_length(a) - 1"),
    (r"bfind\.shiftamt\.(?P<T>u(?P<bits>32|64))", "u32 T", "a ? {bits} - bit_length(a) : -1"),
    (r"bfe\.(?P<T>[su](?:32|64))", "T T u8 u8", "extract_field(a, b, c, ({T})-1 < 0)"),
    (rf"bfi{WORD}", "T T T u8 u8", "insert_field(a, b, c, d)"),
    (r"prmt\.b32", "b32 b32 b32 b32", "permute_bytes(JOIN(a, b), c)"),
    (r"lop3\.b32", "b32 b32 b32 b32 u8", "look_up_bits(a, b, c, d)"),
    # Floats
    (rf"(?P<op>add|sub|mul)(?:{ROUND})?{FTZ}{SAT}{FLOAT}", "T T T", "OP_{op}(a, b)"),
    (rf"(?:fma|mad){ROUND}{FTZ}{SAT}{FLOAT}", "T T T T", "fma(a, b, c)"),
    (rf"div{ROUND}{FTZ}{FLOAT}", "T T T", "a / b"),
    (rf"rcp{ROUND}{FTZ}{FLOAT}", "T T", "1 / a"),
    (rf"sqrt{ROUND}{FTZ}{FLOAT}", "T T", "sqrt(a)"),
    (rf"neg{FTZ}{FLOAT}", "T T", "-a"),
    (rf"abs{FTZ}{FLOAT}", "T T", "fabs(a)"),
    (rf"copysign{FLOAT}", "T T T", "copysign(b, a)"),
    (rf"(?P<op>min|max){FTZ}{FLOAT}", "T T T", "float_{op}(a, b)"),
    (rf"(?P<op>min|max){FTZ}\.NaN\.(?P<T>f32)", "T T T", "isunordered(a, b) ? NAN : float_{op}(a, b)"),
    # Approximations. The noise and the final rounding together stay inside the manual's bound.
    (rf"ex2\.approx{SINGLE}", "T T", "blur(exp2((f64)a), 0x1.8p-24)"),
    (rf"lg2\.approx{SINGLE}", "T T", "approximate_log2(a)"),
    (rf"rcp\.approx{SINGLE}", "T T", "blur(1.0 / a, 0x1p-25)"),
    (rf"sqrt\.approx{SINGLE}", "T T", "blur(sqrt((f64)a), 0x1p-24)"),
    (rf"rsqrt\.approx{SINGLE}", "T T", "blur(1 / sqrt((f64)a), 0x1p-24)"),
    (rf"div\.full{SINGLE}", "T T T", "blur((f64)a / b, 0x1p-24)"),
    (
        rf"div\.approx{SINGLE}",
        "T T T",
        "fabs(b) > 0x1p126 ? a * (1 / (b * INFINITY)) : blur((f64)a / b, 0x1p-24)",
    ),
    (r"rcp\.approx(?P<ftz>\.ftz)\.f64", "f64 f64", "upper_word(1 / upper_word(a))"),
    (r"rsqrt\.approx(?P<ftz>\.ftz)\.f64", "f64 f64", "upper_word(1 / sqrt(upper_word(a)))"),
    (r"rsqrt\.approx\.f64", "f64 f64", "1 / sqrt(a)"),
    # Conversions
    (rf"cvt{TO_INT}{FROM_INT}", "T S", "a"),
    (rf"cvt{ROUND}{FLOAT}{FROM_INT}", "T S", "a"),
    (rf"cvt(?:{ROUND})?{FTZ}{SAT}{FLOAT}{FROM_FLOAT}", "T S", "a"),
    (r"cvt\.rn\.(?P<T>f16|bf16)\.(?P<S>b?f16|f32|f64|[su](?:8|16|32))", "T S", "a"),
    (r"cvt\.rn\.(?P<half>f16|bf16)x2\.f32", "b32 f32 f32", "from_{half}(a) << 16 | from_{half}(b)"),
    (rf"cvt\.(?P<whole>r[nzmp]i){FTZ}{SAT}{TO_FLOAT}\.(?P=T)", "T T", "WHOLE_{whole}(a)"),
    (rf"cvt\.(?P<whole>r[nzmp]i){FTZ}{TO_INT}{FROM_FLOAT}", "T S", "TO_INTEGER({T}, {S}, WHOLE_{whole}(a))"),
]

# Threads run one at a time, so every access is already ordered and cache hints change nothing.
HINTS = (
    r"(?:\.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt"
    r"|L1::(?:evict_(?:normal|unchanged|first|last)|no_allocate)|L2::(?:64|128|256)B))*"
)
SPACE = rf"{HINTS}(?:\.(?P<space>global|const|param|shared|local))?{HINTS}"
ELEMENTS = r"(?:\.v(?P<count>[24]))?\.(?P<T>[bsu](?:8|16|32|64)|f32|f64)"
ADDRESS = r"\[x\+x\]"
BARRIER = r"(?:bar|barrier)(?:\.cta)?"

# The rest: the whole form's pattern, the number of outputs, and a statement. R(i) is operand i's bits.
STATEMENTS = [
    (r"bra x", 0, "return step + (s64)R(0);"),
    (r"exit", 0, "return stop(thread, EXITED);"),
    (r"trap", 0, "return stop(thread, TRAP);"),
    (r"membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)", 0, ""),
    (r"mov\.b32 x,\{x,x\}", 1, "R(0) = (u32)R(2) << 16 | (u16)R(1);"),
    (r"mov\.b64 x,\{x,x\}", 1, "R(0) = JOIN(R(1), R(2));"),
    (r"mov\.b64 x,\{x,x,x,x\}", 1, "R(0) = JOIN(R(2) << 16 | (u16)R(1), R(4) << 16 | (u16)R(3));"),
    (r"mov\.b32 \{x,x\},x", 2, "UNPACK(u16, 2);"),
    (r"mov\.b64 \{x,x\},x", 2, "UNPACK(u32, 2);"),
    (r"mov\.b64 \{x,x,x,x\},x", 4, "UNPACK(u16, 4);"),
    (rf"atom{SPACE}\.(?P<op>add|min|max|and|or|xor|exch|inc){WORD} x,{ADDRESS},x", 1,
     "ATOMIC({T}, WINDOW_{space}, 1, OP_{op}(old, ({T})R(3))); R(0) = old;"),
    (rf"atom{SPACE}\.cas{BITS} x,{ADDRESS},x,x", 1,
     "ATOMIC({T}, WINDOW_{space}, 1, old == ({T})R(3) ? R(4) : old); R(0) = old;"),
    (rf"red{SPACE}\.(?P<op>add|min|max|and|or|xor|inc){WORD} {ADDRESS},x", 0,
     "ATOMIC({T}, WINDOW_{space}, 0, OP_{op}(old, ({T})R(2)));"),
    (rf"{BARRIER}\.sync(?:\.aligned)? x", 0, "MEET_BLOCK(0);"),
    (rf"{BARRIER}\.red\.popc\.u32 x,x,x", 1, "MEET_BLOCK(R(2) & 1); R(0) = thread->votes;"),
    (rf"{BARRIER}\.red\.or\.pred x,x,x", 1, "MEET_BLOCK(R(2) & 1); R(0) = thread->votes != 0;"),
    (rf"{BARRIER}\.red\.and\.pred x,x,x", 1, "MEET_BLOCK(R(2) & 1); R(0) = thread->votes == thread->voters;"),
    (r"nanosleep\.u32 x", 0, "SLEEP();"),
    (r"bar\.warp\.sync x", 0, "MEET_WARP(R(0), 0, LANE);"),
    (r"vote\.sync\.(?P<mode>(?:all|any|uni)(?=\.pred)|ballot(?=\.b32))\.(?:pred|b32) x,x,x", 1,
     "MEET_WARP(R(2), R(1) & 1, LANE); R(0) = VOTE_{mode}(thread->votes, thread->voters);"),
    (r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32 x,x,x,x,x", 1, "SHUFFLE(SHUFFLE_{mode}, 1);"),
    (r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32 x\|x,x,x,x,x", 2,
     "SHUFFLE(SHUFFLE_{mode}, 2); R(1) = source >= 0;"),
]  # fmt: skip


@functools.cache
def translate(form):
    """Return the Translation of a form, or None if it is unknown."""
    opcode, _, shape = form.partition(" ")
    if match := re.fullmatch(rf"(?P<op>ld|st){SPACE}{ELEMENTS}", opcode):
        return _transfer(_groups(match), shape)
    for pattern, outputs, statement in STATEMENTS:
        if match := re.fullmatch(pattern, form):
            return Translation(outputs, statement.format_map(_groups(match)))
    for pattern, types, expression in EXPRESSIONS:
        if (match := re.fullmatch(pattern, opcode)) and shape == ",".join("x" for _ in types.split()):
            moves_bits = opcode.startswith(("mov", "selp", "copysign"))
            return _compute(_groups(match), types.split(), expression, moves_bits)
    return None


def _groups(match):
    groups = defaultdict(str, {name: text for name, text in match.groupdict().items() if text})
    if groups["bits"]:
        groups["W"] = f"{groups['T'][0]}{2 * int(groups['bits'])}"
    groups.setdefault("space", "generic")
    return groups


def _transfer(groups, shape):
    count = int(groups["count"] or 1)
    values = "{" + ",".join("x" * count) + "}"
    if count == 1:
        shape = shape.replace(values, "x")
        values = "x"
    arguments = f"{groups['T'].replace('f', 'b')}, {count}, WINDOW_{groups['space']}"
    if groups["op"] == "ld":
        return Translation(count, f"LOAD({arguments});") if shape == f"{values},[x+x]" else None
    return Translation(0, f"STORE({arguments});") if shape == f"[x+x],{values}" else None


def _compute(groups, types, expression, moves_bits):
    result, *inputs = (groups.get(name, name) for name in types)
    # Only volatile keeps the C compiler from moving arithmetic across a change of rounding mode.
    directed = groups["round"] not in ("", "rn")
    qualifier = "volatile " if directed else ""

    def flushed(value, kind):
        # In a conversion, .ftz applies to the float32 side alone.
        applies = groups["ftz"] and (kind == "f32" or {result, *inputs} == {"f64"})
        return f"FLUSH({value})" if applies else value

    lines = [
        f"{qualifier}{kind} {name} = {flushed(f'as_{kind}(R({index}))', kind)};"
        for index, (name, kind) in enumerate(zip("abcd", inputs, strict=False), start=1)
    ]
    compute = f"{qualifier}{result} result = {expression.format_map(groups)};"
    lines += (
        [f"set_rounding(ROUND_{groups['round']});", compute, "set_rounding(ROUND_rn);"]
        if directed
        else [compute]
    )
    value = flushed("result", result)
    if groups["sat"]:
        value = f"SATURATE({value})"
    if result == "f32" and not moves_bits:
        value = f"canonical({value})"
    return Translation(1, "\n".join([*lines, f"R(0) = from_{result}({value});"]))
