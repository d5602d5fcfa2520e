/* Shared memory: its poison, its races and its banks.
 *
 * Each byte has a stamp for its last write and one for its reads, which say when and by whom. The clock ticks at each
 * barrier. So a race is found whichever of the two accesses came first here. */
#include "machine.h"

enum { MOST_SHARED_BYTES = 228 << 10, BANKS = 32, BANK_BYTES = 4 };

/* A stamp is a time, above a party. 0 is never. A party is a thread, or one of these plus a thread. */
typedef u32 Stamp;
enum {
    THREADS = 1024,
    SEVERAL_LANES = THREADS,
    SEVERAL_WARPS = 2 * THREADS,
    COPY_IN_FLIGHT = 3 * THREADS,
    PARTIES = 4 * THREADS
};

static _Alignas(128) char memory[MOST_SHARED_BYTES];
static Stamp writes[MOST_SHARED_BYTES], reads[MOST_SHARED_BYTES];
static Stamp now, last_block_barrier;

void reset_shared_memory(void) {
    machine.shared = memset(memory, 0xFF, machine.shared_bytes);
    now = last_block_barrier = PARTIES;
    if (!emulator_settings.checks_races) return;
    memset(writes, 0, machine.shared_bytes * sizeof(Stamp));
    memset(reads, 0, machine.shared_bytes * sizeof(Stamp));
}

static Stamp tick(void) {
    if (!(now += PARTIES) && emulator_settings.checks_races)
        fault(OTHER_FAULT, 0, "too many barriers to check for races");
    return now;
}

void note_block_barrier(void) { last_block_barrier = tick(); }

/* One with a partial mask counts for the whole warp. */
void note_warp_barrier(void) { machine.warp->synchronised_at = tick(); }

INLINE bool is_of_this_warp(Stamp stamp) {
    return stamp % PARTIES < SEVERAL_WARPS && stamp % THREADS / LANES == machine.warp->number;
}

INLINE bool happened_before(Stamp stamp, u32 party) {
    return stamp < last_block_barrier || (party < THREADS && stamp % PARTIES == party) ||
           (is_of_this_warp(stamp) && stamp < machine.warp->synchronised_at);
}

static _Noreturn void report_race(u32 lane, u64 address, bool is_write, Stamp earlier, const char *deed) {
    fault(OTHER_FAULT, lane, "race: shared byte %u is %s here, and was %s by thread %u%s with no barrier between",
          (u32)address, is_write ? "written" : "read", deed, earlier % THREADS,
          earlier % PARTIES < THREADS ? "" : " and others");
}

/* Checks and stamps `size` bytes that have the same stamps. */
INLINE void check_bytes(Access access, u32 lane, u64 address, u32 size) {
    u32 thread = thread_of(lane), party = access == READ_BY_WARP ? SEVERAL_LANES + thread : thread;
    Stamp written = writes[address], read = reads[address];
    bool is_write = access == WRITE || access == START_COPY;
    if (written % PARTIES >= COPY_IN_FLIGHT)
        fault(OTHER_FAULT, lane, "unawaited copy: shared byte %u is %s before thread %u has waited for its cp.async",
              (u32)address, is_write ? "written" : "read", written % THREADS);
    if (!happened_before(written, party)) report_race(lane, address, is_write, written, "written");
    if (is_write) {
        if (!happened_before(read, party)) report_race(lane, address, is_write, read, "read");
        Stamp stamp = now + party + (access == START_COPY ? COPY_IN_FLIGHT : 0);
        for (u32 byte = 0; byte < size; byte++) writes[address + byte] = stamp;
        return;
    }
    /* An atomic update counts as a read: it races with a write, and not with another update. */
    machine.statistics->uninitialised_reads += !written;
    if (!happened_before(read, party)) party = thread + (is_of_this_warp(read) ? SEVERAL_LANES : SEVERAL_WARPS);
    Stamp stamp = now + party;
    for (u32 byte = 0; byte < size; byte++) reads[address + byte] = stamp;
}

INLINE void check_lanes(Access access, Lanes lanes, const u64 addresses[LANES], u32 size) {
    FOR_LANES(lane, lanes) {
        const Stamp *written = &writes[addresses[lane]], *read = &reads[addresses[lane]];
        Stamp differences = 0;
        for (u32 byte = 0; byte < size; byte++) differences |= (written[byte] ^ written[0]) | (read[byte] ^ read[0]);
        if (!differences) check_bytes(access, lane, addresses[lane], size);
        else for (u32 byte = 0; byte < size; byte++) check_bytes(access, lane, addresses[lane] + byte, 1);
    }
}

void check_shared(Access access, Lanes lanes, const u64 addresses[LANES], u32 size) {
    if (!emulator_settings.checks_races) return;
    if (access == FINISH_COPY) {
        FOR_LANES(lane, lanes)
            for (u32 byte = 0; byte < size; byte++) writes[addresses[lane] + byte] = now + thread_of(lane);
    }
    /* The usual sizes get loops of their own, which are vectorised. */
    else if (size == 16) check_lanes(access, lanes, addresses, 16);
    else if (size == 4) check_lanes(access, lanes, addresses, 4);
    else check_lanes(access, lanes, addresses, size);
}

/* The banks serve 128 bytes at a time: a warp's words, or half a warp's 8 bytes, or a quarter's 16. Such a phase takes
 * as many turns as the most distinct words that it wants from one bank. Each turn after the first is a conflict. */
void count_bank_conflicts(Lanes lanes, const u64 addresses[LANES], u32 size) {
    u32 shift = __builtin_ctz(size < BANK_BYTES ? BANK_BYTES : size), width = BANKS * BANK_BYTES >> shift;
    u32 conflicts = 0;
    for (u32 first = 0; first < LANES; first += width) {
        u32 wanted[BANKS][LANES], turns = 1;
        u8 counts[BANKS] = {0};
        FOR_LANES(lane, lanes & (Lanes)low_bits(width) << first) {
            u32 unit = (u32)addresses[lane] >> shift, bank = unit & (width - 1), seen = 0;
            while (seen < counts[bank] && wanted[bank][seen] != unit) seen++;
            if (seen < counts[bank]) continue;
            wanted[bank][counts[bank]++] = unit;
            turns = counts[bank] > turns ? counts[bank] : turns;
        }
        conflicts += turns - 1;
    }
    if (!conflicts) return;
    Statistics *statistics = machine.statistics;
    bool is_in_loop = machine.instruction->loop_depth;
    if (is_in_loop || !statistics->conflicts_in_loops) statistics->conflict_line = machine.instruction->line;
    if (is_in_loop) statistics->conflicts_in_loops += conflicts;
    else statistics->conflicts_elsewhere += conflicts;
}
