
/* The IEEE 754 arithmetic that an OpenCL device may lack, and that phones do. Where the device has a part of it, the
 * runtime defines TK_HAS_FMA or TK_HAS_EXACT_DIVISION, or the driver defines cl_khr_fp64. */

#ifdef TK_HAS_FMA
#define TK_FMA(a, b, c) fma(a, b, c)
#else /* There, fma is a long routine. */
#define TK_FMA(a, b, c) mad(a, b, c)
#endif

#ifdef TK_HAS_EXACT_DIVISION
#define TK_DIVIDE(a, b) ((a) / (b))
#define TK_SQRT(x) sqrt(x)
#else
#define TK_DIVIDE(a, b) tk_divide(a, b)
#define TK_SQRT(x) tk_sqrt(x)

/* OpenCL allows a quotient 2.5 ulp of error and a root 3, so that floor(42 / 14.0f) may be 2. These round correctly,
 * but for a subnormal quotient, which is rounded twice. Both correct an estimate of the significand by its residual.
 * That is small, so it is exact in 32 bits although its terms wrap. */
static inline float tk_divide(float a, float b) {
  int upper, lower;
  const float x = frexp(a, &upper), y = frexp(b, &lower);
  const float reciprocal = 1.0f / y, estimate = x * reciprocal;
  if (!isnormal(estimate)) return estimate;
  const int places = fabs(x) < fabs(y) ? 24 : 23;
  const int dividend = (int)(fabs(x) * 0x1p24f), divisor = (int)(fabs(y) * 0x1p24f);
  const int rough = (int)(fabs(estimate) * (float)(1 << places));
  const int residual = as_int(((uint)dividend << places) - (uint)rough * (uint)divisor);
  const int step = (int)rint((float)residual * fabs(reciprocal) * 0x1p-24f), rest = residual - step * divisor;
  const int nearest = rough + step + (2 * rest > divisor) - (2 * rest < -divisor);
  return copysign(ldexp((float)nearest, upper - lower - places), estimate);
}

static inline float tk_sqrt(float a) {
  if (!(a > 0.0f && a < INFINITY)) return sqrt(a);
  int exponent;
  const float x = frexp(a, &exponent) * 0x1p24f;
  const int places = 24 - (exponent & 1);
  const float estimate = sqrt(x * (float)(1 << places));
  const float slope = 0.5f / estimate;
  const int rough = (int)estimate, residual = as_int(((uint)x << places) - (uint)rough * (uint)rough);
  const int step = (int)rint((float)residual * slope), root = rough + step, rest = residual - step * (rough + root);
  return ldexp((float)(root + (rest > root) - (rest <= -root)), (exponent - 24 - places) / 2);
}
#endif

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define TK_F64(native, emulated) (native)
#else
/* A float64 is then held as its bits. This is slow, and meant for the few numbers that a float32 model has in that
 * type, such as a Python float that PyTorch computes from a size. */
#define TK_F64(native, emulated) tk_f64_##emulated
#define double ulong
#define TK_F64_SIGN 0x8000000000000000ul
#define TK_F64_INFINITY 0x7ff0000000000000ul

/* The magnitude is `whole * 2^exponent`. */
typedef struct { ulong whole; int exponent; } tk_parts;

/* With 53 bits in `whole`, unless it is zero. */
static inline tk_parts tk_unpack(ulong magnitude, int fraction_bits, int bias) {
  const int biased = max((int)(magnitude >> fraction_bits), 1);
  const ulong whole = magnitude - ((ulong)(biased - 1) << fraction_bits);
  const int shift = (int)clz(whole) - 11;
  const tk_parts parts = {whole << shift, biased - bias - fraction_bits - shift};
  return parts;
}

/* The lowest bit is sticky: it is set if any that was shifted out is. */
static inline ulong tk_shift_sticky(ulong x, int count) {
  return count > 63 ? x != 0 : x >> count | (x >> count << count != x);
}

/* The bits of the float that is nearest to `whole * 2^exponent`, and even at a tie. */
static inline ulong tk_pack(ulong whole, int exponent, int fraction_bits, int bias) {
  if (!whole) return 0;
  const int shift = (int)clz(whole), biased = exponent - shift + 63 + bias;
  if (biased > 2 * bias) return (ulong)(2 * bias + 1) << fraction_bits;
  const ulong quarters = tk_shift_sticky(whole << shift, 61 - fraction_bits + max(1 - biased, 0));
  return ((ulong)max(biased - 1, 0) << fraction_bits) + ((quarters + 1 + (quarters >> 2 & 1)) >> 2);
}

static inline ulong tk_f64_bits(ulong bits) { return bits; }
static inline ulong tk_f64_abs(ulong a) { return a & ~TK_F64_SIGN; }
static inline ulong tk_f64_neg(ulong a) { return a ^ TK_F64_SIGN; }
static inline tk_parts tk_f64_unpack(ulong a) { return tk_unpack(tk_f64_abs(a), 52, 1023); }
static inline ulong tk_f64_pack(ulong sign, ulong whole, int exponent) {
  return (sign & TK_F64_SIGN) | tk_pack(whole, exponent, 52, 1023);
}

/* Zeros, infinities and NaN are special. Float32 has the same rules for them, where 1 stands for any other number. */
static inline bool tk_f64_is_special(ulong a) { return !tk_f64_abs(a) || tk_f64_abs(a) >= TK_F64_INFINITY; }
static inline float tk_f64_class(ulong a) {
  const ulong size = tk_f64_abs(a);
  const float kind = size > TK_F64_INFINITY ? NAN : size == TK_F64_INFINITY ? INFINITY : size ? 1.0f : 0.0f;
  return a & TK_F64_SIGN ? -kind : kind;
}

