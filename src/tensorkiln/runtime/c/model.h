/* An open model, as contexts see it. */
#pragma once
#include "plan.h"
#include "system.h"

struct NAME_model {
    const tk_plan *plan;
    const char *weights;
    char *derived;
    /* Empty where the caller supplied the memory. */
    tk_mapping file, own_derived;
    void *own_memory;
    /* On a GPU. */
    struct tk_device *device;
    void *device_weights, *device_derived;
    void **subgraphs; /* what their provider opened */
    int process;
};

/* What runs steps on the CPU: job.h or serial_job.h. */
typedef struct tk_job tk_job;

/* Where each tk_space starts. */
typedef struct {
    const void *const *inputs;
    void *const *outputs;
    char *arena;
    const char *weights, *derived;
} tk_memory;

static bool tk_is_usable(const tensorkiln_pool *pool) { return !pool || (pool->threads >= 1 && pool->parallel_for); }
