/* The tables that describe a compiled model: plan/plan.py in C. codegen/tables.py prints them. */
#pragma once
#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop

/* The number of an instruction of the size program, which stands for its result. */
typedef int32_t tk_slot;

typedef enum { TK_CONSTANT, TK_DIMENSION, TK_ADD, TK_MUL, TK_DIV, TK_MOD, TK_MIN, TK_MAX } tk_opcode;

typedef struct {
    tk_opcode opcode;
    int64_t a, b;
} tk_instruction;

typedef enum { TK_INPUT, TK_OUTPUT, TK_ARENA, TK_WEIGHTS, TK_DERIVED } tk_space;

typedef struct {
    tk_space space;
    int32_t is_on_host; /* beside a GPU */
    int64_t index;
} tk_location;

typedef void tk_kernel(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch);

typedef struct {
    tk_kernel *kernel;
    int32_t first_buffer, first_size; /* where its arguments start in the program's lists */
    tk_slot tasks;
} tk_call;

/* Calls, with all their arguments end to end. */
typedef struct {
    int32_t call_count, buffer_count, size_count;
    const tk_call *calls;
    const tk_location *buffers;
    const tk_slot *sizes;
} tk_program;

typedef struct {
    tk_slot slot;
    const char *message;
} tk_requirement;

typedef enum {
    TK_RUN, TK_CHECK, TK_REQUIRE, TK_MEASURE, TK_JUMP, TK_JUMP_UNLESS, TK_COPY, TK_APPEND, TK_RESERVE, TK_OFFLOAD
} tk_verb;

typedef struct {
    tk_verb verb;
    int64_t a, b, capacity, unknown;
    const char *message;
    tk_location source, destination, counter;
} tk_action;

/* A bit for each tier. */
typedef uint32_t tk_features;
enum { TK_SSE2 = 1, TK_AVX2 = 2, TK_AVXVNNI = 4, TK_AVX512 = 8, TK_AVX512VNNI = 16 };
enum { TK_NEON = 1, TK_DOTPROD = 2, TK_I8MM = 4 };
enum { TK_NEONV7 = 1 };
enum { TK_SIMD128 = 1 };
enum { TK_SCALAR = 1, TK_DSP = 2, TK_HELIUM = 4 };

typedef struct {
    tensorkiln_description description;
    tk_features needs;
    int32_t slot_count, requirement_count, action_count, unknown_count, axis_count;
    const tk_instruction *instructions;
    const char *const *range_messages; /* one for each dimension */
    const tk_requirement *requirements;
    const tk_action *actions;
    const tk_slot *axes;       /* the shapes of all inputs and then all outputs, end to end */
    const tk_slot *reserved_axes; /* the same, but the most that the capacities allow */
    const tk_slot *state_lengths; /* how far a run fills each state that grows */
    const int32_t *first_axes; /* where each tensor starts in `axes` */
    tk_program setup, steps;
    tk_slot arena_size, scratch_size;
    uint64_t weights_size; /* without the file's header */
    uint8_t layout[16];
} tk_plan;

/* One for each tier, from the best, and then NULL. They all read the same weights. */
extern const tk_plan *const NAME_compiled_plans[];
