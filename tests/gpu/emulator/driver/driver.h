/* The stand-in for NVIDIA's driver. It checks the order and the arguments of calls, more strictly than the real one.
 * Its functions are defined through the real cuda.h, which decides their symbols. */
#pragma once
#define _GNU_SOURCE
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

/* Holds the lock to the end of the function. */
#define LOCKED __attribute__((cleanup(unlock), unused)) int held = lock()
/* A call that breaks a rule fails, and is also recorded, because its caller may ignore the result. */
#define REQUIRE(condition) do if (!(condition)) return misuse(__func__, #condition); while (0)
#define MAY_FAIL if (is_time_to_fail()) return CUDA_ERROR_UNKNOWN
#define IN_CONTEXT LOCKED; REQUIRE(context_depth > 0)

/* device.c */
extern _Thread_local int context_depth;
int lock(void);
void unlock(int *held);
bool is_time_to_fail(void);
CUresult misuse(const char *function, const char *condition);
/* Gives back the error, whose string is now this text. */
__attribute__((format(printf, 2, 3))) CUresult explain(CUresult error, const char *format, ...);
void note(const char *word);
/* For the objects that the caller must destroy. */
void *make(size_t size);
CUresult unmake(void *made);
int most_shared_bytes(void);

/* allocations.c */
void add_allocation(Allocation);
void remove_allocation(const void *start);
bool is_allocated(const void *start, size_t size, bool is_pinned);

/* modules.c */
struct CUfunc_st {
    const Kernel *kernel;
    const char *ptx, *module_data;
    int most_dynamic_shared_bytes;
};

/* streams.c */
bool is_capturing(void);
bool ends_with_kernel(CUstream);
CUresult enqueue_launch(CUstream, Launch *);

/* launches.c */
CUresult perform_launch(const Launch *, int64_t *nanoseconds);
