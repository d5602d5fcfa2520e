/* A run on a GPU: the plan's commands, with the kernels in one stream and the copies in another. */
#include "split_run.c"

/* What is put in `later` from now on waits for all that is in `earlier`. */
static void tk_hand_over(tk_calls *calls, tk_device_job *job, tk_stream earlier, tk_stream later) {
    tk_event_record(calls, earlier, &job->fence);
    tk_event_await(calls, later, job->fence);
}

static void tk_duplicate(tk_calls *calls, const NAME_context *context, int32_t number) {
    const tk_action *action = &context->plan->actions[number];
    tk_buffers buffers = tk_buffers_of(context);
    tk_place from = tk_locate(&buffers, context->values, action->source);
    tk_place to = {context->device_job->ports[tk_tensor_count(context)].buffer, (size_t)number};
    if (action->verb == TK_COPY) to = tk_locate(&buffers, context->values, action->destination);
    int64_t size = action->verb == TK_COPY ? context->values[action->a] : 1;
    bool is_in_place = to.buffer == from.buffer && to.offset == from.offset;
    if (size > 0 && !is_in_place) tk_buffer_copy(calls, context->device_job->kernels, to, from, (size_t)size);
}

static void tk_move_port(tk_calls *calls, const NAME_context *context, tk_command command) {
    tk_device_job *job = context->device_job;
    tk_port *port = &job->ports[command.number];
    bool is_input = command.number < context->plan->description.input_count;
    size_t size = tk_port_size(context, command.number);
    if (command.order == TK_SEND) {
        tk_port_send(calls, job->copies, port, is_input ? size : 0);
        tk_event_record(calls, job->copies, &port->arrived);
    } else if (command.order == TK_AWAIT) {
        tk_event_await(calls, job->kernels, port->arrived);
    } else {
        tk_hand_over(calls, job, job->kernels, job->copies);
        tk_port_fetch(calls, job->copies, port, is_input ? 0 : size);
    }
}

/* A launch may have no blocks. The caller's own buffers need no ports, and growing states move apart from the run. */
static bool tk_is_needless(const NAME_context *context, tk_command command) {
    if (command.order == TK_LAUNCH) return context->device_job->launches[command.number].blocks <= 0;
    if (command.order == TK_DUPLICATE || command.order == TK_PERFORM) return false;
    if (command.number == tk_tensor_count(context)) return false;
    return !context->device_job->uses_ports || tk_growing_state(context, command.number);
}

/* The copies branch off from the kernels and join them again, so that the one stream stands for the whole run. */
static void tk_issue_commands(tk_calls *calls, NAME_context *context) {
    tk_device_job *job = context->device_job;
    tk_hand_over(calls, job, job->kernels, job->copies);
    bool follows_kernel = false;
    for (int32_t i = 0; i < NAME_device_plan.command_count; i++) {
        tk_command command = NAME_device_plan.commands[i];
        if (tk_is_needless(context, command)) continue;
        if (command.order == TK_LAUNCH) {
            job->launches[command.number].follows_kernel = follows_kernel;
            tk_function_launch(calls, job->kernels, &job->launches[command.number]);
        } else if (command.order == TK_DUPLICATE) {
            tk_duplicate(calls, context, command.number);
        } else if (command.order == TK_PERFORM) {
            tk_perform_split(calls, context);
        } else {
            tk_move_port(calls, context, command);
        }
        follows_kernel = command.order == TK_LAUNCH;
    }
    tk_hand_over(calls, job, job->copies, job->kernels);
}

/* To the caller's buffers, or with NULL to the ports. False if the launches had those already. */
static bool tk_bind_tensors(tk_calls *calls, NAME_context *context, const tk_memory *callers) {
    tk_device_job *job = context->device_job;
    bool is_same = job->is_bound && job->uses_ports == !callers;
    for (int32_t i = 0; i < tk_tensor_count(context); i++) {
        const tensorkiln_state *state = tk_growing_state(context, i);
        tk_buffer buffer = callers ? tk_tensor_data(context, callers, i) : job->ports[state ? state->input : i].buffer;
        is_same &= job->tensors[i] == buffer;
        job->tensors[i] = buffer;
    }
    if (is_same) return false;
    tk_unbind(calls->device, job);
    tk_buffers buffers = tk_buffers_of(context);
    tk_launches_bind(calls, job->launches, &context->plan->steps, &buffers, context->values);
    job->is_bound = true, job->uses_ports = !callers;
    return true;
}

