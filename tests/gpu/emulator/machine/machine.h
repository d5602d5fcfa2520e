/* The machine runs one block at a time, and in it one warp at a time, from barrier to barrier. It executes each
 * instruction for all the lanes that have reached it. */
#pragma once
#include <string.h>

#include "emulator.h"
#include "lanes.h"

typedef uint32_t Lanes; /* a bit for each */
#define ALL_LANES UINT32_MAX
#define FOR_LANES(lane, lanes)                                                                                         \
    for (Lanes lane##_rest = (lanes), lane; lane##_rest && (lane = __builtin_ctz(lane##_rest), true);                  \
         lane##_rest &= lane##_rest - 1)

/* One cp.async that has not landed. */
typedef struct {
    Lanes lanes;
    u32 size, to[LANES], valid[LANES], group[LANES];
    const char *from[LANES];
} Copy;

typedef struct {
    u32 number;
    char *registers, *local;
    Lanes live, at_barrier, awaiting_lanes, has_awaited_grid;
    int32_t next[LANES]; /* the instruction of each lane that is not running */
    Copy *copies;
    u32 copy_count, copy_room, committed_groups[LANES];
    u32 synchronised_at; /* by the clock in shared.c */
} Warp;

typedef struct {
    const Launch *launch;
    Statistics *statistics;
    bool is_backward;
    u64 block;
    Warp *warp;
    const Instruction *instruction;
    char *shared;
    u32 shared_bytes;
} Machine;

extern Machine machine;

INLINE u32 *narrow(int32_t place) { return (u32 *)(machine.warp->registers + place); }
INLINE u64 *wide(int32_t place) { return (u64 *)(machine.warp->registers + place); }
INLINE u32 thread_of(u32 lane) { return machine.warp->number * LANES + lane; }

INLINE void compute(const Instruction *instruction, void *result) {
    operations[instruction->variant](machine.warp->registers, instruction->operands, result);
}

INLINE Lanes lanes_where(const u32 *predicate) {
    Lanes lanes = 0;
    for (u32 lane = 0; lane < LANES; lane++) lanes |= predicate[lane] << lane;
    return lanes;
}

/* Ends the launch. */
_Noreturn __attribute__((format(printf, 3, 4))) void fault(Fault kind, u32 lane, const char *format, ...);

/* memory.c */
void addresses_of(const Instruction *, u64 addresses[LANES]);
void locate(Space, Lanes, const u64 addresses[LANES], u32 size, char *places[LANES]);
void access_memory(const Instruction *, Lanes);
void start_copy(const Instruction *, Lanes);
void await_copies(Lanes, u32 groups_left);

/* shared.c */
typedef enum { READ, READ_BY_WARP, WRITE, UPDATE, START_COPY, FINISH_COPY } Access;
void reset_shared_memory(void);
void note_block_barrier(void);
void note_warp_barrier(void);
void check_shared(Access, Lanes, const u64 addresses[LANES], u32 size);
void count_bank_conflicts(Lanes, const u64 addresses[LANES], u32 size);

/* warp.c */
void shuffle(const Instruction *, Lanes);
void vote(const Instruction *, Lanes);
void load_matrix(const Instruction *);
void multiply_matrices(const Instruction *);
