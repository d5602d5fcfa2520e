/* Opening a model on a CPU: compute the derived block. */
#include "job.h"
#include "open.c"
#include "setup.h"

#define TK_HUGE_PAGE ((size_t)2 << 20)

/* Leaves model->derived zeroed, or NULL if there is no memory for it. */
static void tk_place_derived(NAME_model *model, void *callers_block) {
    size_t size = model->plan->description.derived_size;
    if (callers_block) {
        model->derived = tk_memset(callers_block, 0, size);
        return;
    }
    size_t slack = size >= TK_HUGE_PAGE ? TK_HUGE_PAGE : 0;
    model->own_derived = tk_map_pages(size + slack);
    model->derived = model->own_derived.address;
    if (model->derived && slack) model->derived += -(uintptr_t)model->derived % TK_HUGE_PAGE;
}

static size_t tk_setup_bytes(const tk_plan *plan, const tensorkiln_pool *pool) {
    return tk_separated(tk_job_bytes(&plan->setup, pool) + plan->slot_count * sizeof(int64_t));
}

/* `room` is tk_setup_bytes of zeros, which are needed no longer afterwards. */
static void tk_derive(const NAME_model *model, const tensorkiln_pool *pool, char *room) {
    const tk_plan *plan = model->plan;
    tk_job *job = tk_job_place(room, &plan->setup, pool);
    int64_t *values = (int64_t *)(room + tk_job_bytes(&plan->setup, pool));
    tk_read_constant_slots(plan, values);
    tk_job_prepare(job, values);
    tk_job_bind(job, &(tk_memory){.weights = model->weights, .derived = model->derived}, model->derived, 0);
    tk_job_run(job, 0, plan->setup.call_count);
}

static bool tk_derive_on_heap(NAME_model *model, const tensorkiln_open_options *options) {
    tk_place_derived(model, options->derived);
    char *room = model->derived ? tk_allocate(tk_setup_bytes(model->plan, options->pool)) : NULL;
    if (!room) return false;
    tk_derive(model, options->pool, room);
    tk_release(room);
    return true;
}

static bool tk_are_usable(const tensorkiln_open_options *options) {
    bool block_fits = tk_is_aligned(options->derived, TENSORKILN_ALIGNMENT) &&
                      options->derived_size >= NAME_describe()->derived_size;
    return tk_is_usable(options->pool) && (!options->derived || block_fits);
}

static tensorkiln_status tk_model_start(NAME_model *model, const tensorkiln_open_options *options) {
    if (!tk_are_usable(options)) return TENSORKILN_BAD_ARGUMENT;
    bool is_ready = model->plan->description.derived_size == 0 || tk_derive_on_heap(model, options);
    return is_ready ? TENSORKILN_OK : TENSORKILN_NO_RESOURCES;
}

size_t NAME_model_size(const tensorkiln_pool *pool) {
    const tk_plan *plan = tk_best_plan();
    size_t handle = TK_SEPARATION + tk_separated(sizeof(NAME_model));
    return handle + tk_setup_bytes(plan, pool) + plan->description.derived_size;
}

static tensorkiln_status tk_model_start_in(NAME_model *model, const tensorkiln_pool *pool) {
    char *room = (char *)model + tk_separated(sizeof *model);
    model->derived = room + tk_setup_bytes(model->plan, pool);
    tk_derive(model, pool, room);
    return TENSORKILN_OK;
}

static void tk_model_stop(NAME_model *model) {
    if (model->own_derived.address) tk_unmap_pages(model->own_derived);
}