/* Making a graph costs more than it saves in one run. So that waits until the sizes and buffers repeat.
 * What the host does in a split plan cannot be replayed. */
static void tk_submit(tk_calls *calls, NAME_context *context, const tk_memory *callers) {
    tk_device_job *job = context->device_job;
    bool repeats = !tk_bind_tensors(calls, context, callers);
    if (repeats && !NAME_device_plan.is_split && !job->graph && tk_graph_begin(calls, job->kernels)) {
        tk_issue_commands(calls, context);
        job->graph = tk_graph_end(calls, job->kernels);
    }
    if (job->graph) tk_graph_launch(calls, job->kernels, job->graph);
    else tk_issue_commands(calls, context);
    job->has_unread_flags = !NAME_device_plan.is_split;
}

static void tk_read_timers(tk_calls *calls, const NAME_context *context) {
    const tk_device_job *job = context->device_job;
    const tk_launch *first = NULL;
    for (int32_t i = 0; job->timeline && !NAME_device_plan.is_split && i < context->plan->steps.call_count; i++) {
        if (job->launches[i].blocks <= 0) continue;
        int64_t *times = job->timeline + TK_TIMER_FIELDS * i;
        tk_function_times(calls, first = first ? first : &job->launches[i], &job->launches[i], times);
        times[2] = 1;
    }
}

/* The outcome of the last run, which has finished. */
static tensorkiln_status tk_conclude(NAME_context *context, const tk_calls *calls) {
    tk_device_job *job = context->device_job;
    const char *flags = job->ports[tk_tensor_count(context)].host;
    bool has_run = job->has_unread_flags && calls->status == TENSORKILN_OK;
    job->has_unread_flags = false;
    if (calls->status == TENSORKILN_OK && job->outcome != TENSORKILN_OK) return job->outcome;
    for (int32_t i = 0; has_run && i < context->plan->action_count; i++)
        if (context->plan->actions[i].verb == TK_CHECK && !flags[i])
            return tk_report(context, TENSORKILN_RUN_FAILED, context->plan->actions[i].message);
    return tk_report_calls(context, calls);
}

/* The positions from `first` up to `end` on the axis of a growing state. */
static tk_rows tk_positions(const NAME_context *context, const tensorkiln_state *state, int64_t first, int64_t end) {
    const tensorkiln_tensor *tensor = tk_tensor(context, state->input);
    const int64_t *shape = tk_shape(context, state->input);
    size_t count = 1, step = (size_t)tensor->element_size;
    for (int32_t axis = 0; axis < state->axis; axis++) count *= (size_t)shape[axis];
    for (int32_t axis = state->axis + 1; axis < tensor->rank; axis++) step *= (size_t)shape[axis];
    return (tk_rows){(size_t)first * step, (size_t)(end - first) * step, (size_t)shape[state->axis] * step, count};
}

/* Sends what is filled, unless the device has that from the last run. */
static void tk_send_states(tk_calls *calls, const NAME_context *context, const void *const *inputs) {
    const tk_device_job *job = context->device_job;
    for (int32_t i = 0; i < context->plan->description.state_count; i++) {
        const tensorkiln_state *state = context->plan->description.states[i];
        if (state->axis < 0) continue;
        const tk_port *port = &job->ports[state->input];
        tk_rows filled = tk_positions(context, state, 0, context->dimensions[state->length]), held = port->mirrored;
        bool is_held = job->trusts_states && port->original == inputs[state->input] && held.pitch == filled.pitch &&
                       held.count == filled.count && held.width >= filled.width;
        if (!is_held && filled.width && filled.count)
            tk_buffer_write_rows(calls, job->kernels, port->buffer, inputs[state->input], filled);
    }
}

/* Fetches only what the run appends. */
static void tk_fetch_states(tk_calls *calls, const NAME_context *context, void *const *outputs) {
    const tk_device_job *job = context->device_job;
    for (int32_t i = 0; i < context->plan->description.state_count; i++) {
        const tensorkiln_state *state = context->plan->description.states[i];
        if (state->axis < 0) continue;
        tk_port *port = &job->ports[state->input];
        port->original = NULL;
        if (job->outcome != TENSORKILN_OK) continue;
        int64_t end = NAME_context_state_length(context, i);
        tk_rows appended = tk_positions(context, state, context->dimensions[state->length], end);
        if (appended.width && appended.count)
            tk_buffer_read_rows(calls, job->kernels, port->buffer, outputs[state->output], appended);
        port->mirrored = tk_positions(context, state, 0, end), port->original = outputs[state->output];
    }
}

