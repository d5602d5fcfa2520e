/* The two phases of a call: prepare turns dimensions into sizes, and run checks the buffers and starts the job. */
#include "actions.h"

static size_t tk_context_bytes(const tk_plan *plan, const tensorkiln_pool *pool) {
    size_t numbers = plan->slot_count + plan->axis_count + 2 * plan->description.dimension_count + plan->unknown_count;
    return tk_job_bytes(&plan->steps, pool) + sizeof(NAME_context) + numbers * sizeof(int64_t);
}

/* `memory` is that many zeros. */
static NAME_context *tk_context_place(char *memory, const NAME_model *model, const tensorkiln_pool *pool) {
    const tk_plan *plan = model->plan;
    NAME_context *context = (NAME_context *)(memory + tk_job_bytes(&plan->steps, pool));
    context->model = model;
    context->plan = plan;
    context->job = tk_job_place(memory, &plan->steps, pool);
    context->message = "";
    context->axes = context->values + plan->slot_count;
    context->needed = context->axes + plan->axis_count;
    context->dimensions = context->needed + plan->description.dimension_count;
    return context;
}

tensorkiln_status NAME_context_create(const NAME_model *model, const tensorkiln_pool *pool, NAME_context **context) {
    if (context) *context = NULL;
    if (!context || !model || !tk_is_usable(pool)) return TENSORKILN_BAD_ARGUMENT;
    char *memory = tk_allocate(tk_context_bytes(model->plan, pool));
    if (!memory) return TENSORKILN_NO_RESOURCES;
    *context = tk_context_place(memory, model, pool);
    (*context)->own_memory = memory;
    return TENSORKILN_OK;
}

size_t NAME_context_size(const NAME_model *model, const tensorkiln_pool *pool) {
    return model ? TK_SEPARATION + tk_context_bytes(model->plan, pool) : 0;
}

tensorkiln_status NAME_context_create_in(void *block, size_t block_size, const NAME_model *model,
                                         const tensorkiln_pool *pool, NAME_context **context) {
    if (context) *context = NULL;
    if (!context || !model || !block || !tk_is_usable(pool) || block_size < NAME_context_size(model, pool))
        return TENSORKILN_BAD_ARGUMENT;
    *context = tk_context_place(tk_allocate_in(block, tk_context_bytes(model->plan, pool)), model, pool);
    return TENSORKILN_OK;
}

