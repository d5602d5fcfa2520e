/* Opening a model: choose a tier for the CPU, check the weights, and compute the derived block. */
#include "job.h"
#include "model.h"

#define TK_WEIGHTS_VERSION 1
#define TK_HUGE_PAGE ((size_t)2 << 20)

/* runtime/weights_file.py writes it. */
typedef struct {
    uint8_t magic[8];
    uint64_t version, payload_size, reserved;
    uint8_t layout[16], content[16];
} tk_weights_header;

_Static_assert(sizeof(tk_weights_header) == TENSORKILN_ALIGNMENT, "the header must keep the payload aligned");

#ifdef TK_EMBEDS_WEIGHTS
extern const unsigned char NAME_embedded_weights[];
#endif

static bool tk_can_run(const tk_plan *plan) {
    /* Asking the processor takes tens of microseconds in a virtual machine. Threads that race store the same. */
    static _Atomic tk_features known;
    tk_features features = atomic_load_explicit(&known, memory_order_relaxed);
    if (!features) atomic_store_explicit(&known, features = tk_cpu_features(), memory_order_relaxed);
    return (plan->needs & ~features) == 0;
}

/* That of the best tier that this CPU has, or else of the lowest. */
static const tk_plan *tk_best_plan(void) {
    const tk_plan *const *plans = NAME_compiled_plans;
    while (plans[1] && !tk_can_run(plans[0])) plans++;
    return plans[0];
}

const tensorkiln_description *NAME_describe(void) { return &tk_best_plan()->description; }

static bool tk_are_equal(const uint8_t *a, const uint8_t *b, int count) {
    uint8_t difference = 0;
    for (int i = 0; i < count; i++) difference |= a[i] ^ b[i];
    return difference == 0;
}

/* Fills in the model's plan and weights, if the CPU and the weights are right for this library. */
static tensorkiln_status tk_admit(NAME_model *model, const void *weights, size_t size) {
    const tk_plan *plan = tk_best_plan();
    const tk_weights_header *header = weights;
#ifdef TK_EMBEDS_WEIGHTS
    if (!weights) header = weights = NAME_embedded_weights, size = sizeof *header + (size_t)plan->weights_size;
#endif
    if (!weights || !tk_is_aligned(weights, TENSORKILN_ALIGNMENT)) return TENSORKILN_BAD_ARGUMENT;
    if (!tk_can_run(plan)) return TENSORKILN_UNSUPPORTED_CPU;
    if (size < sizeof *header || !tk_are_equal(header->magic, (const uint8_t *)"TKWEIGHT", 8))
        return TENSORKILN_DAMAGED_WEIGHTS;
    if (header->version != TK_WEIGHTS_VERSION) return TENSORKILN_WRONG_WEIGHTS;
    if (header->payload_size != size - sizeof *header) return TENSORKILN_DAMAGED_WEIGHTS;
    if (header->payload_size != plan->weights_size || !tk_are_equal(header->layout, plan->layout, 16))
        return TENSORKILN_WRONG_WEIGHTS;
    *model = (NAME_model){.plan = plan, .weights = (const char *)(header + 1)};
    return TENSORKILN_OK;
}

/* Leaves model->derived zeroed, or NULL if there is no memory for it. */
static void tk_place_derived(NAME_model *model, void *callers_block) {
    size_t size = model->plan->description.derived_size;
    if (callers_block) {
        model->derived = __builtin_memset(callers_block, 0, size);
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
    /* The set-up reads only constant slots. */
    for (tk_slot slot = 0; slot < plan->slot_count; slot++) values[slot] = plan->instructions[slot].a;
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

tensorkiln_status NAME_model_open_memory(const void *weights, size_t size, const tensorkiln_open_options *options,
                                         NAME_model **model) {
    static const tensorkiln_open_options defaults = {0};
    if (!options) options = &defaults;
    if (model) *model = NULL;
    if (!model || !tk_are_usable(options)) return TENSORKILN_BAD_ARGUMENT;
    NAME_model admitted;
    tensorkiln_status status = tk_admit(&admitted, weights, size);
    if (status != TENSORKILN_OK) return status;

    NAME_model *opened = admitted.own_memory = tk_allocate(sizeof *opened);
    if (!opened) return TENSORKILN_NO_RESOURCES;
    *opened = admitted;
    if (opened->plan->description.derived_size > 0 && !tk_derive_on_heap(opened, options)) {
        NAME_model_close(opened);
        return TENSORKILN_NO_RESOURCES;
    }
    *model = opened;
    return TENSORKILN_OK;
}

tensorkiln_status NAME_model_open(const char *path, const tensorkiln_open_options *options, NAME_model **model) {
    if (!model || !path) return NAME_model_open_memory(NULL, 0, options, model);
    *model = NULL;
    tk_mapping file;
    if (!tk_map_file(path, &file)) return TENSORKILN_UNREADABLE_FILE;
    if (!file.address) return TENSORKILN_DAMAGED_WEIGHTS;

    tensorkiln_status status = NAME_model_open_memory(file.address, file.size, options, model);
    if (status == TENSORKILN_OK)
        (*model)->file = file;
    else
        tk_unmap_file(file);
    return status;
}

size_t NAME_model_size(const tensorkiln_pool *pool) {
    const tk_plan *plan = tk_best_plan();
    size_t handle = TK_SEPARATION + tk_separated(sizeof(NAME_model));
    return handle + tk_setup_bytes(plan, pool) + plan->description.derived_size;
}

tensorkiln_status NAME_model_open_in(void *block, size_t block_size, const void *weights, size_t size,
                                     const tensorkiln_pool *pool, NAME_model **model) {
    if (model) *model = NULL;
    if (!model || !block || !tk_is_usable(pool) || block_size < NAME_model_size(pool)) return TENSORKILN_BAD_ARGUMENT;
    NAME_model admitted;
    tensorkiln_status status = tk_admit(&admitted, weights, size);
    if (status != TENSORKILN_OK) return status;

    *model = tk_allocate_in(block, NAME_model_size(pool) - TK_SEPARATION);
    char *room = (char *)*model + tk_separated(sizeof(NAME_model));
    admitted.derived = room + tk_setup_bytes(admitted.plan, pool);
    **model = admitted;
    tk_derive(*model, pool, room);
    return TENSORKILN_OK;
}

void NAME_model_close(NAME_model *model) {
    if (!model) return;
    if (model->file.address) tk_unmap_file(model->file);
    if (model->own_derived.address) tk_unmap_pages(model->own_derived);
    tk_release(model->own_memory);
}
