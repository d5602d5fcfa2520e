/* What the driver and the machine know of each other, and what Python sees. One lock, the driver's, guards it all. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "program.h"

#define EXPORTED __attribute__((visibility("default")))

/* Python's Settings explains these. Each is also read from the environment, as PTX_EMULATOR_<name>. */
#define SETTINGS(X)                                                                                                    \
    X(capability, 80) X(order, ALTERNATING) X(checks_races, 1) X(accepts_cubins, 0) X(devices, 1)                      \
    X(driver_version, 13000) X(largest_allocation, 1ll << 34) X(kernel_nanoseconds, 0) X(calls_until_failure, -1)
enum { ALTERNATING, FORWARD, BACKWARD };
#define SETTING_FIELD(name, initial) int64_t name;
typedef struct { SETTINGS(SETTING_FIELD) } Settings;
EXPORTED extern Settings emulator_settings;

/* Python's Launch explains these. */
typedef struct {
    const char *kernel;
    int64_t blocks, threads, shared_bytes, instructions, mma_products, fma_products, global_sectors;
    int64_t conflicts_in_loops, conflicts_elsewhere, conflict_line, uninitialised_reads, nanoseconds;
} Statistics;

enum { MULTIPROCESSORS = 108, MOST_PARAMETER_BYTES = 4096, MESSAGE_BYTES = 1024 };

typedef struct {
    const Kernel *kernel;
    const char *ptx, *module_data;
    uint32_t grid[3], block[3], dynamic_shared_bytes;
    bool may_start_early; /* before the kernel that precedes it has finished */
    uint32_t parameter_bytes;
    _Alignas(16) char parameters[];
} Launch;

typedef enum { NO_FAULT, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, OTHER_FAULT } Fault;

Fault run_launch(const Launch *launch, bool is_backward, Statistics *statistics, char message[MESSAGE_BYTES]);

typedef struct { char *start; size_t size; bool is_pinned; } Allocation;

/* The one that holds all of these bytes, or NULL. It is valid until the next is made or freed. */
const Allocation *find_allocation(const void *start, size_t size);
