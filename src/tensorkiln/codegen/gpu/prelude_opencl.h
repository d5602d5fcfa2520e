/* The kernels' spelling in OpenCL C 1.2. */
#pragma OPENCL FP_CONTRACT OFF

#define int8_t char
#define int16_t short
#define int32_t int
#define int64_t long
#define uint8_t uchar
#define uint16_t ushort
#define uint32_t uint
#define uint64_t ulong

#define TK_KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define TK_GLOBAL __global
#define TK_LOCAL __local
#define TK_WEIGHTS __global const char *restrict
#define TK_SCRATCH(bytes)                                                                                              \
  __local char tk_scratch[(bytes) > 0 ? (bytes) : 1] __attribute__((aligned(16)));                                     \
  __local char *const scratch = tk_scratch
#define TK_AWAIT_EARLIER_KERNELS
#define TK_BLOCK ((int)get_group_id(0))
#define TK_THREAD ((int)get_local_id(0))
#define TK_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define TK_AS(To) as_##To
#define TK_BITS(To, From, x) TK_AS(To)((From)(x))
#define TK_INFINITY INFINITY
#define TK_NAN NAN

/* A float16 is held as its bits. Every device can load and store one, but only some can hold one in a register. */
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define TK_FROM_HALF(bits) convert_float(as_half((ushort)(bits)))
#define TK_TO_HALF(x) as_ushort(convert_half_rte((float)(x)))
#else
float tk_from_half(ushort bits) { return vload_half(0, (const __private half *)&bits); }
ushort tk_to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (__private half *)&bits);
  return bits;
}
#define TK_FROM_HALF(bits) tk_from_half(bits)
#define TK_TO_HALF(x) tk_to_half(x)
#endif
