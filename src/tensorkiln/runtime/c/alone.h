/* No operating system: no files, threads or clock. WebAssembly still has a heap, and a freestanding build has none. */
#pragma once

#if defined(TK_FREESTANDING)

static void *tk_acquire(size_t size) { return (void)size, NULL; }
static void tk_release(void *memory) { (void)memory; }

#elif __STDC_HOSTED__

#include <stdlib.h>
static void *tk_acquire(size_t size) { return aligned_alloc(TK_SEPARATION, size); }
static void tk_release(void *memory) { free(memory); }

#else
#include "heap.h"
#endif

static bool tk_map_file(const char *path, tk_mapping *mapping) { return (void)path, (void)mapping, false; }
static void tk_unmap_file(tk_mapping file) { (void)file; }

#ifndef TK_BARE_METAL
static void *tk_allocate(size_t size);

static tk_mapping tk_map_pages(size_t size) { return (tk_mapping){tk_allocate(size), size}; }
static void tk_unmap_pages(tk_mapping pages) { tk_release(pages.address); }
static void tk_yield(void) {}
#endif
