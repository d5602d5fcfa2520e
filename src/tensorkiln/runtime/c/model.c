/* Opening a model: check the CPU and the weights, then compute the derived block. */
#include "job.h"
#include "model.h"

#define TK_WEIGHTS_VERSION 1
#define TK_HUGE_PAGE ((size_t)2 << 20)

/* runtime/weights_file.py writes it. */
typedef struct {
    char magic[8];
    uint64_t version, payload_size, reserved;
    uint8_t layout[16], content[16];
} tk_weights_header;

_Static_assert(sizeof(tk_weights_header) == TENSORKILN_ALIGNMENT, "the header must keep the payload aligned");

static tk_mapping tk_map(size_t size, int protection, int flags, int file) {
    void *address = mmap(NULL, size, protection, MAP_PRIVATE | flags, file, 0);
    return address == MAP_FAILED ? (tk_mapping){0} : (tk_mapping){address, size};
}

static void tk_unmap(tk_mapping mapping) {
    if (mapping.address) munmap(mapping.address, mapping.size);
}

static tensorkiln_status tk_check_weights(const tk_weights_header *header, size_t size) {
    if (size < sizeof *header || memcmp(header->magic, "TKWEIGHT", 8) != 0) return TENSORKILN_DAMAGED_WEIGHTS;
    if (header->version != TK_WEIGHTS_VERSION) return TENSORKILN_WRONG_WEIGHTS;
    if (header->payload_size != size - sizeof *header) return TENSORKILN_DAMAGED_WEIGHTS;
    bool fits = header->payload_size == plan->weights_size && memcmp(header->layout, plan->layout, 16) == 0;
    return fits ? TENSORKILN_OK : TENSORKILN_WRONG_WEIGHTS;
}

/* Leaves model->derived zeroed, or NULL if there is no memory for it. */
static void tk_place_derived(NAME_model *model, void *callers_block) {
    size_t size = plan->description.derived_size;
    if (callers_block) {
        model->derived = memset(callers_block, 0, size);
        return;
    }
    size_t slack = size >= TK_HUGE_PAGE ? TK_HUGE_PAGE : 0;
    model->own_derived = tk_map(size + slack, PROT_READ | PROT_WRITE, MAP_ANONYMOUS, -1);
    model->derived = model->own_derived.address;
    if (model->derived && slack) {
        model->derived += -(uintptr_t)model->derived % TK_HUGE_PAGE;
        madvise(model->derived, size, MADV_HUGEPAGE);
    }
}

static bool tk_derive(NAME_model *model, const tensorkiln_open_options *options) {
    tk_place_derived(model, options->derived);
    tk_job *job = tk_job_create(&plan->setup, options->pool);
    int64_t *values = tk_allocate(plan->slot_count * sizeof *values);
    bool ready = model->derived && job && values;
    if (ready) {
        /* The set-up reads only constant slots. */
        for (tk_slot slot = 0; slot < plan->slot_count; slot++) values[slot] = plan->instructions[slot].a;
        tk_job_prepare(job, values);
        tk_job_bind(job, &(tk_memory){.weights = model->weights, .derived = model->derived}, model->derived, 0);
        tk_job_run(job, 0, plan->setup.call_count);
    }
    free(values);
    free(job);
    return ready;
}

static bool tk_are_usable(const tensorkiln_open_options *options) {
    bool block_fits = tk_is_aligned(options->derived, TENSORKILN_ALIGNMENT) &&
                      options->derived_size >= plan->description.derived_size;
    return tk_is_usable(options->pool) && (!options->derived || block_fits);
}

tensorkiln_status NAME_model_open_memory(const void *weights, size_t size, const tensorkiln_open_options *options,
                                         NAME_model **model) {
    static const tensorkiln_open_options defaults;
    if (!options) options = &defaults;
    if (model) *model = NULL;
    if (!model || !weights || !tk_is_aligned(weights, TENSORKILN_ALIGNMENT) || !tk_are_usable(options))
        return TENSORKILN_BAD_ARGUMENT;
    if (tk_best_tier() < plan->tier) return TENSORKILN_UNSUPPORTED_CPU;
    tensorkiln_status status = tk_check_weights(weights, size);
    if (status != TENSORKILN_OK) return status;

    NAME_model *opened = tk_allocate(sizeof *opened);
    if (!opened) return TENSORKILN_NO_RESOURCES;
    opened->weights = (const char *)weights + sizeof(tk_weights_header);
    if (plan->description.derived_size > 0 && !tk_derive(opened, options)) {
        NAME_model_close(opened);
        return TENSORKILN_NO_RESOURCES;
    }
    *model = opened;
    return TENSORKILN_OK;
}

tensorkiln_status NAME_model_open(const char *path, const tensorkiln_open_options *options, NAME_model **model) {
    if (model) *model = NULL;
    if (!model || !path) return TENSORKILN_BAD_ARGUMENT;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return TENSORKILN_UNREADABLE_FILE;
    off_t size = lseek(file, 0, SEEK_END);
    tk_mapping mapping = size > 0 ? tk_map((size_t)size, PROT_READ, 0, file) : (tk_mapping){0};
    close(file);
    if (!mapping.address) return size == 0 ? TENSORKILN_DAMAGED_WEIGHTS : TENSORKILN_UNREADABLE_FILE;

    tensorkiln_status status = NAME_model_open_memory(mapping.address, mapping.size, options, model);
    if (status == TENSORKILN_OK)
        (*model)->file = mapping;
    else
        tk_unmap(mapping);
    return status;
}

void NAME_model_close(NAME_model *model) {
    if (!model) return;
    tk_unmap(model->file);
    tk_unmap(model->own_derived);
    free(model);
}
