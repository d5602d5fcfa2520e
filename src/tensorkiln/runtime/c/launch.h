/* A call of the plan as a launch on the device. */
#pragma once
#include "driver.h"
#include "model.h"

/* The buffer of each tk_space. */
typedef struct {
    const tk_buffer *inputs, *outputs;
    tk_buffer arena, weights, derived;
} tk_buffers;

static tk_place tk_locate(const tk_buffers *buffers, const int64_t *values, tk_location location) {
    switch (location.space) {
    case TK_INPUT: return (tk_place){buffers->inputs[location.index], 0};
    case TK_OUTPUT: return (tk_place){buffers->outputs[location.index], 0};
    case TK_ARENA: return (tk_place){buffers->arena, (size_t)values[location.index]};
    case TK_WEIGHTS: return (tk_place){buffers->weights, (size_t)location.index};
    default: return (tk_place){buffers->derived, (size_t)location.index};
    }
}

static size_t tk_launches_bytes(const tk_program *program) {
    size_t arguments = 2 * (size_t)program->buffer_count + program->size_count;
    return program->call_count * sizeof(tk_launch) + arguments * (sizeof(tk_argument) + sizeof(void *));
}

/* One for each call, in that many zeros. */
static void tk_launches_create(tk_calls *calls, tk_launch *launches, const tk_program *program,
                               const int32_t *kernels) {
    tk_argument *arguments = (tk_argument *)(launches + program->call_count);
    void **addresses = (void **)(arguments + 2 * program->buffer_count + program->size_count);
    tk_call next = {.first_buffer = program->buffer_count, .first_size = program->size_count};
    for (int32_t i = program->call_count; i--; next = program->calls[i]) {
        const tk_call *call = &program->calls[i];
        if (call->kernel) continue; /* The host runs it. */
        int32_t first = 2 * call->first_buffer + call->first_size;
        launches[i] = (tk_launch){
            .function = tk_function_create(calls, kernels[i]),
            .threads = NAME_device_plan.kernels[kernels[i]].threads,
            .shared_bytes = NAME_device_plan.kernels[kernels[i]].shared_bytes,
            .buffer_count = next.first_buffer - call->first_buffer,
            .argument_count = 2 * next.first_buffer + next.first_size - first,
            .arguments = arguments + first,
            .addresses = addresses + first,
            .start = TK_IS_TIMED ? tk_event_create(calls, true) : NULL,
            .end = TK_IS_TIMED ? tk_event_create(calls, true) : NULL,
        };
    }
}

static void tk_launches_destroy(const tk_device *device, const tk_launch *launches, const tk_program *program) {
    for (int32_t i = 0; i < program->call_count; i++) {
        tk_function_destroy(device, launches[i].function);
        tk_event_destroy(device, launches[i].start);
        tk_event_destroy(device, launches[i].end);
    }
}

/* The plan requires that no tensor has 2^31 elements, so sizes and the number of blocks fit 32 bits. */
static void tk_launch_bind(tk_calls *calls, tk_launch *launch, const tk_program *program, int32_t number,
                           const tk_buffers *buffers, const int64_t *values) {
    const tk_call *call = &program->calls[number];
    tk_argument *next = launch->arguments;
    for (int32_t n = 0; n < launch->buffer_count; n++) {
        tk_place place = tk_locate(buffers, values, program->buffers[call->first_buffer + n]);
        *next++ = (tk_argument){.buffer = place.buffer, .bytes = sizeof place.buffer};
        *next++ = (tk_argument){.offset = place.offset, .bytes = sizeof(uint64_t)};
    }
    for (int32_t n = call->first_size; next < launch->arguments + launch->argument_count; n++)
        *next++ = (tk_argument){.size = (int32_t)values[program->sizes[n]], .bytes = sizeof(int32_t)};
    launch->blocks = values[call->tasks];
    tk_function_bind(calls, launch);
}

static void tk_launches_bind(tk_calls *calls, tk_launch *launches, const tk_program *program, const tk_buffers *buffers,
                             const int64_t *values) {
    for (int32_t i = 0; i < program->call_count; i++)
        if (launches[i].function) tk_launch_bind(calls, &launches[i], program, i, buffers, values);
}
