/* Launches: their limits, their order, their statistics and the time that they are said to take. */
#include "driver.h"

/* While it records, each launch that ends is appended. */
EXPORTED struct { int64_t is_on, count; Statistics *launches; } emulator_recording;

static CUresult launch_kernel(const CUlaunchConfig *config, CUfunction function, void **parameters,
                              bool may_start_early) {
    REQUIRE(function);
    const Kernel *kernel = function->kernel;
    uint64_t threads = (uint64_t)config->blockDimX * config->blockDimY * config->blockDimZ;
    if (!threads || threads > (uint64_t)kernel->most_threads || threads > 1024 || config->blockDimZ > 64)
        return explain(CUDA_ERROR_INVALID_VALUE, "%s cannot have a block of %llu threads", kernel->name,
                       (unsigned long long)threads);
    if ((int64_t)config->sharedMemBytes > function->most_dynamic_shared_bytes)
        return explain(CUDA_ERROR_INVALID_VALUE,
                       "%s is launched with %u bytes of dynamic shared memory, and is allowed %d", kernel->name,
                       config->sharedMemBytes, function->most_dynamic_shared_bytes);
    REQUIRE(config->gridDimX && config->gridDimY && config->gridDimZ);
    REQUIRE(config->gridDimX <= INT32_MAX && config->gridDimY <= UINT16_MAX && config->gridDimZ <= UINT16_MAX);

    const Parameter *places = parameters_of(kernel), *end = places + kernel->parameter_count;
    uint32_t parameter_bytes = places == end ? 0 : end[-1].offset + end[-1].size;
    REQUIRE(parameter_bytes <= MOST_PARAMETER_BYTES);
    Launch *launch = malloc(sizeof *launch + parameter_bytes);
    *launch = (Launch){
        kernel, function->ptx, function->module_data,
        .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
        .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
        config->sharedMemBytes, may_start_early, parameter_bytes,
    };
    for (const Parameter *place = places; place < end; place++)
        memcpy(launch->parameters + place->offset, *parameters++, place->size);
    return enqueue_launch(config->hStream, launch);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(!extra);
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream, NULL, 0};
    return launch_kernel(&config, function, parameters, false);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(!extra && config->numAttrs == 1 &&
            config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    REQUIRE(config->attrs->value.programmaticStreamSerializationAllowed == 1);
    REQUIRE(emulator_settings.capability >= 90 && ends_with_kernel(config->hStream));
    note("early");
    return launch_kernel(config, function, parameters, true);
}

/* This is no model of any GPU. It only makes more work, or the same on fewer warps, take longer. */
static int64_t nanoseconds_of(const Statistics *counts) {
    enum { OVERHEAD = 2000, SCHEDULERS = 4 * MULTIPROCESSORS, PRODUCTS_OF_A_CYCLE = 256 };
    int64_t cycles = counts->instructions + counts->mma_products / PRODUCTS_OF_A_CYCLE + counts->global_sectors +
                     counts->conflicts_in_loops + counts->conflicts_elsewhere;
    int64_t warps = counts->blocks * ((counts->threads + LANES - 1) / LANES);
    return OVERHEAD + cycles / (warps < SCHEDULERS ? warps : SCHEDULERS);
}

/* Each kernel takes turns by itself, or in a model of an even number of launches it would always get the same order.
 * Its first is backward, which is the less likely to hide a fault. */
static bool is_next_backward(Kernel *kernel) {
    if (emulator_settings.order != ALTERNATING) return emulator_settings.order == BACKWARD;
    return kernel->was_backward ^= true;
}

CUresult perform_launch(const Launch *launch, int64_t *nanoseconds) {
    static const CUresult errors[] = {
        [ILLEGAL_ADDRESS] = CUDA_ERROR_ILLEGAL_ADDRESS,
        [MISALIGNED_ADDRESS] = CUDA_ERROR_MISALIGNED_ADDRESS,
        [OTHER_FAULT] = CUDA_ERROR_LAUNCH_FAILED,
    };
    Statistics counts;
    char message[MESSAGE_BYTES];
    Fault fault = run_launch(launch, is_next_backward((Kernel *)launch->kernel), &counts, message);
    if (fault) return explain(errors[fault], "%s", message);
    counts.nanoseconds =
        emulator_settings.kernel_nanoseconds ? emulator_settings.kernel_nanoseconds : nanoseconds_of(&counts);
    *nanoseconds += counts.nanoseconds;
    if (emulator_recording.is_on) {
        emulator_recording.launches =
            realloc(emulator_recording.launches, (emulator_recording.count + 1) * sizeof counts);
        emulator_recording.launches[emulator_recording.count++] = counts;
    }
    return CUDA_SUCCESS;
}
