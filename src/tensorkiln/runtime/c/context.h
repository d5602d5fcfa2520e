/* A context's state, and the size program that turns its dimensions into the value of every slot. */
#pragma once
#include "model.h"

struct NAME_context {
    const NAME_model *model;
    const tk_plan *plan;
    tk_job *job;
    struct tk_device_job *device_job; /* on a GPU */
    void *own_memory; /* NULL where the caller supplied it */
    const char *message;
    bool prepared, sizes_are_current;
    size_t arena_size, scratch_size, workspace_size;
    int32_t (*should_stop)(void *user);
    void *should_stop_user;
    int64_t *dimensions; /* the caller's, and then the unknowns */
    int64_t *needed;     /* the caller's, with the capacity that the last run asked for */
    int64_t *axes;       /* the values of plan->axes */
    int64_t values[];
};

static tensorkiln_status tk_report(NAME_context *context, tensorkiln_status status, const char *message) {
    context->message = message;
    return status;
}

/* Both are false on overflow. On 32 bits, the builtin for a product calls into the compiler's own library. */
#if defined(__GNUC__) && SIZE_MAX > UINT32_MAX

static bool tk_add(int64_t a, int64_t b, int64_t *sum) { return !__builtin_add_overflow(a, b, sum); }
static bool tk_multiply(int64_t a, int64_t b, int64_t *product) { return !__builtin_mul_overflow(a, b, product); }

#else

static bool tk_add(int64_t a, int64_t b, int64_t *sum) {
    *sum = (int64_t)((uint64_t)a + (uint64_t)b);
    return (*sum < a) == (b < 0);
}

static bool tk_multiply(int64_t a, int64_t b, int64_t *product) {
    uint64_t x = a < 0 ? -(uint64_t)a : (uint64_t)a, y = b < 0 ? -(uint64_t)b : (uint64_t)b;
    *product = (int64_t)((uint64_t)a * (uint64_t)b);
    return x == 0 || y <= INT64_MAX / x;
}

#endif

/* False on overflow. */
static bool tk_apply(tk_opcode opcode, int64_t a, int64_t b, int64_t *result) {
    int64_t divisor = b < 1 ? 1 : b;
    switch (opcode) {
    case TK_ADD: return tk_add(a, b, result);
    case TK_MUL: return tk_multiply(a, b, result);
    case TK_DIV: *result = a / divisor - (a % divisor < 0); return true;
    case TK_MOD: *result = a % divisor + (a % divisor < 0 ? divisor : 0); return true;
    case TK_MIN: *result = a < b ? a : b; return true;
    default: *result = a > b ? a : b; return true;
    }
}

static bool tk_evaluate_sizes(const tk_plan *plan, const int64_t *dimensions, int64_t *values) {
    for (tk_slot slot = 0; slot < plan->slot_count; slot++) {
        tk_instruction instruction = plan->instructions[slot];
        if (instruction.opcode == TK_CONSTANT)
            values[slot] = instruction.a;
        else if (instruction.opcode == TK_DIMENSION)
            values[slot] = dimensions[instruction.a];
        else if (!tk_apply(instruction.opcode, values[instruction.a], values[instruction.b], &values[slot]))
            return false;
    }
    return true;
}
