/* The kernels' spelling in CUDA C++, with no headers. */
#define int8_t signed char
#define int16_t short
#define int32_t int
#define int64_t long long
#define uint8_t unsigned char
#define uint16_t unsigned short
#define uint32_t unsigned int
#define uint64_t unsigned long long

template <class To, class From> static __device__ __forceinline__ To tk_bits(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

#define TK_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define TK_GLOBAL
#define TK_LOCAL
#define TK_SHARED(T, name, size) __shared__ __align__(16) T name[size]
#define TK_BLOCK ((int)blockIdx.x)
#define TK_THREAD ((int)threadIdx.x)
#define TK_BARRIER __syncthreads()
#define TK_FLOAT4(x, y, z, w) make_float4(x, y, z, w)
#define TK_BITS(To, From, x) tk_bits<To, From>(x)
#define TK_INFINITY __int_as_float(0x7f800000)
#define TK_NAN __int_as_float(0x7fc00000)
#define TK_FMA(a, b, c) fma(a, b, c)
