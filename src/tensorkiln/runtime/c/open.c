/* Opening a model on any device: choose a tier for the CPU, and check the weights. */
#pragma once
#include "model.h"

#define TK_WEIGHTS_VERSION 1

/* From setup.h, or bare_metal.c. */
static bool tk_can_run(const tk_plan *plan);
/* The part that is model.c on a CPU, and device_model.c on a GPU. A model that fails to start is stopped too. */
static tensorkiln_status tk_model_start(NAME_model *model, const tensorkiln_open_options *options);
/* The model is at the start of the caller's block, whose rest is zeros. */
static tensorkiln_status tk_model_start_in(NAME_model *model, const tensorkiln_pool *pool);
static void tk_model_stop(NAME_model *model);

/* runtime/weights_file.py writes it. */
typedef struct {
    uint8_t magic[8];
    uint64_t version, payload_size, reserved;
    uint8_t layout[16], content[16];
} tk_weights_header;

_Static_assert(sizeof(tk_weights_header) == TENSORKILN_ALIGNMENT, "the header must keep the payload aligned");

#if defined(TK_BARE_METAL)
extern const uint64_t NAME_embedded_weights[];
#elif defined(TK_EMBEDS_WEIGHTS)
extern const unsigned char NAME_embedded_weights[];
#endif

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

static tensorkiln_status tk_hand_out(tensorkiln_status status, NAME_model *opened, NAME_model **model) {
    if (status == TENSORKILN_OK) *model = opened;
    else NAME_model_close(opened);
    return status;
}

/* Unless a device has said more. */
static tensorkiln_status tk_explain(tensorkiln_status status, const tensorkiln_open_options *options) {
    if (!options || !options->message || !options->message_size || options->message[0]) return status;
    const char *text = NAME_status_message(status);
    size_t length = 0;
    for (; text[length] && length + 1 < options->message_size; length++) options->message[length] = text[length];
    options->message[length] = '\0';
    return status;
}

static tensorkiln_status tk_open_memory(const void *weights, size_t size, const tensorkiln_open_options *options,
                                        NAME_model **model) {
    static const tensorkiln_open_options defaults = {0};
    if (!model) return TENSORKILN_BAD_ARGUMENT;
    NAME_model admitted;
    tensorkiln_status status = tk_admit(&admitted, weights, size);
    if (status != TENSORKILN_OK) return status;

    NAME_model *opened = admitted.own_memory = tk_allocate(sizeof *opened);
    if (!opened) return TENSORKILN_NO_RESOURCES;
    *opened = admitted;
    return tk_hand_out(tk_model_start(opened, options ? options : &defaults), opened, model);
}

static tensorkiln_status tk_open_path(const char *path, const tensorkiln_open_options *options, NAME_model **model) {
    if (!model || !path) return tk_open_memory(NULL, 0, options, model);
    tk_mapping file;
    if (!tk_map_file(path, &file)) return TENSORKILN_UNREADABLE_FILE;
    if (!file.address) return TENSORKILN_DAMAGED_WEIGHTS;

    tensorkiln_status status = tk_open_memory(file.address, file.size, options, model);
    if (status == TENSORKILN_OK)
        (*model)->file = file;
    else
        tk_unmap_file(file);
    return status;
}

static void tk_clear_results(const tensorkiln_open_options *options, NAME_model **model) {
    if (model) *model = NULL;
    if (options && options->message && options->message_size) options->message[0] = '\0';
}

tensorkiln_status NAME_model_open_memory(const void *weights, size_t size, const tensorkiln_open_options *options,
                                         NAME_model **model) {
    tk_clear_results(options, model);
    return tk_explain(tk_open_memory(weights, size, options, model), options);
}

tensorkiln_status NAME_model_open(const char *path, const tensorkiln_open_options *options, NAME_model **model) {
    tk_clear_results(options, model);
    return tk_explain(tk_open_path(path, options, model), options);
}

tensorkiln_status NAME_model_open_in(void *block, size_t block_size, const void *weights, size_t size,
                                     const tensorkiln_pool *pool, NAME_model **model) {
    tk_clear_results(NULL, model);
    if (!model || !block || !tk_is_usable(pool) || block_size < NAME_model_size(pool)) return TENSORKILN_BAD_ARGUMENT;
    NAME_model admitted;
    tensorkiln_status status = tk_admit(&admitted, weights, size);
    if (status != TENSORKILN_OK) return status;

    NAME_model *opened = tk_allocate_in(block, NAME_model_size(pool) - TK_SEPARATION);
    *opened = admitted;
    return tk_hand_out(tk_model_start_in(opened, pool), opened, model);
}

void NAME_model_close(NAME_model *model) {
    if (!model) return;
    tk_model_stop(model);
    if (model->file.address) tk_unmap_file(model->file);
    tk_release(model->own_memory);
}
