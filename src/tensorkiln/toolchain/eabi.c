/* The divisions and conversions that 32-bit ARM has no instruction for, as its run-time ABI names them.
 * They take and give floats in the integer registers, and give a quotient together with its remainder. */
#include <stdint.h>

#define TK_HELPER __attribute__((pcs("aapcs")))

typedef uint32_t tk_two_words __attribute__((vector_size(8)));
typedef uint64_t tk_two_longs __attribute__((vector_size(16)));

/* A step for each bit of the quotient. A zero divisor gives zero. */
#define TK_LONG_DIVISION(T, Both, leading_zeros, a, b)                                     \
    T quotient = 0;                                                                        \
    for (int bit = b && a >= b ? leading_zeros(b) - leading_zeros(a) : -1; bit >= 0; bit--) \
        if (a >= b << bit) a -= b << bit, quotient |= (T)1 << bit;                         \
    return (Both){quotient, a}

TK_HELPER tk_two_words __aeabi_uidivmod(uint32_t a, uint32_t b) {
    TK_LONG_DIVISION(uint32_t, tk_two_words, __builtin_clz, a, b);
}

TK_HELPER tk_two_longs __aeabi_uldivmod(uint64_t a, uint64_t b) {
    if ((a | b) >> 32 == 0) return __builtin_convertvector(__aeabi_uidivmod((uint32_t)a, (uint32_t)b), tk_two_longs);
    TK_LONG_DIVISION(uint64_t, tk_two_longs, __builtin_clzll, a, b);
}

static uint64_t tk_negated_if(int is_negative, uint64_t x) { return is_negative ? -x : x; }
static uint64_t tk_magnitude(int64_t x) { return tk_negated_if(x < 0, (uint64_t)x); }

TK_HELPER tk_two_longs __aeabi_ldivmod(int64_t a, int64_t b) {
    tk_two_longs both = __aeabi_uldivmod(tk_magnitude(a), tk_magnitude(b));
    return (tk_two_longs){tk_negated_if((a ^ b) < 0, both[0]), tk_negated_if(a < 0, both[1])};
}

TK_HELPER tk_two_words __aeabi_idivmod(int32_t a, int32_t b) {
    return __builtin_convertvector(__aeabi_ldivmod(a, b), tk_two_words);
}

TK_HELPER uint32_t __aeabi_uidiv(uint32_t a, uint32_t b) { return __aeabi_uidivmod(a, b)[0]; }
TK_HELPER int32_t __aeabi_idiv(int32_t a, int32_t b) { return (int32_t)__aeabi_idivmod(a, b)[0]; }

/* The bits that are shifted out leave a mark in the lowest, so the one rounding sees whether it is past a tie. */
TK_HELPER float __aeabi_ul2f(uint64_t x) {
    float scale = 1;
    for (; x >> 32; scale *= 2) x = x >> 1 | (x & 1);
    return (float)(uint32_t)x * scale;
}

/* In these three, each half is exact. */
TK_HELPER double __aeabi_ul2d(uint64_t x) { return (double)(uint32_t)(x >> 32) * 0x1p32 + (double)(uint32_t)x; }

TK_HELPER uint64_t __aeabi_f2ulz(float x) {
    uint32_t high = (uint32_t)(x * 0x1p-32f);
    return (uint64_t)high << 32 | (uint32_t)(x - (float)high * 0x1p32f);
}

TK_HELPER uint64_t __aeabi_d2ulz(double x) {
    uint32_t high = (uint32_t)(x * 0x1p-32);
    return (uint64_t)high << 32 | (uint32_t)(x - (double)high * 0x1p32);
}

TK_HELPER float __aeabi_l2f(int64_t x) { return (x < 0 ? -1.0f : 1.0f) * __aeabi_ul2f(tk_magnitude(x)); }
TK_HELPER double __aeabi_l2d(int64_t x) { return (x < 0 ? -1.0 : 1.0) * __aeabi_ul2d(tk_magnitude(x)); }
TK_HELPER int64_t __aeabi_f2lz(float x) { return (int64_t)tk_negated_if(x < 0, __aeabi_f2ulz(__builtin_fabsf(x))); }
TK_HELPER int64_t __aeabi_d2lz(double x) { return (int64_t)tk_negated_if(x < 0, __aeabi_d2ulz(__builtin_fabs(x))); }

/* Unwind tables name these only so that a linker adds an unwinder. Whichever reads the tables calls its own. */
__attribute__((weak)) void __aeabi_unwind_cpp_pr0(void) {}
__attribute__((weak)) void __aeabi_unwind_cpp_pr1(void) {}
