/* What every kernel without vectors is written with. A compiler that is not gcc or clang sees only strict C11. */
#include <stdint.h>

/* Rounding is as written, and the arena holds different types in turn. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off", "no-strict-aliasing")
#else
#pragma STDC FP_CONTRACT OFF
#endif

#ifdef __GNUC__ /* These need no C library's headers. */
#define TK_INFINITY __builtin_inff()
#define TK_NAN __builtin_nanf("")
#define TK_SQRT_F32 __builtin_sqrtf
#define TK_SQRT_F64 __builtin_sqrt
#define TK_LOAD(variable, address) __builtin_memcpy(&variable, address, sizeof variable)
/* No load moves across this. One that went early would need a register, and a full tile has none to spare. */
#define TK_KEEP_ORDER __asm__ volatile("" ::: "memory")
#else
#include <math.h>
#include <string.h>
#define TK_INFINITY INFINITY
#define TK_NAN NAN
#define TK_SQRT_F32 sqrtf
#define TK_SQRT_F64 sqrt
#define TK_LOAD(variable, address) memcpy(&variable, address, sizeof variable)
#define TK_KEEP_ORDER
#endif

#define TK_BITS(To, From, x) ((union { From from; To to; }){x}.to)
