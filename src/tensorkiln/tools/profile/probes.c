/* Loops that are each limited by one resource of the machine. They follow the kernels' prelude and VECTOR_BYTES. */

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
/* The memory probes add integers, whose latency of one cycle is never the limit. */
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));

/* Two FMA units with a latency of four need 8 independent sums. With the two factors, 12 fit in 16 registers. */
#define SUMS 12
#define UNROLL 8
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
/* Makes the compiler forget what a register or memory holds, so that it cannot leave any work out. */
#define FORGET(vector) __asm__ volatile("" : "+v"(vector))
#define FORGET_MEMORY() __asm__ volatile("" ::: "memory")

/* Returns the number of floating-point operations. */
int64_t multiply_add(int64_t repeats) {
    floats a = {0}, b = {0}, sums[SUMS] = {0};
    for (int64_t repeat = 0; repeat < repeats; repeat++) EACH(i, SUMS) {
        FORGET(a);
        FORGET(b);
        sums[i] = TK_FMA(a, b, sums[i]);
        FORGET(sums[i]);
    }
    return repeats * SUMS * 2 * TK_LANES(floats);
}

typedef enum { READ_ONLY, ADD_ELSEWHERE, ADD_IN_PLACE } operation;

/* Does `what` on `bytes` of memory, which must divide evenly, and returns the bytes read and written.
 *
 * It walks `streams` parts of each array side by side, `step` vectors at a time, and prefetches `ahead` vectors on.
 * Each array starts `skew` vectors later than it would, which moves it to other cache sets and DRAM banks. */
static inline __attribute__((always_inline)) int64_t sweep(words *memory, int64_t bytes, int64_t repeats, operation what,
                                                           int streams, int step, int ahead, int skew) {
    int64_t spacing = bytes / VECTOR_BYTES / (what == ADD_IN_PLACE ? 2 : 3);
    int64_t length = (spacing - 2 * skew - ahead) / streams / step * step;
    words *a = memory, *b = a + spacing + skew, *c = what == ADD_IN_PLACE ? a : b + spacing + skew;
    for (int64_t repeat = 0; repeat < repeats; repeat++) {
        for (int64_t start = 0; start < length; start += step) EACH(stream, streams) EACH(i, step) {
            int64_t at = stream * length + start + i;
            if (ahead) EACH(array, 3) __builtin_prefetch((words *[]){a, b, c}[array] + at + ahead);
            words sum = a[at] + b[at];
            if (what == READ_ONLY) {
                sum += c[at];
                FORGET(sum);
            } else {
                c[at] = sum;
            }
        }
        FORGET_MEMORY();
    }
    return repeats * 3 * streams * length * VECTOR_BYTES;
}

#define PATTERN(name, ...)                                                                                             \
    int64_t name(words *memory, int64_t bytes, int64_t what, int64_t repeats) {                                        \
        if (what == READ_ONLY) return sweep(memory, bytes, repeats, READ_ONLY, __VA_ARGS__);                           \
        if (what == ADD_ELSEWHERE) return sweep(memory, bytes, repeats, ADD_ELSEWHERE, __VA_ARGS__);                   \
        return sweep(memory, bytes, repeats, ADD_IN_PLACE, __VA_ARGS__);                                               \
    }

/* An odd number of 64-byte lines, and a third of a page. */
#define SKEW (21 * 64 / VECTOR_BYTES)

/* The first suits a cache. For DRAM they differ by a fifth, and which is best depends on the machine. */
PATTERN(unrolled, 1, UNROLL, 0, 0)
PATTERN(skewed, 1, 1, 0, SKEW)
PATTERN(prefetching, 1, 1, 2048 / VECTOR_BYTES, SKEW)
PATTERN(two_streams, 2, UNROLL, 0, SKEW)
