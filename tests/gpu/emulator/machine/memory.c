/* Loads, stores, atomic operations and asynchronous copies, with their bounds and alignment. */
#include <stdlib.h>

#include "machine.h"

enum { SECTOR_BYTES = 32 };

static const char *const SPACE_NAMES[] = {"generic", "global", "shared", "local", "parameter"};

void addresses_of(const Instruction *instruction, u64 addresses[LANES]) {
    const u32 *cells = narrow(instruction->address);
    s32 offset = instruction->offset;
    if (instruction->is_address_wide) EVERY_LANE addresses[lane] = ((const u64 *)cells)[lane] + offset;
    else EVERY_LANE addresses[lane] = (u32)(cells[lane] + offset);
}

static void check_alignment(Space space, u32 lane, u64 address, u32 size) {
    if (address & (size - 1))
        fault(MISALIGNED_ADDRESS, lane, "misaligned %s access of %u bytes at %#llx", SPACE_NAMES[space], size,
              (unsigned long long)address);
}

/* `latest` is the allocation that the last lane used. */
INLINE char *locate_global(u32 lane, u64 address, u32 size, Allocation *latest) {
    char *place = (char *)(uintptr_t)address;
    u64 offset = address - (uintptr_t)latest->start;
    if (offset >= latest->size || offset + size > latest->size) {
        const Allocation *found = find_allocation(place, size);
        if (!found)
            fault(ILLEGAL_ADDRESS, lane, "global access of %u bytes at %p is out of bounds", size, (void *)place);
        *latest = *found;
    }
    return place;
}

void locate(Space space, Lanes lanes, const u64 addresses[LANES], u32 size, char *places[LANES]) {
    if (space == GLOBAL) {
        Allocation latest = {0};
        u64 sector = 0, sectors = 0;
        FOR_LANES(lane, lanes) {
            check_alignment(space, lane, addresses[lane], size);
            places[lane] = locate_global(lane, addresses[lane], size, &latest);
            sectors += addresses[lane] / SECTOR_BYTES != sector, sector = addresses[lane] / SECTOR_BYTES;
        }
        machine.statistics->global_sectors += sectors;
        return;
    }
    const Launch *launch = machine.launch;
    u32 stride = space == LOCAL ? launch->kernel->local_bytes : 0;
    u32 bytes = space == LOCAL ? stride : space == SHARED ? machine.shared_bytes : launch->parameter_bytes;
    char *start = space == LOCAL ? machine.warp->local : space == SHARED ? machine.shared : (char *)launch->parameters;
    FOR_LANES(lane, lanes) {
        u64 address = addresses[lane];
        if (address >= bytes || address + size > bytes)
            fault(ILLEGAL_ADDRESS, lane, "%s access of %u bytes at %lld is out of bounds: there are %u",
                  SPACE_NAMES[space], size, (long long)address, bytes);
        check_alignment(space, lane, address, size);
        places[lane] = start + lane * stride + address;
    }
}

#define LOAD_AS(Type, cells) FOR_LANES(lane, lanes) cells[lane] = ((const Type *)places[lane])[element]

static void load(const Instruction *instruction, Lanes lanes, char *const places[LANES]) {
    for (int element = 0; element < instruction->count; element++) {
        u32 *cells = narrow(instruction->operands[element]);
        bool is_signed = instruction->mode;
        if (instruction->size == 4) LOAD_AS(u32, cells);
        else if (instruction->size == 8) LOAD_AS(u64, ((u64 *)cells));
        else if (instruction->size == 2 && is_signed) LOAD_AS(s16, cells);
        else if (instruction->size == 2) LOAD_AS(u16, cells);
        else if (is_signed) LOAD_AS(s8, cells);
        else LOAD_AS(u8, cells);
    }
}

/* Removes from `lanes` the one whose turn it is. */
INLINE u32 take_turn(Lanes *lanes) {
    u32 lane = machine.is_backward ? LANES - 1 - __builtin_clz(*lanes) : __builtin_ctz(*lanes);
    return *lanes &= ~(1u << lane), lane;
}

INLINE void store_cell(char *place, int32_t source, u32 lane, int size) {
    if (size == 4) *(u32 *)place = narrow(source)[lane];
    else if (size == 2) *(u16 *)place = (u16)narrow(source)[lane];
    else if (size == 1) *(u8 *)place = (u8)narrow(source)[lane];
    else *(u64 *)place = wide(source)[lane];
}

static void store(const Instruction *instruction, Lanes lanes, char *const places[LANES]) {
    while (lanes) {
        u32 lane = take_turn(&lanes);
        for (int element = 0; element < instruction->count; element++)
            store_cell(places[lane] + element * instruction->size, instruction->operands[element], lane,
                       instruction->size);
    }
}

