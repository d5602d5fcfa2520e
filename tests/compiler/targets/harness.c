/* Runs the model `net` once on two threads: harness DIMENSION... It reads in0, in1... and writes out0, out1...
 * It prints the tier that was chosen. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static void *allocate(size_t size) { return (void *)(((uintptr_t)malloc(size + 64) + 63) / 64 * 64); }

static size_t bytes(const tensorkiln_tensor *tensor, const int64_t *shape) {
    size_t size = (size_t)tensor->element_size;
    for (int axis = 0; axis < tensor->rank; axis++) size *= (size_t)shape[axis];
    return size;
}

static FILE *open_numbered(const char *format, int number, const char *mode) {
    char name[32];
    snprintf(name, sizeof name, format, number);
    return fopen(name, mode);
}

int main(int argc, char **argv) {
    const tensorkiln_description *about = net_describe();
    int64_t dimensions[net_DIMENSION_COUNT + 1];
    for (int i = 1; i < argc; i++) dimensions[i - 1] = atoi(argv[i]);
    tensorkiln_pool *pool;
    net_model *model;
    net_context *context;
    size_t size;
    CHECK(!net_pool_create(2, &pool));
    tensorkiln_status status = net_model_open("net.weights", &(tensorkiln_open_options){.pool = pool}, &model);
    if (status) return fputs(net_status_message(status), stderr), 1;
    CHECK(!net_context_create(model, pool, &context));
    CHECK(!net_context_prepare(context, dimensions, &size));

    void *inputs[net_INPUT_COUNT], *outputs[net_OUTPUT_COUNT];
    for (int i = 0; i < net_INPUT_COUNT; i++) {
        size_t length = bytes(about->inputs[i], net_context_input_shape(context, i));
        CHECK(fread(inputs[i] = allocate(length), 1, length, open_numbered("in%d", i, "rb")) == length);
    }
    for (int i = 0; i < net_OUTPUT_COUNT; i++)
        outputs[i] = allocate(bytes(about->outputs[i], net_context_output_shape(context, i)));
    CHECK(!net_context_run(context, (const void *const *)inputs, outputs, allocate(size), size));
    for (int i = 0; i < net_OUTPUT_COUNT; i++)
        fwrite(outputs[i], 1, bytes(about->outputs[i], net_context_output_shape(context, i)), open_numbered("out%d", i, "wb"));

    net_context_destroy(context);
    net_model_close(model);
    net_pool_destroy(pool);
    return puts(about->instruction_set), 0;
}
