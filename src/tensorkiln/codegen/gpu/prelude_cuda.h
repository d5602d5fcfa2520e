/* The kernels' spelling in CUDA C++, with no headers. */
#define int8_t signed char
#define int16_t short
#define int32_t int
#define int64_t long long
#define uint8_t unsigned char
#define uint16_t unsigned short
#define uint32_t unsigned int
#define uint64_t unsigned long long

#define TK_INLINE static __device__ __forceinline__

template <class To, class From> TK_INLINE To tk_bits(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

#define TK_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define TK_GLOBAL
#define TK_LOCAL
#define TK_WEIGHTS const char *__restrict__
#define TK_SCRATCH(bytes) extern __shared__ __align__(16) char scratch[]
#define TK_BLOCK ((int)blockIdx.x)
#define TK_THREAD ((int)threadIdx.x)
#define TK_BARRIER __syncthreads()
#define TK_BITS(To, From, x) tk_bits<To, From>(x)
#define TK_INFINITY __int_as_float(0x7f800000)
#define TK_NAN __int_as_float(0x7fc00000)
#define TK_FMA(a, b, c) fma(a, b, c)
#define TK_DIVIDE(a, b) ((a) / (b))
#define TK_SQRT(x) sqrt(x)
#define TK_F64(native, emulated) (native)
#define TK_SHUFFLE(x, distance) __shfl_xor_sync(0xffffffff, x, distance)

TK_INLINE float TK_FROM_HALF(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

TK_INLINE uint16_t TK_TO_HALF(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

TK_INLINE float TK_ROUGH_EXP2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/* The first is in the low bits. */
TK_INLINE uint32_t TK_PAIR_OF_HALVES(float first, float second) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return TK_TO_HALF(first) | (uint32_t)TK_TO_HALF(second) << 16;
#endif
}

/* The next kernel may start only now, so that no more than one holds a place on the GPU while it waits. */
#if __CUDA_ARCH__ >= 900
#define TK_AWAIT_EARLIER_KERNELS asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory")
#else
#define TK_AWAIT_EARLIER_KERNELS
#endif

#define TK_SHARED_ADDRESS(pointer) "r"((uint32_t)__cvta_generic_to_shared(pointer))

/* From global to shared memory, or zeros if it is not wanted. Only a copy of 16 bytes can pass by the L1 cache. */
#if __CUDA_ARCH__ >= 800
#define TK_CACHED_4 "ca"
#define TK_CACHED_8 "ca"
#define TK_CACHED_16 "cg"
#define TK_COPY(bytes, to, from, is_wanted)                                                                            \
  asm volatile("cp.async." TK_CACHED_##bytes ".shared.global [%0], [%1], " #bytes ", %2;" ::TK_SHARED_ADDRESS(to),     \
               "l"(__cvta_generic_to_global(from)), "r"((is_wanted) ? bytes : 0) : "memory")
#define TK_COMMIT_COPIES asm volatile("cp.async.commit_group;" ::: "memory")
#define TK_AWAIT_COPIES(left_pending) asm volatile("cp.async.wait_group " #left_pending ";" ::: "memory")
#else
#define TK_RAW_4 uint32_t
#define TK_RAW_8 uint2
#define TK_RAW_16 uint4
#define TK_COPY(bytes, to, from, is_wanted)                                                                            \
  *(TK_RAW_##bytes *)(to) = (is_wanted) ? *(const TK_RAW_##bytes *)(from) : TK_RAW_##bytes{}
#define TK_COMMIT_COPIES
#define TK_AWAIT_COPIES(left_pending)
#endif

/* Each lane gives the address of 16 bytes, which are a row of one of the matrices. */
#define TK_MATRICES_2(how, to, from)                                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];"                                       \
               : "=r"((to)[0]), "=r"((to)[1]) : TK_SHARED_ADDRESS(from) : "memory")
#define TK_MATRICES_4(how, to, from)                                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"                               \
               : "=r"((to)[0]), "=r"((to)[1]), "=r"((to)[2]), "=r"((to)[3]) : TK_SHARED_ADDRESS(from) : "memory")
#define TK_LOAD_MATRICES(count, to, from) TK_MATRICES_##count("", to, from)
#define TK_LOAD_TRANSPOSED_MATRICES(count, to, from) TK_MATRICES_##count(".trans", to, from)

/* The rows of kernel/matrix_instructions.py. Turing has only smaller shapes, of which these are made. */
TK_INLINE void TK_MMA_HALVES(float *total, const uint32_t *left, const uint32_t *right) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
#else
#pragma unroll
  for (int k = 0; k < 2; k++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])
                 : "r"(left[2 * k]), "r"(left[2 * k + 1]), "r"(right[k]));
#endif
}

TK_INLINE void TK_MMA_BYTES(int32_t *total, const uint32_t *left, const uint32_t *right) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(total[0]), "+r"(total[1]), "+r"(total[2]), "+r"(total[3])
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
#else
#pragma unroll
  for (int n = 0; n < 4; n++)
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(total[n % 2 * 2]), "+r"(total[n % 2 * 2 + 1]) : "r"(left[n]), "r"(right[n / 2]));
#endif
}
