/* job.h for one thread and little memory: it finds each call's arguments as it gets there. */
#pragma once
#include "addresses.h"

struct tk_job {
    const tk_program *program;
    const int64_t *values; /* by slot */
    const tk_memory *memory;
    char *scratch;
    volatile bool cancelled; /* An interrupt handler may set it. */
    int64_t sizes[];         /* of the current call, and then its buffers */
};

/* Where a call's arguments end in the program's lists. */
static tk_call tk_next_call(const tk_program *program, int32_t number) {
    if (number + 1 < program->call_count) return program->calls[number + 1];
    return (tk_call){.first_buffer = program->buffer_count, .first_size = program->size_count};
}

static size_t tk_job_bytes(const tk_program *program, const tensorkiln_pool *pool) {
    int32_t most_arguments = 0;
    for (int32_t i = 0; i < program->call_count; i++) {
        tk_call call = program->calls[i], next = tk_next_call(program, i);
        int32_t arguments = next.first_buffer - call.first_buffer + next.first_size - call.first_size;
        if (arguments > most_arguments) most_arguments = arguments;
    }
    return (void)pool, tk_separated(sizeof(tk_job)) + (size_t)most_arguments * sizeof(int64_t);
}

static tk_job *tk_job_place(void *memory, const tk_program *program, const tensorkiln_pool *pool) {
    tk_job *job = memory;
    job->program = program;
    return (void)pool, job;
}

static void tk_job_prepare(tk_job *job, const int64_t *values) { job->values = values; }
static void tk_job_cancel(tk_job *job, bool cancelled) { job->cancelled = cancelled; }
static bool tk_job_is_cancelled(tk_job *job) { return job->cancelled; }

#define tk_job_resize(job) ((void)0)
#define tk_job_threads(job) 1
#define tk_useful_workers(job, first, stop) 1
#define tk_start_timing(job) ((void)0)

/* `memory` lasts for the run. */
static void tk_job_bind(tk_job *job, const tk_memory *memory, char *scratch, size_t scratch_size) {
    (void)scratch_size;
    job->memory = memory;
    job->scratch = scratch;
}

static void tk_job_run(tk_job *job, int32_t first, int32_t stop) {
    const tk_program *program = job->program;
    for (int32_t number = first; number < stop; number++) {
        tk_call call = program->calls[number], next = tk_next_call(program, number);
        void **buffers = (void **)(job->sizes + (next.first_size - call.first_size));
        for (int32_t i = call.first_size; i < next.first_size; i++)
            job->sizes[i - call.first_size] = job->values[program->sizes[i]];
        for (int32_t i = call.first_buffer; i < next.first_buffer; i++)
            buffers[i - call.first_buffer] = tk_address(job->memory, job->values, program->buffers[i]);
        for (int64_t task = 0; task < job->values[call.tasks] && !job->cancelled; task++)
            call.kernel(buffers, job->sizes, task, job->scratch);
    }
}
