/* A context on a CPU: its job, its workspace, and the start of a run. */
#include "actions.h"
#include "context.c"

static size_t tk_runner_bytes(const tk_plan *plan, const tensorkiln_pool *pool) {
    return tk_job_bytes(&plan->steps, pool);
}

static tensorkiln_status tk_runner_create(NAME_context *context, void *zeros, const tensorkiln_pool *pool) {
    context->job = tk_job_place(zeros, &context->plan->steps, pool);
    return TENSORKILN_OK;
}

static void tk_runner_destroy(NAME_context *context) { (void)context; }

/* False if the size is negative or does not fit. */
static bool tk_align_size(int64_t size, size_t *aligned) {
    *aligned = (size_t)tk_divide_up(size, TENSORKILN_ALIGNMENT) * TENSORKILN_ALIGNMENT;
    return size >= 0 && (uint64_t)size <= SIZE_MAX - TENSORKILN_ALIGNMENT;
}

static bool tk_lay_out_workspace(NAME_context *context) {
    const tk_plan *plan = context->plan;
    /* Tasks that depend on an unknown size cannot be counted yet. */
    size_t workers = (size_t)(plan->unknown_count ? tk_job_threads(context->job)
                                                  : tk_useful_workers(context->job, 0, plan->steps.call_count));
    if (!tk_align_size(context->values[plan->arena_size], &context->arena_size) ||
        !tk_align_size(context->values[plan->scratch_size], &context->scratch_size))
        return false;
    context->workspace_size = context->arena_size + workers * context->scratch_size;
    return context->scratch_size <= (SIZE_MAX - context->arena_size) / workers;
}

static tensorkiln_status tk_runner_prepare(NAME_context *context) {
    tk_job_prepare(context->job, context->values);
    return tk_lay_out_workspace(context) ? TENSORKILN_OK : tk_report(context, TENSORKILN_BAD_DIMENSIONS, tk_too_large);
}

tensorkiln_status NAME_context_run(NAME_context *context, const void *const *inputs, void *const *outputs,
                                   void *workspace, size_t workspace_size) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    tk_memory memory = {inputs, outputs, workspace, context->model->weights, context->model->derived};
    if (context->prepared && context->plan->unknown_count) {
        /* A run that overflowed has left the sizes half done, and any other has left its own shapes. */
        if (!context->sizes_are_current && !tk_bind_dimensions(context, context->dimensions))
            tk_runner_prepare(context);
        tk_read_axes(context, context->plan->reserved_axes);
    }
    const char *refusal = tk_check_memory(context, &memory, workspace_size);
    if (refusal) return tk_report(context, TENSORKILN_BAD_ARGUMENT, refusal);

    tk_job_bind(context->job, &memory, memory.arena + context->arena_size, context->scratch_size);
    tk_job_cancel(context->job, false);
    tk_start_timing(context->job);
    tensorkiln_status status = tk_perform(context, &memory);
    if (status != TENSORKILN_OK) return status;
    if (context->plan->unknown_count) tk_read_axes(context, context->plan->axes);
    return tk_report(context, TENSORKILN_OK, "");
}

void NAME_context_cancel(NAME_context *context) {
    if (context) tk_job_cancel(context->job, true);
}

#ifdef TK_TIMED
/* Not part of the API. Later runs add to `timeline`, which tk_timer describes. */
__attribute__((visibility("default"))) void NAME_context_record(NAME_context *context, int64_t *timeline) {
    context->job->timeline = timeline;
}
#endif
