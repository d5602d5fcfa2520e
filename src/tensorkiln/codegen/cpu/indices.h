
/* Indices have 32 or 64 bits, so these are macros. Divisors are positive. */
#define tk_min(a, b) ((a) < (b) ? (a) : (b))
#define tk_max(a, b) ((a) > (b) ? (a) : (b))
#define TK_UNSIGNED(a, by, b) \
  (sizeof((a) + (b)) > 4 ? (int64_t)((uint64_t)(a) by (uint64_t)(b)) : (int32_t)((uint32_t)(a) by (uint32_t)(b)))
#define tk_quotient(a, b) TK_UNSIGNED(a, /, b)
#define tk_remainder(a, b) TK_UNSIGNED(a, %, b)
#define tk_floor_quotient(a, b) ((a) / (b) - ((a) % (b) < 0))
#define tk_floor_remainder(a, b) ((a) % (b) + ((a) % (b) < 0 ? (b) : 0))
