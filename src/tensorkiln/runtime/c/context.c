/* A context on any device: its life, prepare, which turns dimensions into sizes, and the checks before a run. */
#pragma once
#include "context.h"

/* The part that is run.c on a CPU, and device_context.c on a GPU. It keeps its job in that many zeros. */
static size_t tk_runner_bytes(const tk_plan *plan, const tensorkiln_pool *pool);
static tensorkiln_status tk_runner_create(NAME_context *context, void *zeros, const tensorkiln_pool *pool);
static void tk_runner_destroy(NAME_context *context);
/* Makes room for the sizes in context->values, or sets context->workspace_size to ask the caller for it. */
static tensorkiln_status tk_runner_prepare(NAME_context *context);

static const char tk_too_large[] = "the dimensions are too large: a size overflows";

static size_t tk_context_bytes(const tk_plan *plan, const tensorkiln_pool *pool) {
    size_t numbers = plan->slot_count + plan->axis_count + 2 * plan->description.dimension_count + plan->unknown_count;
    return tk_runner_bytes(plan, pool) + sizeof(NAME_context) + numbers * sizeof(int64_t);
}

/* `memory` is that many zeros. `own_memory` is what to release with the context. */
static tensorkiln_status tk_context_place(char *memory, void *own_memory, const NAME_model *model,
                                          const tensorkiln_pool *pool, NAME_context **placed) {
    const tk_plan *plan = model->plan;
    NAME_context *context = (NAME_context *)(memory + tk_runner_bytes(plan, pool));
    context->model = model;
    context->plan = plan;
    context->own_memory = own_memory;
    context->message = "";
    context->axes = context->values + plan->slot_count;
    context->needed = context->axes + plan->axis_count;
    context->dimensions = context->needed + plan->description.dimension_count;
    tensorkiln_status status = tk_runner_create(context, memory, pool);
    if (status == TENSORKILN_OK) *placed = context;
    else NAME_context_destroy(context);
    return status;
}

tensorkiln_status NAME_context_create(const NAME_model *model, const tensorkiln_pool *pool, NAME_context **context) {
    if (context) *context = NULL;
    if (!context || !model || !tk_is_usable(pool)) return TENSORKILN_BAD_ARGUMENT;
    char *memory = tk_allocate(tk_context_bytes(model->plan, pool));
    return memory ? tk_context_place(memory, memory, model, pool, context) : TENSORKILN_NO_RESOURCES;
}

size_t NAME_context_size(const NAME_model *model, const tensorkiln_pool *pool) {
    return model ? TK_SEPARATION + tk_context_bytes(model->plan, pool) : 0;
}

tensorkiln_status NAME_context_create_in(void *block, size_t block_size, const NAME_model *model,
                                         const tensorkiln_pool *pool, NAME_context **context) {
    if (context) *context = NULL;
    if (!context || !model || !block || !tk_is_usable(pool) || block_size < NAME_context_size(model, pool))
        return TENSORKILN_BAD_ARGUMENT;
    return tk_context_place(tk_allocate_in(block, tk_context_bytes(model->plan, pool)), NULL, model, pool, context);
}

void NAME_context_destroy(NAME_context *context) {
    if (!context) return;
    tk_runner_destroy(context);
    tk_release(context->own_memory);
}

const char *NAME_context_message(const NAME_context *context) { return context ? context->message : "no context"; }

/* Tensors are numbered with the inputs first. */
static int32_t tk_tensor_count(const NAME_context *context) {
    const tk_plan *plan = context->plan;
    return plan->description.input_count + plan->description.output_count;
}

static const tensorkiln_tensor *tk_tensor(const NAME_context *context, int32_t number) {
    const tk_plan *plan = context->plan;
    int32_t inputs = plan->description.input_count;
    return number < inputs ? plan->description.inputs[number] : plan->description.outputs[number - inputs];
}

static const int64_t *tk_shape(const NAME_context *context, int32_t number) {
    return context->axes + context->plan->first_axes[number];
}

/* In bytes, or -1 if there can be no such tensor. */
static int64_t tk_tensor_size(const NAME_context *context, int32_t number) {
    const int64_t *shape = tk_shape(context, number);
    int64_t size = tk_tensor(context, number)->element_size;
    for (int32_t axis = 0; axis < tk_tensor(context, number)->rank; axis++)
        if (shape[axis] < 0 || !tk_multiply(size, shape[axis], &size)) return -1;
    return (int64_t)(size_t)size == size ? size : -1;
}

static void tk_read_axes(NAME_context *context, const tk_slot *slots) {
    for (int32_t i = 0; i < context->plan->axis_count; i++)
        context->axes[i] = context->values[slots[i]] > 0 ? context->values[slots[i]] : 0;
}

