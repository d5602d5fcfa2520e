/* A folder of programs that a driver has built. Each file is named by its key, and holds a checksum and a program.
 *
 * It takes no locks, since a file appears by a rename. Any failure counts as a miss. */
#pragma once
#include "driver.h"
#include "files.h"

#define TK_EMPTY_HASH UINT64_C(0xcbf29ce484222325)

/* Adds to a 64-bit FNV-1a hash. */
static uint64_t tk_hash(uint64_t hash, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) hash = (hash ^ ((const unsigned char *)data)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

static size_t tk_text_bytes(const char *text) {
    size_t bytes = 1;
    while (*text++) bytes++;
    return bytes;
}

typedef struct {
    uint64_t checksum; /* of the key and the program */
    unsigned char program[];
} tk_cache_entry;

/* FOLDER/KEY.SUFFIX with both numbers in hexadecimal, or FOLDER/KEY if the suffix is 0. The caller releases it. */
static char *tk_cache_path(const char *folder, uint64_t key, uint64_t suffix) {
    size_t length = tk_text_bytes(folder) - 1;
    char *path = tk_allocate(length + 2 * (1 + 16) + 1);
    if (!path) return NULL;
    char *end = (char *)__builtin_memcpy(path, folder, length) + length;
    for (int part = 0; part < (suffix ? 2 : 1); part++) {
        *end++ = part ? '.' : '/';
        for (int shift = 60; shift >= 0; shift -= 4) *end++ = "0123456789abcdef"[(part ? suffix : key) >> shift & 15];
    }
    return path;
}

/* A whole tk_cache_entry, for the caller to unmap. It has no address if there is none. */
static tk_mapping tk_cache_get(const char *folder, uint64_t key) {
    char *path = tk_cache_path(folder, key, 0);
    tk_mapping file = {0};
    bool is_mapped = path && tk_map_file(path, &file) && file.address;
    tk_release(path);
    if (!is_mapped) return (tk_mapping){0};
    const tk_cache_entry *entry = file.address;
    if (file.size > sizeof *entry && entry->checksum == tk_hash(key, entry->program, file.size - sizeof *entry))
        return file;
    tk_unmap_file(file);
    return (tk_mapping){0};
}

static void tk_cache_put(const char *folder, uint64_t key, tk_cache_entry *entry, size_t program_size) {
    int64_t writer[] = {tk_process(), tk_now(), (intptr_t)entry};
    char *path = tk_cache_path(folder, key, 0);
    char *partial = tk_cache_path(folder, key, tk_hash(TK_EMPTY_HASH, writer, sizeof writer) | 1);
    entry->checksum = tk_hash(key, entry->program, program_size);
    if (path && partial) tk_replace_file(path, partial, entry, sizeof *entry + program_size);
    tk_release(path), tk_release(partial);
}
