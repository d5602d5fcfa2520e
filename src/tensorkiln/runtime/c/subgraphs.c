/* The parts of a model that a provider runs: finding it, and opening, preparing and closing each. */
#pragma once
#include "launch.h"

enum { TK_MOST_PROVIDERS = 8, TK_PROVIDERS_ALIGNMENT = 256 };

static const tensorkiln_provider *tk_providers[TK_MOST_PROVIDERS];

/* A subgraph in one context. */
typedef struct {
    void *handle;
    void **buffers;
    int64_t *sizes;
} tk_instance;

static bool tk_is_same_text(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a == *b;
}

/* Where the provider with this name is, or else where it would go. NULL if there is no room. */
static const tensorkiln_provider **tk_provider_entry(const char *name) {
    for (int i = 0; i < TK_MOST_PROVIDERS; i++)
        if (!tk_providers[i] || tk_is_same_text(tk_providers[i]->name, name)) return &tk_providers[i];
    return NULL;
}

tensorkiln_status NAME_set_provider(const tensorkiln_provider *provider) {
    if (!provider || provider->version != TENSORKILN_PROVIDER_VERSION || !provider->name)
        return TENSORKILN_BAD_ARGUMENT;
    const tensorkiln_provider **entry = tk_provider_entry(provider->name);
    if (entry) *entry = provider;
    return entry ? TENSORKILN_OK : TENSORKILN_NO_RESOURCES;
}

static const tensorkiln_provider *tk_provider_of(int32_t number) {
    const tensorkiln_provider **entry = tk_provider_entry(NAME_device_plan.subgraphs[number].provider);
    return entry ? *entry : NULL;
}

static void tk_blame_provider(tk_calls *calls, int32_t number, tensorkiln_status status, const char *reason) {
    if (status != TENSORKILN_OK && tk_fail(calls, status, NAME_device_plan.subgraphs[number].provider))
        tk_say(calls, ": "), tk_say(calls, reason);
}

#define TK_PROVIDER_CALL(number, function, ...)                                                                        \
    do {                                                                                                               \
        tensorkiln_outcome outcome = {TENSORKILN_DEVICE_FAILED, "its " #function " was cut short"};                    \
        if (calls->status == TENSORKILN_OK) tk_provider_of(number)->function(__VA_ARGS__, &outcome);                   \
        outcome.message[sizeof outcome.message - 1] = '\0';                                                            \
        tk_blame_provider(calls, number, outcome.status, outcome.message);                                             \
    } while (0)

/* Fletcher's second sum. Damaged weights only give wrong numbers, but a provider may crash on damaged code.
 * The pool has zeros after the code, up to a whole word. */
static uint64_t tk_checksum(const char *code, uint64_t size) {
    uint64_t total = 0, sum_of_totals = 0;
    for (uint64_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t word;
        tk_memcpy(&word, code + at, sizeof word);
        sum_of_totals += total += word;
    }
    return sum_of_totals;
}

static const char *tk_code_of(const NAME_model *model, int32_t number) {
    return model->weights + NAME_device_plan.host_weights + NAME_device_plan.subgraphs[number].offset;
}

/* What can be refused with no driver. */
static void tk_subgraphs_check(tk_calls *calls, const NAME_model *model) {
    for (int32_t i = 0; i < NAME_device_plan.subgraph_count; i++) {
        const tk_subgraph *subgraph = &NAME_device_plan.subgraphs[i];
        if (tk_checksum(tk_code_of(model, i), subgraph->size) != subgraph->checksum)
            tk_blame_provider(calls, i, TENSORKILN_DAMAGED_WEIGHTS, "a subgraph's code in the weights file is damaged");
        if (!tk_provider_of(i))
            tk_blame_provider(calls, i, TENSORKILN_NO_DRIVER, "this provider must be given to NAME_set_provider first");
    }
}

static void tk_subgraphs_open(tk_calls *calls, NAME_model *model) {
    model->subgraphs = tk_allocate(NAME_device_plan.subgraph_count * sizeof(void *));
    if (!model->subgraphs) tk_fail(calls, TENSORKILN_NO_RESOURCES, "");
    for (int32_t i = 0; i < NAME_device_plan.subgraph_count && calls->status == TENSORKILN_OK; i++) {
        size_t size = (size_t)NAME_device_plan.subgraphs[i].size;
        TK_PROVIDER_CALL(i, open, tk_provider_of(i)->user, tk_code_of(model, i), size, &model->subgraphs[i]);
    }
}

static void tk_subgraphs_close(const NAME_model *model) {
    for (int32_t i = 0; model->subgraphs && i < NAME_device_plan.subgraph_count; i++)
        if (model->subgraphs[i]) tk_provider_of(i)->close(model->subgraphs[i]);
}

static size_t tk_instances_bytes(void) {
    size_t bytes = 0;
    for (int32_t i = 0; i < NAME_device_plan.subgraph_count; i++) {
        const tk_subgraph *subgraph = &NAME_device_plan.subgraphs[i];
        bytes += sizeof(tk_instance) + subgraph->buffer_count * sizeof(void *) + subgraph->size_count * sizeof(int64_t);
    }
    return bytes;
}

/* One for each subgraph, in that many zeros. */
static void tk_instances_create(tk_calls *calls, const NAME_model *model, tk_instance *instances) {
    void *rest = instances + NAME_device_plan.subgraph_count;
    for (int32_t i = 0; i < NAME_device_plan.subgraph_count; i++) {
        instances[i].sizes = rest;
        instances[i].buffers = (void **)(instances[i].sizes + NAME_device_plan.subgraphs[i].size_count);
        rest = instances[i].buffers + NAME_device_plan.subgraphs[i].buffer_count;
        TK_PROVIDER_CALL(i, create, model->subgraphs[i], &instances[i].handle);
    }
}

static void tk_instances_destroy(const tk_instance *instances) {
    for (int32_t i = 0; i < NAME_device_plan.subgraph_count; i++)
        if (instances[i].handle) tk_provider_of(i)->destroy(instances[i].handle);
}

/* They run one after another, so they share a workspace. Gives its size. */
static size_t tk_instances_prepare(tk_calls *calls, const tk_instance *instances, const int64_t *values) {
    size_t most = 0;
    for (int32_t i = 0; i < NAME_device_plan.subgraph_count; i++) {
        const tk_subgraph *subgraph = &NAME_device_plan.subgraphs[i];
        size_t size = 0;
        if (!values[subgraph->results_size]) continue;
        for (int32_t n = 0; n < subgraph->size_count; n++) instances[i].sizes[n] = values[subgraph->sizes[n]];
        TK_PROVIDER_CALL(i, prepare, instances[i].handle, instances[i].sizes, &size);
        if (size > most) most = size;
    }
    return most;
}
