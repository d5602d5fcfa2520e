/* All that the runtime takes from the operating system and the C library. toolchain/libc.py lists it for the linker.
 *
 * Each of the three systems gives memory and mapped files. With TK_HAS_THREADS it also gives threads and a clock. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define tk_memcpy __builtin_memcpy
#define tk_memset __builtin_memset
#else
#include <string.h>
#define tk_memcpy memcpy
#define tk_memset memset
#endif

/* Data that different threads write is kept this far apart: x86 prefetches cache lines in pairs. */
#ifdef TK_BARE_METAL
#define TK_SEPARATION 8
#else
#include <stdatomic.h>
#define TK_SEPARATION 128
#endif

typedef struct {
    void *address; /* NULL if there is none */
    size_t size;
} tk_mapping;

#if defined(TK_FREESTANDING) || defined(__wasm__)
#include "alone.h"
#elif defined(_WIN32)
#include "windows.h"
#else
#include "posix.h"
#endif

static size_t tk_separated(size_t size) { return (size + TK_SEPARATION - 1) / TK_SEPARATION * TK_SEPARATION; }

/* Zeroed memory that shares no cache line with anything else, or NULL. tk_release takes it back. */
static void *tk_allocate(size_t size) {
    void *memory = tk_acquire(tk_separated(size + 1));
    return memory ? tk_memset(memory, 0, size) : NULL;
}

/* The same in the caller's block, which has TK_SEPARATION bytes more than `size`. */
static void *tk_allocate_in(void *block, size_t size) {
    return tk_memset((char *)block + -(uintptr_t)block % TK_SEPARATION, 0, size);
}

static bool tk_is_aligned(const void *address, size_t alignment) { return ((uintptr_t)address & (alignment - 1)) == 0; }
