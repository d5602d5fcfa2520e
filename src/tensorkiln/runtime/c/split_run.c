/* The run of a split plan. The calling thread walks the actions as on a CPU, and gives the GPU its share. */
#pragma once
#include "device_context.c"

static bool tk_is_transfer(const tk_action *action) {
    bool copies = action->verb == TK_COPY || action->verb == TK_APPEND;
    return copies && action->source.is_on_host != action->destination.is_on_host;
}

/* Only in one direction: a driver may read what it is to send at once, before a transfer to that memory has ended. */
static bool tk_shares_wait_with_next(const tk_plan *plan, const tk_action *transfer) {
    const tk_action *next = transfer + 1;
    return next < plan->actions + plan->action_count && next->verb == TK_COPY && tk_is_transfer(next) &&
           next->source.is_on_host == transfer->source.is_on_host;
}

static void tk_copy_on_device(tk_calls *calls, const NAME_context *context, const tk_memory *host,
                              const tk_action *action, size_t offset) {
    tk_stream stream = context->device_job->kernels;
    tk_buffers buffers = tk_buffers_of(context);
    const int64_t *values = context->values;
    tk_place from = tk_locate(&buffers, values, action->source), to = tk_locate(&buffers, values, action->destination);
    size_t size = (size_t)values[action->a];
    to.offset += offset;
    if (action->source.is_on_host)
        tk_buffer_write(calls, stream, to, tk_address(host, values, action->source), size);
    else if (action->destination.is_on_host)
        tk_buffer_read(calls, stream, from, (char *)tk_address(host, values, action->destination) + offset, size);
    else if (to.buffer != from.buffer || to.offset != from.offset)
        tk_buffer_copy(calls, stream, to, from, size);
}

static void tk_launch_steps(tk_calls *calls, const NAME_context *context, int32_t first, int32_t stop) {
    const tk_device_job *job = context->device_job;
    tk_buffers buffers = tk_buffers_of(context);
    bool follows_kernel = false;
    for (int32_t i = first; i < stop; i++) {
        tk_launch *launch = &job->launches[i];
        if (context->plan->unknown_count)
            tk_launch_bind(calls, launch, &context->plan->steps, i, &buffers, context->values);
        if (launch->blocks <= 0) continue;
        launch->follows_kernel = follows_kernel, follows_kernel = true;
        tk_function_launch(calls, job->kernels, launch);
    }
}

static void tk_run_subgraph(tk_calls *calls, const NAME_context *context, int32_t number) {
    const tk_device_job *job = context->device_job;
    const tk_subgraph *subgraph = &NAME_device_plan.subgraphs[number];
    const tk_instance *instance = &job->instances[number];
    tk_buffers buffers = tk_buffers_of(context);
    /* A provider may be the host's own code, as in Python, which a pending signal would cut short. */
    if (context->should_stop && context->should_stop(context->should_stop_user)) tk_job_cancel(context->job, true);
    if (tk_job_is_cancelled(context->job) || !context->values[subgraph->results_size]) return;
    for (int32_t i = 0; i < subgraph->buffer_count; i++) {
        tk_place place = tk_locate(&buffers, context->values, subgraph->buffers[i]);
        instance->buffers[i] = (void *)((uintptr_t)place.buffer + place.offset);
    }
    TK_PROVIDER_CALL(number, run, instance->handle, instance->buffers, job->workspace.buffer, job->kernels);
}

static void tk_work_on_its_side(tk_calls *calls, const NAME_context *context, const tk_memory *host,
                                const tk_action *action, size_t offset) {
    const tk_plan *plan = context->plan;
    bool is_on_host = action->verb == TK_RUN ? plan->steps.calls[action->a].kernel != NULL
                                             : action->source.is_on_host && action->destination.is_on_host;
    if (is_on_host) tk_work_on_cpu(context, host, action, offset);
    else if (action->verb == TK_RUN) tk_launch_steps(calls, context, (int32_t)action->a, (int32_t)action->b);
    else if (action->verb == TK_OFFLOAD) tk_run_subgraph(calls, context, (int32_t)action->a);
    else if (context->values[action->a] > 0) tk_copy_on_device(calls, context, host, action, offset);
    /* The host's memory is the host's again once a transfer has ended. */
    if (tk_is_transfer(action) && !tk_shares_wait_with_next(plan, action))
        tk_stream_finish(calls, context->device_job->kernels);
}

#ifdef TK_TIMED
/* Each step and action is timed alone. The passes of a loop are laid end to end. */
static void tk_work_timed(tk_calls *calls, const NAME_context *context, const tk_memory *host, const tk_action *action,
                          size_t offset, int64_t row) {
    tk_device_job *job = context->device_job;
    tk_stream_finish(calls, job->kernels);
    int64_t *timer = job->timeline + TK_TIMER_FIELDS * row, times[2] = {tk_now()}, start = times[0] - job->started;
    tk_work_on_its_side(calls, context, host, action, offset);
    tk_stream_finish(calls, job->kernels);
    times[1] = tk_now();
    const tk_launch *launch = action->verb == TK_RUN && job->launches[row].function ? &job->launches[row] : NULL;
    if (launch && launch->blocks <= 0) return;
    if (launch) tk_function_times(calls, launch, launch, times);
    if (!timer[2]++) timer[0] = timer[1] = start;
    timer[1] += times[1] - times[0];
}
#endif

static tensorkiln_status tk_work(NAME_context *context, const tk_memory *memory, const tk_action *action,
                                 size_t offset) {
    tk_calls *calls = context->device_job->calls;
#ifdef TK_TIMED
    if (context->device_job->timeline) {
        int64_t row = context->plan->steps.call_count + (action - context->plan->actions);
        if (action->verb != TK_RUN) tk_work_timed(calls, context, memory, action, offset, row);
        for (int64_t step = action->a; action->verb == TK_RUN && step < action->b; step++)
            tk_work_timed(calls, context, memory, &(tk_action){.verb = TK_RUN, .a = step, .b = step + 1}, 0, step);
        return calls->status;
    }
#endif
    tk_work_on_its_side(calls, context, memory, action, offset);
    return calls->status;
}

/* A failed check or a capacity that is too small leaves the device as it should be, so those are kept apart. */
static void tk_perform_split(tk_calls *calls, NAME_context *context) {
    tk_device_job *job = context->device_job;
    void *const *tensors = job->tensors; /* No step on the host uses them. */
    const char *weights = context->model->weights + NAME_device_plan.host_weights;
    int32_t inputs = context->plan->description.input_count;
    tk_memory host = {(const void *const *)tensors, tensors + inputs, job->host_workspace, weights, weights};
    job->calls = calls, job->started = TK_IS_TIMED ? tk_now() : 0;
    job->outcome = calls->status == TENSORKILN_OK ? tk_run_actions(context, &host) : calls->status;
    /* A cancel may leave kernels that write the caller's buffers, or a transfer whose wait was still to come. */
    if (job->outcome != TENSORKILN_OK) tk_stream_finish(calls, job->kernels);
}
