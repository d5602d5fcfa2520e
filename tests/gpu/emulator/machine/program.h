/* What the machine runs, as ptx/program.py encodes it.
 *
 * A register is named by its offset in a warp's register file. It has a cell for each lane, of 64 bits if it is wide
 * and otherwise of 32. A module is its header, its data and its kernels. Each kernel is followed by its three
 * arrays. */
#pragma once
#include <stdint.h>

enum { LANES = 32, WINDOW_SHIFT = 56 };

/* An instruction's operands are its results, and then its sources. */
typedef enum {
    COMPUTE,       /* operations[variant], rounded by mode, into cells of size bytes */
    FUSED,         /* the same, counted as a multiply-add */
    LOAD,          /* count elements of size bytes; mode says whether they are signed */
    STORE,
    ATOMIC,        /* the new value, the old one, and the other sources of operations[variant] */
    COPY,          /* size bytes to the address: a source, whose offset is variant, and how many of them it gives */
    COMMIT_COPIES,
    AWAIT_COPIES,  /* all but the last count groups */
    AWAIT_GRID,
    ACTIVE_MASK,
    JUMP,          /* to the instruction numbered offset */
    BRANCH,        /* the same, where the operand holds */
    EXIT,
    TRAP,
    BARRIER,
    WARP_BARRIER,  /* In this and the next two, address is the register with the mask of the members. */
    SHUFFLE,
    VOTE,
    LOAD_MATRIX,   /* count matrices; mode says whether they are transposed */
    MULTIPLY_MATRICES, /* of size rows and count terms; variant has both Factors, and mode says whether it saturates */
} Kind;

/* A generic address of shared or local memory has its space from bit WINDOW_SHIFT on. */
typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, PARAMETER } Space;
typedef enum { ZERO, MODULE_DATA, DYNAMIC_SHARED } Origin;
typedef enum { UP, DOWN, BUTTERFLY, INDEXED } Shuffle;
typedef enum { ALL, ANY, UNIFORM, BALLOT } Vote;
typedef enum { F16, BF16, S8, U8, FACTORS } Factor;
/* The first registers. */
enum { THREAD_INDEX = 0, BLOCK_SHAPE = 3, BLOCK_INDEX = 6, GRID_SHAPE = 9, LANE_INDEX = 12, DYNAMIC_SHARED_BYTES };

typedef struct {
    int32_t kind, line, variant, mode, size, count;
    int32_t space, address, is_address_wide, offset;
    int32_t loop_depth, operands[14], padding;
} Instruction;

typedef struct { int32_t offset, size; } Parameter;
typedef struct { uint64_t value; int32_t origin, is_wide, place, padding; } Constant;
typedef struct { int32_t kernel_count, data_bytes; } ModuleHeader;

typedef struct {
    char name[512];
    int32_t most_threads, register_bytes, shared_bytes, local_bytes;
    int32_t parameter_count, constant_count, instruction_count;
    int32_t was_backward; /* in its last launch. The driver sets this. */
} Kernel;

static inline const Parameter *parameters_of(const Kernel *kernel) { return (const Parameter *)(kernel + 1); }

static inline const Constant *constants_of(const Kernel *kernel) {
    return (const Constant *)(parameters_of(kernel) + kernel->parameter_count);
}

static inline const Instruction *code_of(const Kernel *kernel) {
    return (const Instruction *)(constants_of(kernel) + kernel->constant_count);
}

static inline const Kernel *kernel_after(const Kernel *kernel) {
    return (const Kernel *)(code_of(kernel) + kernel->instruction_count);
}

/* Computes all lanes, so it must not trap on the junk in those that are idle. */
typedef void Operation(const char *registers, const int32_t *operands, void *result);
extern Operation *const operations[];
