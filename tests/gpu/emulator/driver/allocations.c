/* The device's memory, which is the host's. */
#include "driver.h"

/* New memory is full of NaNs. A gap follows it, so that an overrun does not land in the next allocation. */
enum { ALIGNMENT = 256, POISON = 0xFF, GAP = 4096 };

static Allocation *allocations;
static size_t count;

void add_allocation(Allocation allocation) {
    allocations = realloc(allocations, (count + 1) * sizeof allocation);
    allocations[count++] = allocation;
}

void remove_allocation(const void *start) {
    size_t index = 0;
    while (index < count && allocations[index].start != start) index++;
    if (index < count) allocations[index] = allocations[--count];
}

const Allocation *find_allocation(const void *start, size_t size) {
    for (const Allocation *each = allocations + count; each-- != allocations;) {
        size_t offset = (uintptr_t)start - (uintptr_t)each->start;
        if (offset <= each->size && size <= each->size - offset) return each;
    }
    return NULL;
}

bool is_allocated(const void *start, size_t size, bool is_pinned) {
    const Allocation *found = find_allocation(start, size);
    return found && found->is_pinned == is_pinned;
}

static CUresult allocate(void **start, size_t size, bool is_pinned) {
    REQUIRE(size > 0 && !is_capturing());
    if (size > (size_t)emulator_settings.largest_allocation && !is_pinned) return CUDA_ERROR_OUT_OF_MEMORY;
    void **owner = make(size + GAP + ALIGNMENT);
    if (!owner) return unmake(owner), CUDA_ERROR_OUT_OF_MEMORY;
    void **aligned = (void **)((uintptr_t)owner / ALIGNMENT * ALIGNMENT + ALIGNMENT);
    aligned[-1] = owner;
    add_allocation((Allocation){*start = memset(aligned, POISON, size), size, is_pinned});
    return note("allocate"), CUDA_SUCCESS;
}

static CUresult release(void **start, bool is_pinned) {
    REQUIRE(is_allocated(start, 1, is_pinned) && find_allocation(start, 1)->start == (char *)start);
    remove_allocation(start);
    return unmake(start[-1]);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT; MAY_FAIL;
    return allocate((void **)address, size, false);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(!flags);
    return allocate(address, size, true);
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    return release((void **)address, false);
}

CUresult cuMemFreeHost(void *address) {
    IN_CONTEXT;
    return release(address, true);
}

/* These make memory of the caller's count as the device's, and undo that. */
EXPORTED void emulator_adopt(void *start, size_t size) {
    LOCKED;
    add_allocation((Allocation){start, size, false});
}

EXPORTED void emulator_disown(void *start) {
    LOCKED;
    remove_allocation(start);
}