static inline ulong tk_f64_from_unsigned(ulong n) { return tk_f64_pack(0, n, 0); }
static inline ulong tk_f64_from_signed(long n) { return tk_f64_pack((ulong)n, n < 0 ? -(ulong)n : (ulong)n, 0); }
static inline ulong tk_f64_from_float(float x) {
  const ulong sign = (ulong)(as_uint(x) >> 31) << 63;
  if (!isfinite(x)) return sign | TK_F64_INFINITY | (isnan(x) ? 1ul << 51 : 0);
  const tk_parts parts = tk_unpack(as_uint(x) & 0x7fffffff, 23, 127);
  return tk_f64_pack(sign, parts.whole, parts.exponent);
}

static inline float tk_f64_to_float(ulong a) {
  if (tk_f64_is_special(a)) return tk_f64_class(a);
  const tk_parts x = tk_f64_unpack(a);
  return as_float((uint)(a >> 63 << 31 | tk_pack(x.whole, x.exponent, 23, 127)));
}

static inline ulong tk_f64_to_integer(ulong a) {
  const tk_parts x = tk_f64_unpack(a);
  const ulong size = x.exponent >= 0 ? x.whole << x.exponent : x.whole >> min(-x.exponent, 63);
  return a & TK_F64_SIGN ? -size : size;
}

static inline long tk_f64_rank(ulong a) { return a & TK_F64_SIGN ? -(long)tk_f64_abs(a) : (long)a; }
static inline bool tk_f64_are_ordered(ulong a, ulong b) { return max(tk_f64_abs(a), tk_f64_abs(b)) <= TK_F64_INFINITY; }
static inline bool tk_f64_lt(ulong a, ulong b) { return tk_f64_are_ordered(a, b) && tk_f64_rank(a) < tk_f64_rank(b); }
static inline bool tk_f64_le(ulong a, ulong b) { return tk_f64_are_ordered(a, b) && tk_f64_rank(a) <= tk_f64_rank(b); }
static inline bool tk_f64_eq(ulong a, ulong b) { return tk_f64_are_ordered(a, b) && tk_f64_rank(a) == tk_f64_rank(b); }
static inline bool tk_f64_ne(ulong a, ulong b) { return !tk_f64_eq(a, b); }
static inline ulong tk_f64_min(ulong a, ulong b) { return tk_f64_lt(a, b) ? a : b; }
static inline ulong tk_f64_max(ulong a, ulong b) { return tk_f64_lt(b, a) ? a : b; }

static inline ulong tk_f64_add(ulong a, ulong b) {
  const ulong large = tk_f64_abs(a) < tk_f64_abs(b) ? b : a, small = a ^ b ^ large;
  if (tk_f64_is_special(large)) return tk_f64_from_float(tk_f64_class(a) + tk_f64_class(b));
  const tk_parts x = tk_f64_unpack(large), y = tk_f64_unpack(small);
  const ulong aligned = tk_shift_sticky(y.whole << 10, x.exponent - y.exponent);
  const ulong sum = (x.whole << 10) + ((a ^ b) & TK_F64_SIGN ? -aligned : aligned);
  return tk_f64_pack(sum ? large : 0, sum, x.exponent - 10);
}

static inline ulong tk_f64_mul(ulong a, ulong b) {
  if (tk_f64_is_special(a) || tk_f64_is_special(b)) return tk_f64_from_float(tk_f64_class(a) * tk_f64_class(b));
  const tk_parts x = tk_f64_unpack(a), y = tk_f64_unpack(b);
  const ulong left = x.whole << 11, right = y.whole << 11;
  return tk_f64_pack(a ^ b, mul_hi(left, right) | (left * right != 0), x.exponent + y.exponent + 64 - 22);
}

static inline ulong tk_f64_sub(ulong a, ulong b) { return tk_f64_add(a, tk_f64_neg(b)); }
static inline ulong tk_f64_fma(ulong a, ulong b, ulong c) { return tk_f64_add(tk_f64_mul(a, b), c); }

/* This and the root find a bit at a time: 53, and three or four more to round by. */
static inline ulong tk_f64_div(ulong a, ulong b) {
  if (tk_f64_is_special(a) || tk_f64_is_special(b)) return tk_f64_from_float(tk_f64_class(a) / tk_f64_class(b));
  const tk_parts x = tk_f64_unpack(a), y = tk_f64_unpack(b);
  ulong quotient = 0, rest = x.whole;
  for (int place = 0; place < 57; place++) {
    const bool fits = rest >= y.whole;
    quotient = quotient << 1 | fits, rest = (fits ? rest - y.whole : rest) << 1;
  }
  return tk_f64_pack(a ^ b, quotient | (rest != 0), x.exponent - y.exponent - 56);
}

static inline ulong tk_f64_sqrt(ulong a) {
  if (tk_f64_is_special(a) || a & TK_F64_SIGN) return tk_f64_from_float(sqrt(tk_f64_class(a)));
  const tk_parts x = tk_f64_unpack(a);
  ulong digits = x.whole << (10 + (x.exponent & 1)), root = 0, rest = 0;
  for (int place = 0; place < 57; place++, digits <<= 2) {
    const ulong trial = root << 2 | 1, wanted = rest << 2 | digits >> 62;
    root = root << 1 | (wanted >= trial), rest = wanted >= trial ? wanted - trial : wanted;
  }
  return tk_f64_pack(0, root | (rest != 0), (x.exponent >> 1) - 30);
}
#endif