/* Why the dimensions are refused, or NULL. */
static const char *tk_bind_dimensions(NAME_context *context, const int64_t *dimensions) {
    const tk_plan *plan = context->plan;
    for (int32_t i = 0; i < plan->description.dimension_count; i++) {
        const tensorkiln_dimension *dimension = plan->description.dimensions[i];
        if (dimensions[i] < dimension->min || dimensions[i] > dimension->max) return plan->range_messages[i];
        context->dimensions[i] = context->needed[i] = dimensions[i];
    }
    tk_memset(context->dimensions + plan->description.dimension_count, 0, plan->unknown_count * sizeof(int64_t));
    context->sizes_are_current = tk_evaluate_sizes(plan, context->dimensions, context->values);
    if (!context->sizes_are_current) return tk_too_large;
    for (int32_t i = 0; i < plan->requirement_count; i++)
        if (context->values[plan->requirements[i].slot] < 0) return plan->requirements[i].message;
    for (int32_t i = 0; i < plan->axis_count; i++)
        if (context->values[plan->reserved_axes[i]] < 0 && plan->reserved_axes[i] == plan->axes[i])
            return "the dimensions make a size negative";
    tk_read_axes(context, plan->reserved_axes);
    for (int32_t i = 0; i < tk_tensor_count(context); i++)
        if (tk_tensor_size(context, i) < 0) return tk_too_large;
    return NULL;
}

tensorkiln_status NAME_context_prepare(NAME_context *context, const int64_t *dimensions, size_t *workspace_size) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    context->prepared = false;
    if (!workspace_size || (!dimensions && context->plan->description.dimension_count > 0))
        return tk_report(context, TENSORKILN_BAD_ARGUMENT, "dimensions or workspace_size is NULL");
    const char *refusal = tk_bind_dimensions(context, dimensions);
    if (refusal) return tk_report(context, TENSORKILN_BAD_DIMENSIONS, refusal);
    tensorkiln_status status = tk_runner_prepare(context);
    if (status != TENSORKILN_OK) return status;
    context->prepared = true;
    *workspace_size = context->workspace_size;
    return tk_report(context, TENSORKILN_OK, "");
}

const int64_t *NAME_context_input_shape(const NAME_context *context, int32_t index) {
    bool known = context && context->prepared && index >= 0 && index < context->plan->description.input_count;
    return known ? tk_shape(context, index) : NULL;
}

const int64_t *NAME_context_output_shape(const NAME_context *context, int32_t index) {
    bool known = context && context->prepared && index >= 0 && index < context->plan->description.output_count;
    return known ? tk_shape(context, context->plan->description.input_count + index) : NULL;
}

int64_t NAME_context_state_length(const NAME_context *context, int32_t index) {
    bool known = context && context->prepared && index >= 0 && index < context->plan->description.state_count;
    if (!known || context->plan->description.states[index]->axis < 0) return -1;
    return context->values[context->plan->state_lengths[index]];
}

static void *tk_tensor_data(const NAME_context *context, const tk_memory *memory, int32_t number) {
    int32_t inputs = context->plan->description.input_count;
    return number < inputs ? (void *)memory->inputs[number] : memory->outputs[number - inputs];
}

/* Why the caller's memory is refused, or NULL. */
static const char *tk_check_memory(const NAME_context *context, const tk_memory *memory, size_t workspace_size) {
    const tk_plan *plan = context->plan;
    int32_t inputs = plan->description.input_count;
    if (!context->prepared) return "the context is not prepared";
    if ((!memory->inputs && inputs > 0) || (!memory->outputs && plan->description.output_count > 0))
        return "the list of inputs or outputs is NULL";
    for (int32_t i = 0; i < tk_tensor_count(context); i++) {
        const void *data = tk_tensor_data(context, memory, i);
        if (!data && tk_tensor_size(context, i) > 0) return "an input or output is NULL";
        if (!tk_is_aligned(data, tk_tensor(context, i)->element_size))
            return "an input or output is not aligned for its type";
    }
    for (int32_t i = 0; i < plan->description.state_count; i++) {
        const tensorkiln_state *state = plan->description.states[i];
        if (state->axis >= 0 && memory->inputs[state->input] != memory->outputs[state->output])
            return "a state that grows needs the same buffer as input and as output";
    }
    if ((memory->arena ? workspace_size : 0) < context->workspace_size) return "the workspace is NULL or too small";
    return tk_is_aligned(memory->arena, TENSORKILN_ALIGNMENT) ? NULL : "the workspace is not aligned to 64 bytes";
}

const int64_t *NAME_context_needed_dimensions(const NAME_context *context) {
    return context && context->prepared ? context->needed : NULL;
}

void NAME_context_poll(NAME_context *context, int32_t (*should_stop)(void *user), void *user) {
    if (!context) return;
    context->should_stop = should_stop;
    context->should_stop_user = user;
}

#ifdef TK_TIMED
/* Not part of the API. The dimensions, followed by the unknowns as the last run left them. */
__attribute__((visibility("default"))) const int64_t *NAME_context_sizes(const NAME_context *context) {
    return context->dimensions;
}
#endif
