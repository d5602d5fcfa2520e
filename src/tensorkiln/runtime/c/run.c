/* A context on a CPU: its job, and the start of a run. */
#include "cpu_run.h"

static size_t tk_runner_bytes(const tk_plan *plan, const tensorkiln_pool *pool) {
    return tk_job_bytes(&plan->steps, pool);
}

static tensorkiln_status tk_runner_create(NAME_context *context, void *zeros, const tensorkiln_pool *pool) {
    context->job = tk_job_place(zeros, &context->plan->steps, pool);
    return TENSORKILN_OK;
}

static void tk_runner_destroy(NAME_context *context) { (void)context; }

static tensorkiln_status tk_runner_prepare(NAME_context *context) {
    return tk_prepare_job(context, context->plan->arena_size, &context->workspace_size);
}

static tensorkiln_status tk_work(NAME_context *context, const tk_memory *memory, const tk_action *action,
                                 size_t offset) {
    tk_work_on_cpu(context, memory, action, offset);
    return TENSORKILN_OK;
}

tensorkiln_status NAME_context_run(NAME_context *context, const void *const *inputs, void *const *outputs,
                                   void *workspace, size_t workspace_size) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    tk_memory memory = {inputs, outputs, workspace, context->model->weights, context->model->derived};
    tk_forget_measured_sizes(context);
    const char *refusal = tk_check_memory(context, &memory, workspace_size);
    if (refusal) return tk_report(context, TENSORKILN_BAD_ARGUMENT, refusal);
    tk_job_cancel(context->job, false);
    tk_start_timing(context->job);
    return tk_run_actions(context, &memory);
}

#ifdef TK_TIMED
/* Not part of the API. Later runs add to `timeline`, which tk_timer describes. */
__attribute__((visibility("default"))) void NAME_context_record(NAME_context *context, int64_t *timeline) {
    context->job->timeline = timeline;
}
#endif
