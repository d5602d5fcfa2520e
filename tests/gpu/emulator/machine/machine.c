/* Blocks, warps, the flow of control, and barriers. */
#include "machine.h"

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_WARPS = 32 };
/* Far more than a block of any model takes. Blocks run in turn, so one that waits for another would never end. */
static const int64_t MOST_INSTRUCTIONS_OF_A_BLOCK = 1ll << 31;

Machine machine;
static Warp warps[MOST_WARPS];
static u32 warp_count;
static int64_t instruction_limit;
static jmp_buf escape;
static char *fault_message;

void fault(Fault kind, u32 lane, const char *format, ...) {
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    const char *text = machine.launch->ptx;
    for (int line = 1; line < machine.instruction->line; line++) text = strchr(text, '\n') + 1;
    text += strspn(text, " \t");
    snprintf(fault_message, MESSAGE_BYTES, "%.200s: %s (block %llu, thread %u, PTX line %d: %.*s)",
             machine.launch->kernel->name, cause, (unsigned long long)machine.block, thread_of(lane),
             machine.instruction->line, machine.instruction->line ? (int)strcspn(text, "\n") : 0, text);
    longjmp(escape, kind);
}

/* For only some of the lanes, or with a rounding that is not the default. */
static void compute_with_care(const Instruction *instruction, Lanes active) {
    static const int roundings[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    union { u32 narrow[LANES]; u64 wide[LANES]; } result;
    if (instruction->mode) fesetround(roundings[instruction->mode]);
    compute(instruction, &result);
    if (instruction->mode) fesetround(FE_TONEAREST);
    u32 *cells = narrow(instruction->operands[0]);
    if (instruction->size == 8) FOR_LANES(lane, active) ((u64 *)cells)[lane] = result.wide[lane];
    else
        for (u32 lane = 0; lane < LANES; lane++)
            cells[lane] ^= (cells[lane] ^ result.narrow[lane]) & -(active >> lane & 1);
}

static void suspend(Warp *warp, Lanes lanes, int32_t next) {
    for (u32 lane = 0; lane < LANES; lane++) warp->next[lane] = lanes >> lane & 1 ? next : warp->next[lane];
}

static Lanes lanes_at(const Warp *warp, int32_t position) {
    Lanes lanes = 0;
    for (u32 lane = 0; lane < LANES; lane++) lanes |= (Lanes)(warp->next[lane] == position) << lane;
    return lanes;
}

static int32_t earliest(const Warp *warp, Lanes lanes) {
    u32 least = INT32_MAX;
    for (u32 lane = 0; lane < LANES; lane++) {
        u32 position = warp->next[lane] | ((lanes >> lane & 1) - 1);
        least = position < least ? position : least;
    }
    return least;
}

/* The lanes that must have come to an instruction of the warp before it is executed. */
static Lanes members_of(const Instruction *instruction, Lanes active) {
    if (instruction->kind >= LOAD_MATRIX) {
        if (machine.warp->live != ALL_LANES) fault(OTHER_FAULT, __builtin_ctz(active), "the warp is not whole");
        return ALL_LANES;
    }
    Lanes members = 0;
    FOR_LANES(lane, active) {
        Lanes mask = narrow(instruction->address)[lane];
        if (!(mask >> lane & 1)) fault(OTHER_FAULT, lane, "the lane is not in its own mask");
        members |= mask;
    }
    return members & machine.warp->live;
}

/* Runs `active` from `position`, until they part, or must wait, or get as far as the lanes that stand at `others`. */
static void run_lanes(Warp *warp, Lanes active, int32_t position, int32_t others) {
    const Instruction *code = code_of(machine.launch->kernel);
    Statistics *statistics = machine.statistics;
    while (position < others) {
        const Instruction *instruction = machine.instruction = &code[position++];
        statistics->instructions++;
        switch ((Kind)instruction->kind) {
        case FUSED: statistics->fma_products += __builtin_popcount(active); /* fall through */
        case COMPUTE:
            if (active != warp->live || instruction->mode) compute_with_care(instruction, active);
            else compute(instruction, narrow(instruction->operands[0]));
            break;
        case LOAD:
        case STORE:
        case ATOMIC: access_memory(instruction, active); break;
        case COPY: start_copy(instruction, active); break;
        case COMMIT_COPIES: FOR_LANES(lane, active) warp->committed_groups[lane]++; break;
        case AWAIT_COPIES: await_copies(active, instruction->count); break;
        case AWAIT_GRID: warp->has_awaited_grid |= active; break;
        case ACTIVE_MASK: FOR_LANES(lane, active) narrow(instruction->operands[0])[lane] = active; break;
        case JUMP:
        case BRANCH: {
            if (statistics->instructions > instruction_limit)
                fault(OTHER_FAULT, __builtin_ctz(active), "it does not end");
            Lanes taken = active;
            if (instruction->kind == BRANCH) taken &= lanes_where(narrow(instruction->operands[0]));
            if (taken == active) position = instruction->offset;
            else if (taken) suspend(warp, taken, instruction->offset), active &= ~taken, others = 0;
            break;
        }
        case EXIT:
            warp->live &= ~active;
            warp->awaiting_lanes = 0; /* They may have been waiting for these. */
            return;
        case TRAP: fault(OTHER_FAULT, __builtin_ctz(active), "trap");
        case BARRIER: warp->at_barrier |= active, others = 0; break;
        case WARP_BARRIER:
        case SHUFFLE:
        case VOTE:
        case LOAD_MATRIX:
        case MULTIPLY_MATRICES:
            if (warp->awaiting_lanes) active |= warp->awaiting_lanes & lanes_at(warp, position - 1);
            if (members_of(instruction, active) & ~active) {
                warp->awaiting_lanes |= active, position--, others = 0;
                break;
            }
            warp->awaiting_lanes &= ~active;
            if (instruction->kind == WARP_BARRIER) note_warp_barrier();
            else if (instruction->kind == SHUFFLE) shuffle(instruction, active);
            else if (instruction->kind == VOTE) vote(instruction, active);
            else if (instruction->kind == LOAD_MATRIX) load_matrix(instruction);
            else multiply_matrices(instruction);
        }
    }
    suspend(warp, active, position);
}

/* Until each lane has ended or stands at a barrier. */
static void run_warp(Warp *warp) {
    machine.warp = warp;
    for (Lanes ready; (ready = warp->live & ~warp->at_barrier & ~warp->awaiting_lanes);) {
        int32_t position = earliest(warp, ready);
        Lanes active = ready & lanes_at(warp, position);
        run_lanes(warp, active, position, earliest(warp, ready & ~active));
    }
    FOR_LANES(lane, warp->awaiting_lanes) {
        machine.instruction = &code_of(machine.launch->kernel)[warp->next[lane]];
        fault(OTHER_FAULT, lane, "divergent warp: some of its lanes never come to this instruction");
    }
}

static Lanes lanes_of_warp(u32 number) { return (Lanes)low_bits(machine.statistics->threads - number * LANES); }

/* Lets all threads through the barrier at which they stand. Returns false if they have ended instead. */
static bool pass_barrier(void) {
    const Warp *waiting = warps;
    while (waiting < warps + warp_count && !waiting->live) waiting++;
    if (waiting == warps + warp_count) return false;
    int32_t after = waiting->next[__builtin_ctz(waiting->live)];
    machine.instruction = &code_of(machine.launch->kernel)[after - 1];
    for (Warp *warp = warps; warp < warps + warp_count; warp++) {
        machine.warp = warp;
        FOR_LANES(lane, lanes_of_warp(warp->number) & ~warp->live)
            fault(OTHER_FAULT, lane, "missed barrier: the thread has ended while others wait here");
        FOR_LANES(lane, warp->live & ~lanes_at(warp, after))
            fault(OTHER_FAULT, lane, "divergent barrier: the thread waits at another while others wait here");
        warp->at_barrier = 0;
    }
    note_block_barrier();
    return true;
}

static u32 *special(int number) { return narrow(number * LANES * sizeof(u32)); }

static void broadcast(u32 *cells, u32 value) {
    for (u32 lane = 0; lane < LANES; lane++) cells[lane] = value;
}

static u32 coordinate(u64 index, const u32 shape[3], int axis) {
    for (int inner = 0; inner < axis; inner++) index /= shape[inner];
    return index % shape[axis];
}

static void run_block(void) {
    instruction_limit = machine.statistics->instructions + MOST_INSTRUCTIONS_OF_A_BLOCK;
    reset_shared_memory();
    for (Warp *warp = warps; warp < warps + warp_count; warp++) {
        machine.warp = warp;
        warp->live = lanes_of_warp(warp->number);
        warp->has_awaited_grid = machine.launch->may_start_early ? 0 : ALL_LANES;
        warp->copy_count = warp->synchronised_at = 0;
        suspend(warp, ALL_LANES, 0);
        memset(warp->local, 0xFF, LANES * machine.launch->kernel->local_bytes);
        for (int axis = 0; axis < 3; axis++)
            broadcast(special(BLOCK_INDEX + axis), coordinate(machine.block, machine.launch->grid, axis));
    }
    do
        for (u32 turn = 0; turn < warp_count; turn++)
            run_warp(&warps[machine.is_backward ? warp_count - 1 - turn : turn]);
    while (pass_barrier());
}

/* Sets the registers that are the same in every block. */
static void create_warp(u32 number) {
    const Launch *launch = machine.launch;
    const Kernel *kernel = launch->kernel;
    machine.warp = &warps[number];
    warps[number] = (Warp){.number = number, .registers = aligned_alloc(128, kernel->register_bytes),
                           .local = malloc(LANES * kernel->local_bytes + 1)};
    memset(machine.warp->registers, 0, kernel->register_bytes);
    for (int axis = 0; axis < 3; axis++) {
        FOR_LANES(lane, ALL_LANES)
            special(THREAD_INDEX + axis)[lane] = coordinate(thread_of(lane), launch->block, axis);
        broadcast(special(BLOCK_SHAPE + axis), launch->block[axis]);
        broadcast(special(GRID_SHAPE + axis), launch->grid[axis]);
    }
    FOR_LANES(lane, ALL_LANES) special(LANE_INDEX)[lane] = lane;
    broadcast(special(DYNAMIC_SHARED_BYTES), launch->dynamic_shared_bytes);
    const u64 origins[] = {[MODULE_DATA] = (uintptr_t)launch->module_data, [DYNAMIC_SHARED] = kernel->shared_bytes};
    for (const Constant *each = constants_of(kernel); each < constants_of(kernel) + kernel->constant_count; each++) {
        u64 value = origins[each->origin] + each->value;
        if (each->is_wide) FOR_LANES(lane, ALL_LANES) wide(each->place)[lane] = value;
        else broadcast(narrow(each->place), (u32)value);
    }
}

Fault run_launch(const Launch *launch, bool is_backward, Statistics *statistics, char message[MESSAGE_BYTES]) {
    *statistics = (Statistics){
        .kernel = launch->kernel->name,
        .blocks = (int64_t)launch->grid[0] * launch->grid[1] * launch->grid[2],
        .threads = launch->block[0] * launch->block[1] * launch->block[2],
        .shared_bytes = launch->kernel->shared_bytes + launch->dynamic_shared_bytes,
    };
    machine = (Machine){.launch = launch, .statistics = statistics, .is_backward = is_backward,
                        .shared_bytes = statistics->shared_bytes};
    fault_message = message;
    warp_count = (statistics->threads + LANES - 1) / LANES;
    for (u32 number = 0; number < warp_count; number++) create_warp(number);
    /* The caller may flush subnormal numbers, or trap. */
    fenv_t callers;
    fegetenv(&callers), fesetenv(FE_DFL_ENV);
    Fault outcome = setjmp(escape);
    if (!outcome)
        for (int64_t turn = 0; turn < statistics->blocks; turn++) {
            machine.block = is_backward ? statistics->blocks - 1 - turn : turn;
            run_block();
        }
    fesetenv(&callers);
    for (Warp *warp = warps; warp < warps + warp_count; warp++)
        free(warp->registers), free(warp->local), free(warp->copies);
    return outcome;
}
