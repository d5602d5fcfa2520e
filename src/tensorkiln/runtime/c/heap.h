/* The heap of a WebAssembly module that has no C library. It serves a few large blocks, so a list is enough. */
#pragma once

#define TK_PAGE ((size_t)1 << 16)

/* Blocks lie end to end, each with this at the start of its first TK_SEPARATION bytes. */
typedef struct {
    size_t size; /* including those */
    bool in_use;
} tk_block;

static char *tk_heap_start, *tk_heap_end;

static tk_block *tk_block_after(tk_block *block) { return (tk_block *)((char *)block + block->size); }
static bool tk_is_in_heap(tk_block *block) { return (char *)block < tk_heap_end; }

/* Adds a free block at the end. Nothing else may grow the memory once the heap has started. */
static bool tk_grow_heap(size_t size) {
    size_t pages = size / TK_PAGE + 1, first = __builtin_wasm_memory_size(0);
    if (first + pages > SIZE_MAX / TK_PAGE || __builtin_wasm_memory_grow(0, pages) == SIZE_MAX) return false;
    tk_block *block = (tk_block *)(first * TK_PAGE);
    if (!tk_heap_start) tk_heap_start = tk_heap_end = (char *)block;
    if ((char *)block != tk_heap_end) return false;
    *block = (tk_block){pages * TK_PAGE, false};
    tk_heap_end += block->size;
    return true;
}

/* The first free block with room, or else the last one if that is free, or else NULL. Joins neighbours on its way. */
static tk_block *tk_find_block(size_t size) {
    for (tk_block *block = (tk_block *)tk_heap_start; tk_is_in_heap(block); block = tk_block_after(block)) {
        if (block->in_use) continue;
        while (tk_is_in_heap(tk_block_after(block)) && !tk_block_after(block)->in_use)
            block->size += tk_block_after(block)->size;
        if (block->size >= size || !tk_is_in_heap(tk_block_after(block))) return block;
    }
    return NULL;
}

static void *tk_acquire(size_t size) {
    if (size > SIZE_MAX - TK_PAGE) return NULL;
    size = (size + 2 * TK_SEPARATION - 1) / TK_SEPARATION * TK_SEPARATION;
    tk_block *block = tk_find_block(size);
    if (!block || block->size < size) {
        if (!tk_grow_heap(size - (block ? block->size : 0))) return NULL;
        block = tk_find_block(size);
    }
    size_t rest = block->size - size;
    *block = (tk_block){size, true};
    if (rest) *tk_block_after(block) = (tk_block){rest, false};
    return (char *)block + TK_SEPARATION;
}

static void tk_release(void *memory) {
    if (memory) ((tk_block *)((char *)memory - TK_SEPARATION))->in_use = false;
}

/* For JavaScript that calls the allocating functions, and so may not grow the memory itself.
 * Blocks are aligned as a workspace must be. */
void *NAME_heap_allocate(size_t size) { return tk_acquire(size); }
void NAME_heap_free(void *memory) { tk_release(memory); }
