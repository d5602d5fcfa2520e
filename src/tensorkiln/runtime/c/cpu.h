/* What depends on the processor: its instruction tier, its floating-point mode, and how to wait on it. */
#pragma once
#include "plan.h"
#include "system.h"

typedef struct {
    uint32_t eax, ebx, ecx, edx;
} tk_cpuid_leaf;

static tk_cpuid_leaf tk_cpuid(uint32_t number) {
    tk_cpuid_leaf leaf;
    __asm__("cpuid" : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx) : "a"(number), "c"(0));
    return leaf;
}

static bool tk_has_bits(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* A tier needs its instructions, and an operating system that saves its registers. */
static tk_tier tk_best_tier(void) {
    const uint32_t fma_xsave_osxsave_avx_f16c = 1u << 12 | 1u << 26 | 1u << 27 | 1u << 28 | 1u << 29;
    const uint32_t avx2 = 1u << 5, avx512_f_dq_cd_bw_vl = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
    const uint32_t ymm_state = 0x06, zmm_state = 0xE6;
    if (tk_cpuid(0).eax < 7 || !tk_has_bits(tk_cpuid(1).ecx, fma_xsave_osxsave_avx_f16c)) return TK_SSE2;
    uint32_t saved, features = tk_cpuid(7).ebx;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    if (!tk_has_bits(saved, ymm_state) || !tk_has_bits(features, avx2)) return TK_SSE2;
    return tk_has_bits(saved, zmm_state) && tk_has_bits(features, avx512_f_dq_cd_bw_vl) ? TK_AVX512 : TK_AVX2;
}

typedef uint32_t tk_float_mode;

/* Round to nearest, keep subnormals, trap nothing. */
#define TK_IEEE_MODE 0x1F80

static tk_float_mode tk_swap_float_mode(tk_float_mode mode) {
    tk_float_mode previous;
    __asm__ volatile("stmxcsr %0" : "=m"(previous));
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
    return previous;
}

/* A pause takes 20 to 50 ns. After some 15 us of them, the awaited thread may well be waiting for this CPU. */
#define TK_PAUSES_BEFORE_YIELDING 512

/* One turn of a waiting loop whose `turns` started at zero. */
static void tk_relax(int *turns) {
    if (*turns < TK_PAUSES_BEFORE_YIELDING) {
        ++*turns;
        __asm__ volatile("pause");
    } else {
        sched_yield();
    }
}