void NAME_context_destroy(NAME_context *context) {
    if (context) tk_release(context->own_memory);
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

/* False if the size is negative or does not fit. */
static bool tk_align_size(int64_t size, size_t *aligned) {
    *aligned = (size_t)tk_divide_up(size, TENSORKILN_ALIGNMENT) * TENSORKILN_ALIGNMENT;
    return size >= 0 && (uint64_t)size <= SIZE_MAX - TENSORKILN_ALIGNMENT;
}

static bool tk_lay_out_workspace(NAME_context *context) {
    const tk_plan *plan = context->plan;
    /* Tasks that depend on an unknown size cannot be counted yet. */
    int32_t workers = plan->unknown_count ? context->job->pool.threads
                                          : tk_useful_workers(context->job, 0, plan->steps.call_count);
    size_t all_scratch;
    return tk_align_size(context->values[plan->arena_size], &context->arena_size) &&
           tk_align_size(context->values[plan->scratch_size], &context->scratch_size) &&
           !__builtin_mul_overflow(context->scratch_size, workers, &all_scratch) &&
           !__builtin_add_overflow(context->arena_size, all_scratch, &context->workspace_size);
}

static void tk_read_axes(NAME_context *context, const tk_slot *slots) {
    for (int32_t i = 0; i < context->plan->axis_count; i++)
        context->axes[i] = context->values[slots[i]] > 0 ? context->values[slots[i]] : 0;
}

/* Why the dimensions are refused, or NULL. */
static const char *tk_bind_dimensions(NAME_context *context, const int64_t *dimensions) {
    const tk_plan *plan = context->plan;
    const char *too_large = "the dimensions are too large: a size overflows";
    for (int32_t i = 0; i < plan->description.dimension_count; i++) {
        const tensorkiln_dimension *dimension = plan->description.dimensions[i];
        if (dimensions[i] < dimension->min || dimensions[i] > dimension->max) return plan->range_messages[i];
        context->dimensions[i] = context->needed[i] = dimensions[i];
    }
    __builtin_memset(context->dimensions + plan->description.dimension_count, 0, plan->unknown_count * sizeof(int64_t));
    if (!(context->sizes_are_current = tk_evaluate_sizes(plan, context->dimensions, context->values))) return too_large;
    for (int32_t i = 0; i < plan->requirement_count; i++)
        if (context->values[plan->requirements[i].slot] < 0) return plan->requirements[i].message;
    for (int32_t i = 0; i < plan->axis_count; i++)
        if (context->values[plan->reserved_axes[i]] < 0 && plan->reserved_axes[i] == plan->axes[i])
            return "the dimensions make a size negative";
    tk_read_axes(context, plan->reserved_axes);
    for (int32_t i = 0; i < tk_tensor_count(context); i++)
        if (tk_tensor_size(context, i) < 0) return too_large;
    tk_job_prepare(context->job, context->values);
    return tk_lay_out_workspace(context) ? NULL : too_large;
}

tensorkiln_status NAME_context_prepare(NAME_context *context, const int64_t *dimensions, size_t *workspace_size) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    context->prepared = false;
    if (!workspace_size || (!dimensions && context->plan->description.dimension_count > 0))
        return tk_report(context, TENSORKILN_BAD_ARGUMENT, "dimensions or workspace_size is NULL");
    const char *refusal = tk_bind_dimensions(context, dimensions);
    if (refusal) return tk_report(context, TENSORKILN_BAD_DIMENSIONS, refusal);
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

/* Why the caller's memory is refused, or NULL. */
static const char *tk_check_memory(const NAME_context *context, const tk_memory *memory, size_t workspace_size) {
    const tk_plan *plan = context->plan;
    int32_t inputs = plan->description.input_count;
    if ((!memory->inputs && inputs > 0) || (!memory->outputs && plan->description.output_count > 0))
        return "the list of inputs or outputs is NULL";
    for (int32_t i = 0; i < tk_tensor_count(context); i++) {
        const void *data = i < inputs ? memory->inputs[i] : memory->outputs[i - inputs];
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

tensorkiln_status NAME_context_run(NAME_context *context, const void *const *inputs, void *const *outputs,
                                   void *workspace, size_t workspace_size) {
    if (!context) return TENSORKILN_BAD_ARGUMENT;
    tk_memory memory = {inputs, outputs, workspace, context->model->weights, context->model->derived};
    if (context->prepared && context->plan->unknown_count) {
        /* A run that overflowed has left the sizes half done, and any other has left its own shapes. */
        if (!context->sizes_are_current) tk_bind_dimensions(context, context->dimensions);
        tk_read_axes(context, context->plan->reserved_axes);
    }
    const char *refusal =
        context->prepared ? tk_check_memory(context, &memory, workspace_size) : "the context is not prepared";
    if (refusal) return tk_report(context, TENSORKILN_BAD_ARGUMENT, refusal);

    tk_job_bind(context->job, &memory, memory.arena + context->arena_size, context->scratch_size);
    tk_job_cancel(context->job, false);
    tensorkiln_status status = tk_perform(context, &memory);
    if (status != TENSORKILN_OK) return status;
    if (context->plan->unknown_count) tk_read_axes(context, context->plan->axes);
    return tk_report(context, TENSORKILN_OK, "");
}

const int64_t *NAME_context_needed_dimensions(const NAME_context *context) {
    return context && context->prepared ? context->needed : NULL;
}

void NAME_context_cancel(NAME_context *context) {
    if (context) tk_job_cancel(context->job, true);
}

void NAME_context_poll(NAME_context *context, int32_t (*should_stop)(void *user), void *user) {
    if (!context) return;
    context->should_stop = should_stop;
    context->should_stop_user = user;
}

#ifdef TK_TIMED
/* Not part of the API. Later runs fill `timeline`, leaving an end untouched where a worker did no task. */
__attribute__((visibility("default"))) void NAME_context_record(NAME_context *context, int64_t *timeline) {
    context->job->timeline = timeline;
}

/* Not part of the API. The dimensions, followed by the unknowns as the last run left them. */
__attribute__((visibility("default"))) const int64_t *NAME_context_sizes(const NAME_context *context) {
    return context->dimensions;
}
#endif
