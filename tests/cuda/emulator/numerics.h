/* PTX's types and the arithmetic that C has no operator for. */
#include <fenv.h>
#include <float.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

/* A register is 64 raw bits: as_T reads it as a T, and from_T gives the bits to store. */
#define INTEGER(name, type) \
    typedef type name; \
    static inline name as_##name(uint64_t bits) { return bits; } \
    static inline uint64_t from_##name(name value) { return value; }
#define INTEGERS(n) INTEGER(b##n, uint##n##_t) INTEGER(u##n, uint##n##_t) INTEGER(s##n, int##n##_t)
INTEGERS(8) INTEGERS(16) INTEGERS(32) INTEGERS(64)
typedef __int128 s128;
typedef unsigned __int128 u128;
typedef bool pred;
typedef float f32;
typedef double f64, f16, bf16; /* halves are held exactly, and rounded when stored */

static inline pred as_pred(u64 bits) { return bits & 1; }
static inline u64 from_pred(pred value) { return value; }
static inline f32 as_f32(u64 bits) { return (union { u32 bits; f32 value; }){.bits = bits}.value; }
static inline u64 from_f32(f32 value) { return (union { u32 bits; f32 value; }){.value = value}.bits; }
static inline f64 as_f64(u64 bits) { return (union { u64 bits; f64 value; }){.bits = bits}.value; }
static inline u64 from_f64(f64 value) { return (union { u64 bits; f64 value; }){.value = value}.bits; }
static inline bf16 as_bf16(u64 bits) { return as_f32(bits << 16); }