/* One side is a port's host memory. A growing state has none. */
static void tk_copy_unless_same(void *to, const void *from, size_t size) {
    if (to && from && to != from) __builtin_memcpy(to, from, size);
}

tensorkiln_status NAME_context_run(NAME_context *context, const void *const *inputs, void *const *outputs,
                                   void *workspace, size_t workspace_size) {
    (void)workspace, (void)workspace_size;
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    tk_forget_measured_sizes(context);
    const char *refusal = tk_check_memory(context, &(tk_memory){.inputs = inputs, .outputs = outputs}, 0);
    if (refusal) return tk_report(context, TENSORKILN_BAD_ARGUMENT, refusal);
    tk_device_job *job = context->device_job;
    int32_t input_count = context->plan->description.input_count;
    int32_t output_count = context->plan->description.output_count;
    tk_port *output_ports = job->ports + input_count;
    tk_calls calls;
    if (!tk_begin_calls(context, &calls)) return tk_report_calls(context, &calls);

    tk_job_cancel(context->job, false);
    for (int32_t i = 0; i < input_count; i++)
        tk_copy_unless_same(job->ports[i].host, inputs[i], tk_port_size(context, i));
    for (int32_t i = 0; i < output_count; i++) output_ports[i].is_result = outputs[i] == output_ports[i].host;
    tk_send_states(&calls, context, inputs);
    tk_submit(&calls, context, NULL);
    tk_fetch_states(&calls, context, outputs);
    tk_stream_finish(&calls, job->kernels);
    tk_read_timers(&calls, context);
    tk_end_calls(context, &calls);

    tensorkiln_status status = tk_conclude(context, &calls);
    if (status != TENSORKILN_OK) return status;
    if (tk_job_is_cancelled(context->job)) return tk_report(context, TENSORKILN_CANCELLED, "the run was cancelled");
    for (int32_t i = 0; i < output_count; i++)
        if (!output_ports[i].is_result)
            tk_copy_unless_same(outputs[i], output_ports[i].host, tk_port_size(context, input_count + i));
    return TENSORKILN_OK;
}

static const char *tk_check_buffers(const NAME_context *context, const tk_memory *callers) {
    const char *refusal = tk_check_memory(context, callers, 0);
    for (int32_t i = 0; !refusal && i < tk_tensor_count(context); i++) {
        size_t size = tk_port_size(context, i);
        if (size) refusal = tk_buffer_refusal(context->model->device, tk_tensor_data(context, callers, i), size);
    }
    return refusal;
}

/* The work stays in the context's own streams. So its runs never overlap, and any stream will do for a graph. */
tensorkiln_status NAME_context_enqueue(NAME_context *context, const void *const *inputs, void *const *outputs,
                                       void *stream) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    tk_memory callers = {.inputs = inputs, .outputs = outputs};
    tk_forget_measured_sizes(context);
    const char *refusal = tk_check_buffers(context, &callers);
    if (refusal) return tk_report(context, TENSORKILN_BAD_ARGUMENT, refusal);
    tk_device_job *job = context->device_job;
    tk_calls calls;
    if (!tk_begin_calls(context, &calls)) return tk_report_calls(context, &calls);
    tk_job_cancel(context->job, false);
    tk_hand_over(&calls, job, stream, job->kernels);
    tk_submit(&calls, context, &callers);
    tk_hand_over(&calls, job, job->kernels, stream);
    tk_end_calls(context, &calls);
    if (calls.status == TENSORKILN_OK && job->outcome != TENSORKILN_OK) return job->outcome;
    return tk_report_calls(context, &calls);
}

tensorkiln_status NAME_context_finish(NAME_context *context) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    tk_calls calls;
    if (!tk_begin_calls(context, &calls)) return tk_report_calls(context, &calls);
    tk_stream_finish(&calls, context->device_job->kernels);
    tk_end_calls(context, &calls);
    return tk_conclude(context, &calls);
}

void NAME_context_trust_states(NAME_context *context, int32_t is_trusted) {
    if (context) context->device_job->trusts_states = is_trusted;
}

#ifdef TK_TIMED
/* Not part of the API. Later runs fill `timeline`, which TK_TIMER_FIELDS describes. */
__attribute__((visibility("default"))) void NAME_context_record(NAME_context *context, int64_t *timeline) {
    context->device_job->timeline = timeline;
}
#endif
