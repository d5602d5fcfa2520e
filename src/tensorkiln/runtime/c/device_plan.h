/* What a GPU library has beside its plan. codegen/gpu/tables.py prints it, and explains the commands. */
#pragma once
#include "plan.h"

typedef struct {
    const char *symbol;
    int32_t threads, shared_bytes; /* what a launch gives each block */
} tk_device_kernel;

typedef enum { TK_SEND, TK_AWAIT, TK_LAUNCH, TK_DUPLICATE, TK_FETCH, TK_PERFORM } tk_order;

typedef struct {
    tk_order order;
    int32_t number;
} tk_command;

/* The kernels in one form. CUDA has an image for each kernel, and OpenCL one for all. */
typedef struct {
    int32_t architecture, oldest_driver; /* for CUDA: such as 80 for sm_80, and a major release such as 12 */
    int32_t is_text;                     /* which the driver compiles */
    const char *const *images;
} tk_code;

/* What a provider runs. */
typedef struct {
    const char *provider;
    uint64_t offset, size, checksum; /* of its code, in the host's weights */
    int32_t buffer_count, size_count;
    const tk_location *buffers;
    const tk_slot *sizes;
    tk_slot results_size; /* Where it is 0, the provider is not called. */
} tk_subgraph;

typedef struct {
    int32_t kernel_count, command_count, code_count;
    const tk_device_kernel *kernels;
    const int32_t *setup_kernels, *step_kernels; /* the number of each call's kernel, or -1 if the host runs it */
    const tk_command *commands;
    const tk_code *codes; /* from the most preferred */
    uint64_t weights_size; /* how much of their start the device needs */
    /* If the host runs some steps, or takes decisions between them. */
    int32_t is_split;
    tk_slot host_arena_size;
    uint64_t host_weights; /* where they start */
    int32_t subgraph_count;
    const tk_subgraph *subgraphs;
} tk_device_plan;

extern const tk_device_plan NAME_device_plan;
