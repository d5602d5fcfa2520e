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

/* Each of the others works on `bytes` of memory, which must divide evenly, and returns the bytes read and written. */

int64_t read_only(const words *memory, int64_t bytes, int64_t repeats) {
    int64_t length = bytes / VECTOR_BYTES / 3;
    const words *a = memory, *b = a + length, *c = b + length;
    for (int64_t repeat = 0; repeat < repeats; repeat++) {
        for (int64_t at = 0; at < length; at += UNROLL) EACH(i, UNROLL) {
            words sum = a[at + i] + b[at + i] + c[at + i];
            FORGET(sum);
        }
        FORGET_MEMORY();
    }
    return repeats * bytes;
}

static void add(const words *a, const words *b, words *sum, int64_t length, int64_t repeats) {
    for (int64_t repeat = 0; repeat < repeats; repeat++) {
        for (int64_t at = 0; at < length; at += UNROLL) EACH(i, UNROLL) sum[at + i] = a[at + i] + b[at + i];
        FORGET_MEMORY();
    }
}

int64_t add_elsewhere(words *memory, int64_t bytes, int64_t repeats) {
    int64_t length = bytes / VECTOR_BYTES / 3;
    add(memory, memory + length, memory + 2 * length, length, repeats);
    return repeats * bytes;
}

int64_t add_in_place(words *memory, int64_t bytes, int64_t repeats) {
    int64_t length = bytes / VECTOR_BYTES / 2;
    add(memory, memory + length, memory, length, repeats);
    return repeats * bytes / 2 * 3;
}