static inline f16 as_f16(u64 bits) {
    f64 size = as_f32((bits & 0x7fff) << 13) * 0x1p112;
    if ((bits & 0x7c00) == 0x7c00) size = bits & 0x3ff ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

/* Round to nearest even in a 16-bit format with `digits` stored bits of significand. */
static inline u64 to_half(f64 value, int digits) {
    if (isnan(value)) return 0x7fff;
    int bias = (1 << (14 - digits)) - 1;
    int exponent = (int)(from_f64(fabs(value)) >> 52) - 1023;
    u64 sign = signbit(value) ? 0x8000 : 0;
    if (exponent > bias) return sign | (2 * bias + 1) << digits;
    if (exponent < 1 - bias) exponent = 1 - bias;
    /* The significand's leading one, and any carry from rounding, add into the exponent field. */
    return sign | (((exponent + bias - 1) << digits) + (int)rint(ldexp(fabs(value), digits - exponent)));
}
static inline u64 from_f16(f16 value) { return to_half(value, 10); }
static inline u64 from_bf16(bf16 value) { return to_half(value, 7); }

#define OP_add(a, b) ((a) + (b))
#define OP_sub(a, b) ((a) - (b))
#define OP_mul(a, b) ((a) * (b))
#define OP_and(a, b) ((a) & (b))
#define OP_or(a, b) ((a) | (b))
#define OP_xor(a, b) ((a) ^ (b))
#define OP_min(a, b) ((a) < (b) ? (a) : (b))
#define OP_max(a, b) ((a) > (b) ? (a) : (b))
#define OP_exch(a, b) (b)
#define OP_inc(a, b) ((a) >= (b) ? 0 : (a) + 1)

#define TEST_eq(a, b) (a == b)
#define TEST_ne(a, b) (a < b || a > b) /* false for NaN, unlike != */
#define TEST_lt(a, b) (a < b)
#define TEST_le(a, b) (a <= b)
#define TEST_gt(a, b) (a > b)
#define TEST_ge(a, b) (a >= b)
#define TEST_lo TEST_lt
#define TEST_ls TEST_le
#define TEST_hi TEST_gt
#define TEST_hs TEST_ge
#define TEST_equ !TEST_ne
#define TEST_neu !TEST_eq
#define TEST_ltu !TEST_ge
#define TEST_leu !TEST_gt
#define TEST_gtu !TEST_le
#define TEST_geu !TEST_lt
#define TEST_nan isunordered
#define TEST_num !isunordered

#define JOIN(low, high) ((u64)(high) << 32 | (u32)(low))
static inline int bit_length(u64 a) { return a ? 64 - __builtin_clzll(a) : 0; }
static inline u64 low_bits(int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

static inline u64 reverse_bits(u64 a) {
    u64 result = 0;
    for (int i = 0; i < 64; i++) result = result << 1 | (a >> i & 1);
    return result;
}

static inline u64 extract_field(s128 a, int start, int length, bool is_signed) {
    u64 field = a >> OP_min(start, 64) & low_bits(length);
    bool negative = is_signed && length && (a >> OP_min(start + length - 1, 64) & 1);
    return negative ? field | ~low_bits(length) : field;
}

static inline u64 insert_field(u64 field, u64 into, int start, int length) {
    return start < 64 ? (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : into;
}

static inline u32 permute_bytes(u64 bytes, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = bytes >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

static inline u32 look_up_bits(u32 a, u32 b, u32 c, u8 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

enum { ROUND_rn = FE_TONEAREST, ROUND_rz = FE_TOWARDZERO, ROUND_rm = FE_DOWNWARD, ROUND_rp = FE_UPWARD };
#ifdef __x86_64__
/* Every expf rounds down once, and fesetround is slow because it also sets the unused x87 unit. */
#define set_rounding(mode) __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x6000) | (mode) << 3)
#else
#define set_rounding fesetround
#endif

#define WHOLE_rni rint
#define WHOLE_rzi trunc
#define WHOLE_rmi floor
#define WHOLE_rpi ceil
#define FLUSH(x) (fabs(x) < _Generic(x, f32: FLT_MIN, f64: DBL_MIN) ? (x) * 0 : (x))
#define SATURATE(x) ((x) > 1 ? 1 : (x) > 0 ? (x) : 0)
#define TO_INTEGER(T, S, x) to_integer(x, 8 * sizeof(T), (T)-1 < 0, !strcmp(#S, "f64"))

static inline u64 to_integer(f64 whole, int bits, bool is_signed, bool from_double) {
    if (isnan(whole)) return from_double || bits == 64 ? 1ull << (bits - 1) : 0;
    f64 limit = 2.0 * (1ull << (bits - is_signed - 1));
    if (whole >= limit) return low_bits(bits - is_signed);
    if (whole < 0) return is_signed ? (s64)OP_max(whole, -limit) : 0;
    return whole;
}

/* A GPU's float32 arithmetic yields only this NaN, which rounding by integer addition turns into -0. */
static inline f32 canonical(f32 x) { return isnan(x) ? as_f32(0x7fffffff) : x; }

/* Unlike fmin and fmax, these must put -0 below +0. */
static inline f64 float_min(f64 a, f64 b) { return a < b || isnan(b) || (a == b && signbit(a)) ? a : b; }
static inline f64 float_max(f64 a, f64 b) { return a > b || isnan(b) || (a == b && signbit(b)) ? a : b; }

/* A repeatable error in [-1, 1]. Exact results get none, since kernels rely on ex2(0) being 1. */
static inline f64 noise(f64 exact) {
    return (f32)exact == exact ? 0 : (s64)(from_f64(exact) * 0x9e3779b97f4a7c15) * 0x1p-63;
}
static inline f64 blur(f64 exact, f64 relative) { return exact * (1 + relative * noise(exact)); }

/* The bound is absolute near 1, where the result therefore has few correct digits. */
static inline f64 approximate_log2(f64 a) {
    f64 exact = log2(a);
    return fabs(exact) < 1 ? exact + 0x1p-23 * noise(exact) : blur(exact, 0x1p-23);
}

static inline f64 upper_word(f64 x) { return isnan(x) ? x : as_f64(from_f64(x) >> 32 << 32); }
