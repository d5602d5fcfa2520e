/* What a context owns on a GPU: two streams, a launch for each step, the arena, and a port for each tensor. */
#pragma once
#include "job.h"
#include "cpu_run.h"
#include "subgraphs.c"

/* In a timed build each step, and then each action, has a start and an end in nanoseconds, and a count of passes. */
enum { TK_TIMER_FIELDS = 3 };

/* Device memory that only grows. */
typedef struct {
    tk_buffer buffer;
    size_t room;
} tk_area;

typedef struct tk_device_job {
    tk_stream kernels, copies;
    tk_event fence; /* recorded and awaited at once, so one serves every hand-over */
    tk_area arena;
    tk_port *ports; /* the inputs, the outputs, and a byte for each action: the flags of the checks */
    tk_launch *launches;
    /* What the launches are bound to. If the tensors are the caller's, only the flags use their port. */
    tk_buffer *tensors;
    int64_t *dimensions;
    bool is_bound, uses_ports;
    tk_graph graph;
    bool has_unread_flags, trusts_states;
    int64_t *timeline; /* or NULL */
    char message[256];
    /* For a split plan. */
    char *host_workspace;
    size_t host_room;
    tk_instance *instances;
    tk_area workspace; /* the providers' */
    tk_calls *calls;   /* of the run in progress */
    int64_t started;
    tensorkiln_status outcome; /* of the last run's actions */
} tk_device_job;

static tk_buffers tk_buffers_of(const NAME_context *context) {
    const tk_device_job *job = context->device_job;
    const tk_buffer *outputs = job->tensors + context->plan->description.input_count;
    const NAME_model *model = context->model;
    return (tk_buffers){job->tensors, outputs, job->arena.buffer, model->device_weights, model->device_derived};
}

static int32_t tk_port_count(const tk_plan *plan) {
    return plan->description.input_count + plan->description.output_count + 1;
}

static size_t tk_port_size(const NAME_context *context, int32_t number) {
    return (size_t)(number < tk_tensor_count(context) ? tk_tensor_size(context, number) : context->plan->action_count);
}

/* The growing state that a tensor is the input or the output of, or NULL. Such a pair has only its input's port. */
static const tensorkiln_state *tk_growing_state(const NAME_context *context, int32_t number) {
    const tensorkiln_description *description = &context->plan->description;
    for (int32_t i = 0; i < description->state_count; i++) {
        const tensorkiln_state *state = description->states[i];
        if (state->axis >= 0 && (number == state->input || number == description->input_count + state->output))
            return state;
    }
    return NULL;
}

/* If this is true, tk_end_calls must follow. */
static bool tk_begin_calls(NAME_context *context, tk_calls *calls) {
    tk_device_job *job = context->device_job;
    *calls = (tk_calls){.device = context->model->device, .message = job->message, .room = sizeof job->message};
    job->message[0] = '\0';
    if (context->model->process != tk_process())
        tk_fail(calls, TENSORKILN_DEVICE_FAILED, "a model on a GPU cannot be used in a forked child");
    return tk_enter(calls);
}

static void tk_unbind(const tk_device *device, tk_device_job *job) {
    tk_graph_destroy(device, job->graph);
    job->graph = NULL;
    job->is_bound = false;
}

static void tk_wait_for_device(tk_calls *calls, const tk_device_job *job) {
    tk_stream_finish(calls, job->kernels);
    tk_stream_finish(calls, job->copies);
}

static void tk_empty_port(const tk_device *device, const tk_device_job *job, tk_port *port) {
    tk_port_destroy(device, job->copies, port);
    *port = (tk_port){.arrived = port->arrived};
}

/* Takes the context back to where it was before its first prepare. */
static void tk_give_memory_back(tk_calls *calls, NAME_context *context) {
    tk_device_job *job = context->device_job;
    tk_wait_for_device(calls, job);
    tk_unbind(calls->device, job);
    for (int32_t i = 0; i < tk_port_count(context->plan); i++) tk_empty_port(calls->device, job, &job->ports[i]);
    tk_buffer_destroy(calls->device, job->arena.buffer);
    tk_buffer_destroy(calls->device, job->workspace.buffer);
    tk_stream_finish(calls, job->copies);
    tk_host_memory_destroy(calls->device, job->host_workspace);
    job->arena = job->workspace = (tk_area){0}, job->host_workspace = NULL;
    context->prepared = job->has_unread_flags = false;
}

/* After a failure, nothing says who has each port. So the context starts afresh. */
static void tk_end_calls(NAME_context *context, tk_calls *calls) {
    if (calls->status != TENSORKILN_OK) tk_give_memory_back(calls, context);
    tk_leave(calls->device);
}

static tensorkiln_status tk_report_calls(NAME_context *context, const tk_calls *calls) {
    return tk_report(context, calls->status, context->device_job->message);
}

static size_t tk_runner_bytes(const tk_plan *plan, const tensorkiln_pool *pool) {
    size_t lists = tk_port_count(plan) * (sizeof(tk_port) + sizeof(tk_buffer));
    lists += plan->description.dimension_count * sizeof(int64_t) + tk_instances_bytes();
    lists += tk_launches_bytes(&plan->steps);
    return tk_job_bytes(&plan->steps, pool) + tk_separated(sizeof(tk_device_job) + lists);
}

