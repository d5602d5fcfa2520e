/* What every generated kernel is written with. */
#include <stdint.h>

#define TK_INLINE static inline __attribute__((always_inline, unused))

TK_INLINE int64_t tk_min(int64_t a, int64_t b) { return a < b ? a : b; }
TK_INLINE int64_t tk_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* Divisors are positive. Only the floor versions take a negative dividend. */
TK_INLINE int64_t tk_quotient(int64_t a, int64_t b) { return (int64_t)((uint64_t)a / (uint64_t)b); }
TK_INLINE int64_t tk_remainder(int64_t a, int64_t b) { return (int64_t)((uint64_t)a % (uint64_t)b); }
TK_INLINE int64_t tk_floor_quotient(int64_t a, int64_t b) { return tk_quotient(a ^ (a >> 63), b) ^ (a >> 63); }
TK_INLINE int64_t tk_floor_remainder(int64_t a, int64_t b) { return a - b * tk_floor_quotient(a, b); }

/* Each vector type T comes with T_loose, which is aligned as its elements are. */
#define TK_VECTOR(element, name, lanes)                                          \
  typedef element name __attribute__((vector_size(sizeof(element) * lanes)));    \
  typedef name name##_loose __attribute__((aligned(sizeof(element)), may_alias));
#define TK_VECTORS(element, name)   \
  TK_VECTOR(element, name##x2, 2)   \
  TK_VECTOR(element, name##x4, 4)   \
  TK_VECTOR(element, name##x8, 8)   \
  TK_VECTOR(element, name##x16, 16) \
  TK_VECTOR(element, name##x32, 32) \
  TK_VECTOR(element, name##x64, 64)
TK_VECTORS(int8_t, i8)
TK_VECTORS(int16_t, i16)
TK_VECTORS(int32_t, i32)
TK_VECTORS(int64_t, i64)
TK_VECTORS(uint8_t, u8)
TK_VECTORS(uint16_t, u16)
TK_VECTORS(uint32_t, u32)
TK_VECTORS(uint64_t, u64)
TK_VECTORS(float, f32)
TK_VECTORS(double, f64)
#if defined(__aarch64__) || (defined(__F16C__) && defined(__FLT16_MAX__))
TK_VECTORS(_Float16, f16)
#endif

#define TK_INFINITY __builtin_inff()
#define TK_NAN __builtin_nanf("")
#define TK_LANES(T) ((int)(sizeof(T) / sizeof((T){0}[0])))
#define TK_LOAD(T, address) (*(const T##_loose *)(address))
#define TK_STORE(T, address, value) (*(T##_loose *)(address) = (value))
#define TK_UNALIGNED(T, address) ({ T whole; __builtin_memcpy(&whole, address, sizeof whole); whole; })
/* The empty statement keeps the vector whole: the optimiser would rather load each lane by itself. */
#define TK_LOAD_WHOLE(T, address) ({ T all = TK_LOAD(T, address); __asm__("" : "+w"(all)); all; })
/* x - 0 is x for every x, where 0 + x would lose a negative zero. */
#define TK_SPLAT(T, x) ((__typeof__((T){0}[0]))(x) - (T){0})
#define TK_SELECT(M, mask, yes, no) ((__typeof__(yes))(((M)(yes) & (M)(mask)) | ((M)(no) & ~(M)(mask))))
#define TK_HALF(four, n) __builtin_shufflevector(four, four, 2 * n, 2 * n + 1)
#define TK_BITS(To, From, x) ((union { From from; To to; }){x}.to)
#if defined(__FMA__) || defined(__aarch64__)
#define TK_HAS_FMA
#endif

#if defined(__AVX512F__)
#define TK_WHOLE_REGISTER f32x16
#elif defined(__AVX2__)
#define TK_WHOLE_REGISTER f32x8
#else
#define TK_WHOLE_REGISTER f32x4
#endif
#define TK_IF_WHOLE(x) _Generic(x, TK_WHOLE_REGISTER: x, default: (TK_WHOLE_REGISTER){0})

/* TK_EXTREME is a < b ? a : b in one instruction. The optimiser would turn a chain of them into comparisons and blends. */
#ifdef __clang__
#define TK_SQRT(x) __builtin_elementwise_sqrt(x)
#define TK_FUSED(a, b, c) __builtin_elementwise_fma(a, b, c)
#if defined(__AVX512F__)
#define TK_EXTREME(name, a, b) __builtin_ia32_##name##ps512(a, b, 4 /* the current rounding */)
#elif defined(__AVX2__)
#define TK_EXTREME(name, a, b) __builtin_ia32_##name##ps256(a, b)
#elif defined(__SSE2__)
#define TK_EXTREME(name, a, b) __builtin_ia32_##name##ps(a, b)
#elif defined(__wasm_simd128__)
#define TK_EXTREME(name, a, b) __builtin_wasm_p##name##_f32x4(b, a)
#endif

#else /* gcc has no elementwise builtins: a whole register uses an intrinsic, and any other type goes lane by lane. */
#pragma GCC diagnostic ignored "-Wpsabi"
#ifdef __aarch64__
#include <arm_neon.h>
#define TK_WHOLE_SQRT(x) vsqrtq_f32(x)
#define TK_WHOLE_FUSED(a, b, c) vfmaq_f32(c, a, b)
#else
#include <immintrin.h>
#if defined(__AVX512F__)
#define TK_INTRINSIC(name) _mm512_##name##_ps
#elif defined(__AVX2__)
#define TK_INTRINSIC(name) _mm256_##name##_ps
#else
#define TK_INTRINSIC(name) _mm_##name##_ps
#endif
#define TK_WHOLE_SQRT(x) TK_INTRINSIC(sqrt)(x)
#define TK_WHOLE_FUSED(a, b, c) TK_INTRINSIC(fmadd)(a, b, c)
#define TK_EXTREME(name, a, b) TK_INTRINSIC(name)(a, b)
#endif
#define TK_IS_DOUBLE(x) _Generic(x, double: 1, f64x2: 1, f64x4: 1, f64x8: 1, f64x16: 1, f64x32: 1, f64x64: 1, default: 0)
#define TK_BY_LANE(a, b, c, of_floats, of_doubles)                                                         \
  ({                                                                                                       \
    union { __typeof__((a) - (a)) all; float f[sizeof(a) / 4]; double d[(sizeof(a) + 7) / 8]; } p = {a}, q = {b}, r = {c}; \
    (void)q, (void)r;                                                                                      \
    if (TK_IS_DOUBLE(a)) for (unsigned n = 0; n < sizeof(a) / 8; n++) p.d[n] = of_doubles;                 \
    else for (unsigned n = 0; n < sizeof(a) / 4; n++) p.f[n] = of_floats;                                  \
    p.all;                                                                                                 \
  })
#define TK_SQRT(x)                                              \
  _Generic(x, TK_WHOLE_REGISTER: TK_WHOLE_SQRT(TK_IF_WHOLE(x)), \
           default: TK_BY_LANE(x, x, x, __builtin_sqrtf(p.f[n]), __builtin_sqrt(p.d[n])))
#define TK_FUSED(a, b, c)                                                                         \
  _Generic(a, TK_WHOLE_REGISTER: TK_WHOLE_FUSED(TK_IF_WHOLE(a), TK_IF_WHOLE(b), TK_IF_WHOLE(c)), \
           default: TK_BY_LANE(a, b, c, __builtin_fmaf(p.f[n], q.f[n], r.f[n]), __builtin_fma(p.d[n], q.d[n], r.d[n])))
#endif

#ifdef TK_HAS_FMA
#define TK_FMA(a, b, c) TK_FUSED(a, b, c)
#else
#define TK_FMA(a, b, c) ((a) * (b) + (c))
#endif

#ifdef __clang__
#define TK_FLOAT16_FUSED(a, b, c) __builtin_elementwise_fma(a, b, c)
#else
#define TK_FLOAT16_FUSED(a, b, c) (f16x8)vfmaq_f16((float16x8_t)(c), (float16x8_t)(a), (float16x8_t)(b))
#endif
/* On the bits of a scalar and of two whole registers. A sum's first term is a plain product, which saves zeroing a
   register. The optimiser may not do that itself, as 0 + -0 is 0. */
#define TK_FLOAT16_FMA(a, b, c)                                                                                \
  ({                                                                                                           \
    const f16x8 left = TK_SPLAT(f16x8, TK_BITS(_Float16, uint16_t, a)), right = (f16x8)(b);                    \
    const uint64_t any = ((u64x2)(c))[0] | ((u64x2)(c))[1];                                                    \
    (u16x8)(__builtin_constant_p(any) && any == 0 ? left * right : TK_FLOAT16_FUSED(left, right, (f16x8)(c))); \
  })

#define TK_SCALE_BY_POWER(x, n) \
  ({ f32x16 scaled; __asm__("vscalefps %2, %1, %0" : "=v"(scaled) : "v"(x), "v"(n)); scaled; })

#define TK_BLEND(a, order, b) TK_SELECT(__typeof__(a order b), a order b, a, b)
#ifdef TK_EXTREME
#define TK_PICK(name, a, order, b) \
  _Generic(a, TK_WHOLE_REGISTER: TK_EXTREME(name, TK_IF_WHOLE(a), TK_IF_WHOLE(b)), default: TK_BLEND(a, order, b))
#else
#define TK_PICK(name, a, order, b) TK_BLEND(a, order, b)
#endif
#define TK_MIN_F32(a, b) TK_PICK(min, (a), <, (b))
#define TK_MAX_F32(a, b) TK_PICK(max, (a), >, (b))

/* No load moves across this. One that went early would need a register, and a full tile has none to spare. */
#define TK_KEEP_ORDER __asm__ volatile("" ::: "memory")

/* The first `count` lanes. FIRST is for a count that is known once the loops are unrolled, and becomes a few narrower
   moves. SOME is for any other: unrolled, a tile's worth of those would take seconds to compile. */
#define TK_EACH_LANE(T, count) _Pragma("GCC unroll 64") for (int lane = 0; lane < TK_LANES(T); lane++) if (lane < (count))
#define TK_LANE_LOOP(T, count) for (int lane = 0; lane < (count); lane++)
#define TK_LOAD_BY(LANES, T, address, count)                \
  ({                                                        \
    T part = {0};                                           \
    if ((count) == TK_LANES(T)) part = TK_LOAD(T, address); \
    else LANES(T, count) part[lane] = (address)[lane];      \
    part;                                                   \
  })
#define TK_STORE_BY(LANES, T, address, value, count)        \
  do {                                                      \
    const T part = (value);                                 \
    if ((count) == TK_LANES(T)) TK_STORE(T, address, part); \
    else LANES(T, count) (address)[lane] = part[lane];      \
  } while (0)
/* The optimiser joins the moves of neighbouring lanes only if those have 32 bits or more. */
#define TK_LOAD_FIRST(T, address, count)                                                 \
  ({                                                                                     \
    T first = {0};                                                                       \
    if (sizeof first[0] < 4) __builtin_memcpy(&first, address, sizeof first[0] * tk_max(count, 0)); \
    else first = TK_LOAD_BY(TK_EACH_LANE, T, address, count);                            \
    first;                                                                               \
  })
#define TK_STORE_FIRST(T, address, value, count)                                         \
  do {                                                                                   \
    const T first = (value);                                                             \
    if (sizeof first[0] < 4) __builtin_memcpy(address, &first, sizeof first[0] * tk_max(count, 0)); \
    else TK_STORE_BY(TK_EACH_LANE, T, address, first, count);                            \
  } while (0)
/* AVX2 has masked moves too, but they take over ten cycles on AMD cores. */
#if defined(__AVX512BW__) && defined(__clang__)
#if __has_builtin(__builtin_masked_load)
#define TK_HAS_MASKED_MOVES
#endif
#endif
#ifdef TK_HAS_MASKED_MOVES
#define TK_MASKED(T, count, move)                                                                     \
  ({                                                                                                  \
    typedef _Bool Mask __attribute__((ext_vector_type(TK_LANES(T))));                                 \
    typedef __typeof__((T){0}[0]) Moved __attribute__((ext_vector_type(TK_LANES(T))));                \
    const Mask mask = TK_BITS(Mask, uint64_t, (count) < 64 ? (1ull << tk_max(count, 0)) - 1 : ~0ull); \
    move;                                                                                             \
  })
#define TK_LOAD_SOME(T, address, count) TK_MASKED(T, count, (T)__builtin_masked_load(mask, address, (Moved){0}))
#define TK_STORE_SOME(T, address, value, count) TK_MASKED(T, count, __builtin_masked_store(mask, (Moved)(value), address))
#else
#define TK_LOAD_SOME(...) TK_LOAD_BY(TK_LANE_LOOP, __VA_ARGS__)
#define TK_STORE_SOME(...) TK_STORE_BY(TK_LANE_LOOP, __VA_ARGS__)
#endif
/* What a gather reads in place of an empty table. */
static const __attribute__((unused)) uint64_t tk_zeros[1];
#define TK_GATHER(T, address, offsets)                                            \
  ({                                                                              \
    T all = {0};                                                                  \
    TK_EACH_LANE(T, TK_LANES(T)) all[lane] = (address)[(offsets)[lane]];          \
    all;                                                                          \
  })
/* TK_GATHER of 16 lanes from 256 bytes: each lane picks the word that holds its byte. */
#if defined(__AVX512F__) && defined(__clang__)
#define TK_WORD_AMONG_32(address, n) __builtin_ia32_vpermi2vard512(TK_LOAD(i32x16, address), n, TK_LOAD(i32x16, address + 64))
#define TK_LOOK_UP(T, address, offsets)                                                                  \
  ({                                                                                                     \
    const i32x16 at = (offsets), low = TK_WORD_AMONG_32(address, at >> 2), high = TK_WORD_AMONG_32(address + 128, at >> 2); \
    __builtin_convertvector(TK_SELECT(i32x16, at < 128, low, high) >> (at << 3 & 24), T);                \
  })
#else
#define TK_LOOK_UP TK_GATHER
#endif
#define TK_FIRST_OF(T, first, rest, count)                 \
  ({                                                       \
    T ramp = {0};                                          \
    TK_EACH_LANE(T, TK_LANES(T)) ramp[lane] = lane;        \
    const __auto_type keep = ramp < TK_SPLAT(T, count);    \
    TK_SELECT(__typeof__(keep), keep, (T)(first), (rest)); \
  })
/* For a thread's own padded buffers: writing a whole vector lets it stay in a register. */
#define TK_BLEND_FIRST(T, address, value, count) TK_STORE(T, address, TK_FIRST_OF(T, value, TK_LOAD(T, address), count))
