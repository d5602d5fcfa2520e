/* The CPU's part in a run, whether it does all the work or drives a GPU: its workspace, and walking the actions. */
#pragma once
#include "actions.h"
#include "context.c"

/* False if the size is negative or does not fit. */
static bool tk_align_size(int64_t size, size_t *aligned) {
    *aligned = (size_t)tk_divide_up(size, TENSORKILN_ALIGNMENT) * TENSORKILN_ALIGNMENT;
    return size >= 0 && (uint64_t)size <= SIZE_MAX - TENSORKILN_ALIGNMENT;
}

/* The workspace is an arena, and then each worker's scratch. */
static tensorkiln_status tk_prepare_job(NAME_context *context, tk_slot arena_size, size_t *workspace_size) {
    const tk_plan *plan = context->plan;
    tk_job_prepare(context->job, context->values);
    /* Tasks that depend on an unknown size cannot be counted yet. */
    size_t workers = (size_t)(plan->unknown_count ? tk_job_threads(context->job)
                                                  : tk_useful_workers(context->job, 0, plan->steps.call_count));
    if (!tk_align_size(context->values[arena_size], &context->arena_size) ||
        !tk_align_size(context->values[plan->scratch_size], &context->scratch_size) ||
        context->scratch_size > (SIZE_MAX - context->arena_size) / workers)
        return tk_report(context, TENSORKILN_BAD_DIMENSIONS, tk_too_large);
    *workspace_size = context->arena_size + workers * context->scratch_size;
    return TENSORKILN_OK;
}

/* A run that overflowed has left the sizes half done, and any other has left its own shapes. */
static void tk_forget_measured_sizes(NAME_context *context) {
    if (!context->prepared || !context->plan->unknown_count) return;
    if (!context->sizes_are_current && !tk_bind_dimensions(context, context->dimensions))
        tk_job_prepare(context->job, context->values);
    tk_read_axes(context, context->plan->reserved_axes);
}

static tensorkiln_status tk_run_actions(NAME_context *context, const tk_memory *memory) {
    tk_job_bind(context->job, memory, memory->arena + context->arena_size, context->scratch_size);
    tensorkiln_status status = tk_perform(context, memory);
    if (status != TENSORKILN_OK) return status;
    if (context->plan->unknown_count) tk_read_axes(context, context->plan->axes);
    return tk_report(context, TENSORKILN_OK, "");
}

static void tk_work_on_cpu(const NAME_context *context, const tk_memory *memory, const tk_action *action,
                           size_t offset) {
    const int64_t *values = context->values;
    if (action->verb == TK_RUN) {
        tk_job_run(context->job, (int32_t)action->a, (int32_t)action->b);
    } else if (values[action->a] > 0) {
        char *destination = tk_address(memory, values, action->destination);
        tk_memcpy(destination + offset, tk_address(memory, values, action->source), (size_t)values[action->a]);
    }
}

/* A GPU cannot be interrupted, so what it has been given ends first. */
void NAME_context_cancel(NAME_context *context) {
    if (context) tk_job_cancel(context->job, true);
}