static tensorkiln_status tk_runner_create(NAME_context *context, void *zeros, const tensorkiln_pool *pool) {
    int32_t ports = tk_port_count(context->plan);
    context->job = tk_job_place(zeros, &context->plan->steps, pool);
    tk_device_job *job = context->device_job = (void *)((char *)zeros + tk_job_bytes(&context->plan->steps, pool));
    job->ports = (tk_port *)(job + 1);
    job->tensors = (tk_buffer *)(job->ports + ports);
    job->dimensions = (int64_t *)(job->tensors + ports);
    job->instances = (tk_instance *)(job->dimensions + context->plan->description.dimension_count);
    job->launches = (tk_launch *)((char *)job->instances + tk_instances_bytes());
    tk_calls calls;
    if (!tk_begin_calls(context, &calls)) return calls.status;
    job->kernels = tk_stream_create(&calls);
    job->copies = tk_stream_create(&calls);
    job->fence = tk_event_create(&calls, false);
    for (int32_t i = 0; i < ports; i++) job->ports[i].arrived = tk_event_create(&calls, false);
    tk_launches_create(&calls, job->launches, &context->plan->steps, NAME_device_plan.step_kernels);
    tk_instances_create(&calls, context->model, job->instances);
    tk_end_calls(context, &calls);
    return calls.status;
}

static void tk_runner_destroy(NAME_context *context) {
    tk_device_job *job = context->device_job;
    tk_calls calls;
    if (!tk_begin_calls(context, &calls)) return;
    tk_give_memory_back(&calls, context);
    tk_instances_destroy(job->instances);
    tk_launches_destroy(calls.device, job->launches, &context->plan->steps);
    for (int32_t i = 0; i < tk_port_count(context->plan); i++) tk_event_destroy(calls.device, job->ports[i].arrived);
    tk_event_destroy(calls.device, job->fence);
    tk_stream_destroy(calls.device, job->copies);
    tk_stream_destroy(calls.device, job->kernels);
    tk_leave(calls.device);
}

/* Never zero, which drivers refuse. A decoder needs a little more for each token, so it gets some to spare. */
static size_t tk_room_for(const NAME_context *context, size_t size) {
    enum { MOST_SPARE = 16 << 20 };
    size_t spare = 0;
    for (int32_t i = 0; i < context->plan->description.state_count; i++)
        if (context->plan->description.states[i]->axis >= 0) spare = size < MOST_SPARE ? size : MOST_SPARE;
    return size ? size + spare : 1;
}

static void tk_prepare_port(tk_calls *calls, NAME_context *context, int32_t number) {
    tk_device_job *job = context->device_job;
    tk_port *port = &job->ports[number];
    const tensorkiln_state *state = tk_growing_state(context, number);
    size_t size = tk_port_size(context, number);
    if ((port->buffer && size <= port->room) || (state && number != state->input)) return;
    tk_wait_for_device(calls, job);
    tk_empty_port(calls->device, job, port);
    port->room = state && size ? size : tk_room_for(context, size);
    if (state) port->buffer = tk_buffer_create(calls, port->room);
    else tk_port_create(calls, job->copies, port);
    tk_stream_finish(calls, job->copies);
}

/* Before it moves, the enqueued runs must finish. */
static void tk_make_room(tk_calls *calls, const NAME_context *context, tk_area *area, size_t size) {
    if (area->buffer && size <= area->room) return;
    tk_wait_for_device(calls, context->device_job);
    tk_buffer_destroy(calls->device, area->buffer);
    area->buffer = tk_buffer_create(calls, area->room = tk_room_for(context, size));
}

static void tk_make_room_on_host(tk_calls *calls, const NAME_context *context, size_t size) {
    tk_device_job *job = context->device_job;
    if (job->host_workspace && size <= job->host_room) return;
    tk_host_memory_destroy(calls->device, job->host_workspace);
    job->host_workspace = tk_host_memory_create(calls, job->host_room = tk_room_for(context, size));
}

static tensorkiln_status tk_runner_prepare(NAME_context *context) {
    tk_device_job *job = context->device_job;
    size_t host_size = 0;
    if (NAME_device_plan.is_split && tk_prepare_job(context, NAME_device_plan.host_arena_size, &host_size))
        return TENSORKILN_BAD_DIMENSIONS;
    tk_calls calls;
    if (!tk_begin_calls(context, &calls)) return tk_report_calls(context, &calls);
    for (int32_t i = 0; i < context->plan->description.dimension_count; i++) {
        if (job->dimensions[i] != context->dimensions[i]) tk_unbind(calls.device, job);
        job->dimensions[i] = context->dimensions[i];
    }
    tk_make_room(&calls, context, &job->arena, (size_t)context->values[context->plan->arena_size]);
    if (NAME_device_plan.is_split) tk_make_room_on_host(&calls, context, host_size);
    if (NAME_device_plan.subgraph_count)
        tk_make_room(&calls, context, &job->workspace, tk_instances_prepare(&calls, job->instances, context->values));
    for (int32_t i = 0; i < tk_port_count(context->plan); i++) tk_prepare_port(&calls, context, i);
    tk_end_calls(context, &calls);
    return tk_report_calls(context, &calls);
}

void *NAME_context_input_buffer(NAME_context *context, int32_t index) {
    return NAME_context_input_shape(context, index) ? context->device_job->ports[index].host : NULL;
}

void *NAME_context_output_buffer(NAME_context *context, int32_t index) {
    if (!NAME_context_output_shape(context, index)) return NULL;
    return context->device_job->ports[context->plan->description.input_count + index].host;
}