static void update(const Instruction *instruction, Lanes lanes, char *const places[LANES]) {
    int32_t new = instruction->operands[0], old = instruction->operands[1];
    while (lanes) {
        u32 lane = take_turn(&lanes);
        memcpy((char *)narrow(old) + lane * instruction->size, places[lane], instruction->size);
        compute(instruction, narrow(new));
        store_cell(places[lane], new, lane, instruction->size);
    }
}

static void access_space(const Instruction *instruction, Space space, Lanes lanes, const u64 addresses[LANES]) {
    char *places[LANES];
    u32 size = instruction->size * instruction->count;
    locate(space, lanes, addresses, size, places);
    if (space == SHARED) {
        count_bank_conflicts(lanes, addresses, size);
        Access access = instruction->kind == LOAD ? READ : instruction->kind == STORE ? WRITE : UPDATE;
        check_shared(access, lanes, addresses, size);
    }
    if (space == GLOBAL && instruction->kind != LOAD)
        FOR_LANES(lane, lanes & ~machine.warp->has_awaited_grid)
            fault(OTHER_FAULT, lane, "a launch that may start early writes before griddepcontrol.wait");
    (instruction->kind == LOAD ? load : instruction->kind == STORE ? store : update)(instruction, lanes, places);
}

void access_memory(const Instruction *instruction, Lanes lanes) {
    u64 addresses[LANES];
    addresses_of(instruction, addresses);
    if (instruction->space != GENERIC) {
        access_space(instruction, instruction->space, lanes, addresses);
        return;
    }
    Lanes in_space[PARAMETER] = {0};
    FOR_LANES(lane, lanes) {
        u64 window = addresses[lane] >> WINDOW_SHIFT;
        bool is_global = window != SHARED && window != LOCAL;
        in_space[is_global ? GLOBAL : window] |= 1u << lane;
        if (!is_global) addresses[lane] -= window << WINDOW_SHIFT;
    }
    for (Space space = GLOBAL; space < PARAMETER; space++)
        if (in_space[space]) access_space(instruction, space, in_space[space], addresses);
}

/* A copy lands as late as it may, at its wait. Until then its destination holds NaNs. */
void start_copy(const Instruction *instruction, Lanes lanes) {
    Warp *warp = machine.warp;
    u32 size = instruction->size;
    u64 addresses[LANES];
    char *places[LANES];
    addresses_of(instruction, addresses);
    locate(SHARED, lanes, addresses, size, places);
    count_bank_conflicts(lanes, addresses, size);
    check_shared(START_COPY, lanes, addresses, size);

    if (warp->copy_count == warp->copy_room)
        warp->copies = realloc(warp->copies, (warp->copy_room = 2 * warp->copy_room + 8) * sizeof(Copy));
    Copy *copy = &warp->copies[warp->copy_count++];
    copy->lanes = lanes, copy->size = size;
    Allocation latest = {0};
    u64 sector = 0;
    FOR_LANES(lane, lanes) {
        u64 from = wide(instruction->operands[0])[lane] + instruction->variant;
        u32 valid = narrow(instruction->operands[1])[lane];
        memset(places[lane], 0xFF, size);
        copy->to[lane] = (u32)addresses[lane], copy->valid[lane] = valid;
        copy->group[lane] = warp->committed_groups[lane];
        if (!valid) continue;
        if (valid > size) fault(OTHER_FAULT, lane, "a copy of %u bytes has a source of %u", size, valid);
        check_alignment(GLOBAL, lane, from, size);
        copy->from[lane] = locate_global(lane, from, valid, &latest);
        machine.statistics->global_sectors += from / SECTOR_BYTES != sector, sector = from / SECTOR_BYTES;
    }
}

void await_copies(Lanes lanes, u32 groups_left) {
    Warp *warp = machine.warp;
    u32 kept = 0;
    for (Copy *copy = warp->copies; copy < warp->copies + warp->copy_count; copy++) {
        u64 addresses[LANES];
        Lanes landed = 0;
        FOR_LANES(lane, lanes & copy->lanes) {
            if (warp->committed_groups[lane] - copy->group[lane] <= groups_left) continue;
            char *to = machine.shared + (addresses[lane] = copy->to[lane]);
            if (copy->valid[lane] < copy->size) memset(to, 0, copy->size);
            if (copy->valid[lane]) memcpy(to, copy->from[lane], copy->valid[lane]);
            landed |= 1u << lane;
        }
        check_shared(FINISH_COPY, landed, addresses, copy->size);
        if (copy->lanes &= ~landed) warp->copies[kept++] = *copy;
    }
    warp->copy_count = kept;
}
