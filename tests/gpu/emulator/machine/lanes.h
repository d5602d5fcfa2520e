/* What the expressions in ptx/operations.py are written in. as_T reads a register's cell as a T, and of_T makes one. */
#pragma once
#include <math.h>
#include <stdbool.h>

#include "program.h"

#define OPERATION(name) static void name(const char *registers, const int32_t *operands, void *result)
#define SOURCE(Cell, name, number) const Cell *name##_lanes = (const Cell *)(registers + operands[number]);
/* A result may be one of the sources, but it never overlaps one in part. */
#define EVERY_LANE _Pragma("GCC ivdep") for (int lane = 0; lane < LANES; lane++)
#define INLINE static inline __attribute__((always_inline))

#define INTEGER(name, Type, Cell)                                                                                      \
    typedef Type name;                                                                                                 \
    INLINE name as_##name(Cell cell) { return (name)cell; }                                                            \
    INLINE Cell of_##name(name value) { return (Cell)value; }
INTEGER(u8, uint8_t, uint32_t)
INTEGER(s8, int8_t, uint32_t)
INTEGER(u16, uint16_t, uint32_t)
INTEGER(s16, int16_t, uint32_t)
INTEGER(u32, uint32_t, uint32_t)
INTEGER(s32, int32_t, uint32_t)
INTEGER(u64, uint64_t, uint64_t)
INTEGER(s64, int64_t, uint64_t)
INTEGER(pred, uint32_t, uint32_t)
__extension__ typedef unsigned __int128 u128;
__extension__ typedef __int128 s128;
__extension__ typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define BITS_AS(To, From, value) ((union { From from; To to; }){.from = (value)}.to)
INLINE f32 as_f32(u32 cell) { return BITS_AS(f32, u32, cell); }
INLINE f64 as_f64(u64 cell) { return BITS_AS(f64, u64, cell); }
INLINE u64 of_f64(f64 value) { return BITS_AS(u64, f64, value); }
INLINE f32 as_bf16(u32 cell) { return as_f32(cell << 16); }

/* A GPU's NaN has every bit but the sign, which code that works on the bits of floats must be ready for. */
INLINE u32 with_canonical_nan(u32 bits, s32 infinity, s32 nan) {
    return (s32)(bits & nan) > infinity ? (u32)nan : bits;
}
INLINE u32 of_f32(f32 value) { return with_canonical_nan(BITS_AS(u32, f32, value), 0x7F800000, 0x7FFFFFFF); }
/* A macro, so that a double or an integer is rounded once. */
#define of_f16(value) with_canonical_nan(BITS_AS(u16, f16, (f16)(value)), 0x7C00, 0x7FFF)

INLINE u32 of_bf16(f32 value) {
    u32 bits = of_f32(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* By masks, because GCC vectorises neither a conversion of _Float16 nor a choice between floats. */
INLINE f32 as_f16(u32 cell) {
    s32 magnitude = cell & 0x7FFF;
    u32 is_subnormal = -(magnitude < 0x400), is_finite = -(magnitude < 0x7C00);
    u32 normal = ((magnitude << 13) + ((127 - 15) << 23)) | (~is_finite & 0x7F800000);
    u32 subnormal = BITS_AS(u32, f32, magnitude * 0x1p-24f);
    return as_f32((cell & 0x8000) << 16 | (is_subnormal & subnormal) | (~is_subnormal & normal));
}

/* As in <tgmath.h>, whose macros take long to compile. */
#define BY_TYPE(function, a) _Generic(a, f32: function##f, f64: function)
#define fma(a, b, c) BY_TYPE(fma, a)(a, b, c)
#define fabs(a) BY_TYPE(fabs, a)(a)
#define sqrt(a) BY_TYPE(sqrt, a)(a)
#define rint(a) BY_TYPE(rint, a)(a)
#define trunc(a) BY_TYPE(trunc, a)(a)
#define floor(a) BY_TYPE(floor, a)(a)
#define ceil(a) BY_TYPE(ceil, a)(a)

INLINE u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

INLINE u64 unsigned_field(u64 value, u32 start, u32 length) {
    return start < 64 ? value >> start & low_bits(length) : 0;
}

INLINE s64 signed_field(s64 value, u32 start, u32 length) {
    u32 spare = length < 64 ? 64 - length : 0;
    return length ? (s64)((u64)(value >> (start < 64 ? start : 63)) << spare) >> spare : 0;
}

INLINE u64 insert_field(u64 field, u64 into, u32 start, u32 length) {
    return start < 64 ? (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : into;
}

INLINE u64 reverse_bits(u64 value, int count) {
    u64 reversed = 0;
    for (int bit = 0; bit < count; bit++) reversed = reversed << 1 | (value >> bit & 1);
    return reversed;
}

/* Each digit of the selector names a byte, and its top bit asks for that byte's sign instead. */
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, selector >>= 4) {
        s8 byte = (s8)((selector & 4 ? high : low) >> 8 * (selector & 3));
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * place;
    }
    return result;
}

INLINE u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}
