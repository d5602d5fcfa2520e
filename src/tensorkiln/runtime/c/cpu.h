/* What depends on the processor: its instructions, its floating-point mode, and how to wait on it. */
#pragma once
#include "plan.h"
#include "system.h"

#if defined(__x86_64__)

typedef struct {
    uint32_t eax, ebx, ecx, edx;
} tk_cpuid_leaf;

static tk_cpuid_leaf tk_cpuid(uint32_t number, uint32_t part) {
    tk_cpuid_leaf leaf;
    __asm__("cpuid" : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx) : "a"(number), "c"(part));
    return leaf;
}

static bool tk_has_bits(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* A tier needs its instructions, and an operating system that saves its registers. */
static tk_features tk_cpu_features(void) {
    const uint32_t fma_xsave_osxsave_avx_f16c = 1u << 12 | 1u << 26 | 1u << 27 | 1u << 28 | 1u << 29;
    const uint32_t avx2 = 1u << 5, avx512_f_dq_cd_bw_vl = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
    const uint32_t avxvnni = 1u << 4, avx512vnni = 1u << 11, ymm_state = 0x06, zmm_state = 0xE6;
    if (tk_cpuid(0, 0).eax < 7 || !tk_has_bits(tk_cpuid(1, 0).ecx, fma_xsave_osxsave_avx_f16c)) return TK_SSE2;
    uint32_t saved;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    tk_cpuid_leaf extended = tk_cpuid(7, 0);
    tk_features features = TK_SSE2;
    if (tk_has_bits(saved, ymm_state) && tk_has_bits(extended.ebx, avx2)) features |= TK_AVX2;
    if (tk_has_bits(saved, zmm_state) && tk_has_bits(extended.ebx, avx512_f_dq_cd_bw_vl)) features |= TK_AVX512;
    if (extended.eax >= 1 && tk_has_bits(tk_cpuid(7, 1).eax, avxvnni)) features |= TK_AVXVNNI;
    if (tk_has_bits(extended.ecx, avx512vnni)) features |= TK_AVX512VNNI;
    return features;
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

#define TK_PAUSE "pause"

#elif defined(__aarch64__)

#if defined(TK_FREESTANDING)
/* Only an operating system may ask the processor. So such a library has one tier, and takes it on trust. */
static tk_features tk_cpu_features(void) { return TK_NEON | TK_DOTPROD | TK_I8MM; }
#elif defined(__APPLE__)
static bool tk_has(const char *feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, NULL, 0) == 0 && value;
}

static tk_features tk_cpu_features(void) {
    const bool dotprod = tk_has("hw.optional.arm.FEAT_DotProd") && tk_has("hw.optional.arm.FEAT_FP16");
    return TK_NEON | (dotprod ? TK_DOTPROD : 0) | (tk_has("hw.optional.arm.FEAT_I8MM") ? TK_I8MM : 0);
}
#else
static tk_features tk_cpu_features(void) {
    const unsigned long fphp_asimdhp_asimddp = 1ul << 9 | 1ul << 10 | 1ul << 20, i8mm = 1ul << 13;
    const bool dotprod = (getauxval(AT_HWCAP) & fphp_asimdhp_asimddp) == fphp_asimdhp_asimddp;
    return TK_NEON | (dotprod ? TK_DOTPROD : 0) | (getauxval(AT_HWCAP2) & i8mm ? TK_I8MM : 0);
}
#endif

typedef uint64_t tk_float_mode;
#define TK_IEEE_MODE 0

static tk_float_mode tk_swap_float_mode(tk_float_mode mode) {
    tk_float_mode previous;
    __asm__ volatile("mrs %0, fpcr" : "=r"(previous));
    if (mode != previous) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); /* A write drains the pipeline. */
    return previous;
}

/* `yield` does nothing on most cores, whereas this does stall. */
#define TK_PAUSE "isb"

#elif defined(__arm__)

#ifdef TK_FREESTANDING
static tk_features tk_cpu_features(void) { return TK_NEONV7; }
#else
static tk_features tk_cpu_features(void) {
    const unsigned long neon = 1ul << 12;
    return getauxval(AT_HWCAP) & neon ? TK_NEONV7 : 0;
}
#endif

/* It governs scalars alone. NEON always rounds to nearest, and takes subnormals for zero. */
typedef uint32_t tk_float_mode;
#define TK_IEEE_MODE 0

static tk_float_mode tk_swap_float_mode(tk_float_mode mode) {
    tk_float_mode previous;
    __asm__ volatile("vmrs %0, fpscr" : "=r"(previous));
    __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory");
    return previous;
}

#define TK_PAUSE "isb"

#elif defined(__riscv)

/* Linux's ABI already asks for all of RV64GC. */
static tk_features tk_cpu_features(void) { return TK_SCALAR; }

/* Only the rounding can be chosen. */
typedef uint64_t tk_float_mode;
#define TK_IEEE_MODE 0

static tk_float_mode tk_swap_float_mode(tk_float_mode mode) {
    tk_float_mode previous;
    __asm__ volatile("fsrm %0, %1" : "=r"(previous) : "r"(mode) : "memory");
    return previous;
}

/* `pause`, which older assemblers do not know. A core that lacks it sees a fence that orders nothing. */
#define TK_PAUSE ".4byte 0x0100000F"

#elif defined(__wasm__)

/* An engine without SIMD refuses the whole module. */
static tk_features tk_cpu_features(void) { return TK_SIMD128; }

/* There is one mode. */
typedef int tk_float_mode;
#define TK_IEEE_MODE 0
static tk_float_mode tk_swap_float_mode(tk_float_mode mode) { return mode; }

#define TK_PAUSE ""

#else
#error "this processor is not x86-64, ARM, RISC-V or WebAssembly: compile with --target portable"
#endif

/* A pause takes 20 to 50 ns. After some 15 us of them, the awaited thread may well be waiting for this CPU. */
#define TK_PAUSES_BEFORE_YIELDING 512

/* One turn of a waiting loop whose `turns` started at zero. */
static void tk_relax(int *turns) {
    if (*turns < TK_PAUSES_BEFORE_YIELDING) {
        ++*turns;
        __asm__ volatile(TK_PAUSE);
    } else {
        tk_yield();
    }
}
