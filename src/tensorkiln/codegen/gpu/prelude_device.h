
/* What the dialects share. Indices have 32 or 64 bits, so these are macros. Divisors are positive. */
#define tk_min(a, b) ((a) < (b) ? (a) : (b))
#define tk_max(a, b) ((a) > (b) ? (a) : (b))
#define tk_quotient(a, b) ((a) / (b))
#define tk_remainder(a, b) ((a) % (b))
#define tk_floor_quotient(a, b) ((a) / (b) - ((a) % (b) < 0))
#define tk_floor_remainder(a, b) ((a) % (b) + ((a) % (b) < 0 ? (b) : 0))
#define INT64_MIN (-9223372036854775807 - 1)
/* Elements that are loaded or stored together, as `raw`. */
#define TK_VECTOR(T, lanes, Raw) union { Raw raw; T at[lanes]; }
