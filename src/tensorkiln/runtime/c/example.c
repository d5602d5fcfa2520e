/* Runs the model once at its typical dimensions and prints the start of each output. In this folder:
 *
 *     HOW_TO_BUILD
 *     ./example [INPUT_FILE ...]
 *
 * Each file holds the raw elements of one input, in the order that NAME.h lists. Inputs with no file are zero. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "NAME.h"

enum { THREADS = 2, ELEMENTS_SHOWN = 6 };

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check(tensorkiln_status status, const char *what) {
    if (status != TENSORKILN_OK) fail(what, NAME_status_message(status));
}

/* Zeroed and aligned, with no aligned_alloc, which Windows lacks. The byte in front says how far it was moved. */
static void *allocate(size_t size) {
    unsigned char *memory = calloc(size + TENSORKILN_ALIGNMENT, 1);
    if (!memory) fail("allocate", "out of memory");
    unsigned char skipped = TENSORKILN_ALIGNMENT - (uintptr_t)memory % TENSORKILN_ALIGNMENT;
    memory[skipped - 1] = skipped;
    return memory + skipped;
}

static void release(void *memory) {
    if (memory) free((unsigned char *)memory - ((unsigned char *)memory)[-1]);
}

static size_t count_elements(const tensorkiln_tensor *tensor, const int64_t *shape) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)shape[axis];
    return count;
}

static void read_file(const char *path, void *data, size_t size) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot be opened");
    if (fread(data, 1, size, file) != size || fgetc(file) != EOF) fail(path, "does not have the size of its input");
    fclose(file);
}

/* For a type that C does not have, such as float16, this is the number that its bits spell. */
static double element(tensorkiln_dtype dtype, const void *data, size_t i) {
    switch (dtype) {
    case TENSORKILN_FLOAT32: return ((const float *)data)[i];
    case TENSORKILN_FLOAT64: return ((const double *)data)[i];
    case TENSORKILN_INT8: return ((const int8_t *)data)[i];
    case TENSORKILN_INT16: return ((const int16_t *)data)[i];
    case TENSORKILN_INT32: return ((const int32_t *)data)[i];
    case TENSORKILN_INT64: return (double)((const int64_t *)data)[i];
    case TENSORKILN_FLOAT16:
    case TENSORKILN_BFLOAT16:
    case TENSORKILN_UINT16: return ((const uint16_t *)data)[i];
    case TENSORKILN_UINT32: return ((const uint32_t *)data)[i];
    case TENSORKILN_UINT64: return (double)((const uint64_t *)data)[i];
    default: return ((const uint8_t *)data)[i];
    }
}

static void print_tensor(const tensorkiln_tensor *tensor, const int64_t *shape, const void *data) {
    size_t count = count_elements(tensor, shape);
    printf("%s [", tensor->name);
    for (int axis = 0; axis < tensor->rank; axis++) printf(axis ? ", %lld" : "%lld", (long long)shape[axis]);
    printf("]:");
    for (size_t i = 0; i < count && i < ELEMENTS_SHOWN; i++) printf(" %g", element(tensor->dtype, data, i));
    puts(count > ELEMENTS_SHOWN ? " ..." : "");
}

/* Beside the program, or else in the current folder. */
static const char *find_weights(const char *program) {
#ifdef NAME_EMBEDS_WEIGHTS
    return (void)program, NULL;
#else
    static char path[4096];
    const char *slash = strrchr(program, '/');
    snprintf(path, sizeof path, "%.*sNAME.weights", slash ? (int)(slash + 1 - program) : 0, program);
    FILE *file = fopen(path, "rb");
    if (file) fclose(file);
    return file ? path : "NAME.weights";
#endif
}

#ifdef NAME_FREESTANDING
/* This library reads no files and allocates nothing, so the program does. The memory lasts until it ends. */
static void open_in_own_memory(const char *path, NAME_model **model, NAME_context **context) {
    static void *weights, *model_block, *context_block;
    size_t size = 0;
    if (path) {
        FILE *file = fopen(path, "rb");
        if (!file || fseek(file, 0, SEEK_END) != 0) fail(path, "cannot be opened");
        size = (size_t)ftell(file);
        fclose(file);
        read_file(path, weights = allocate(size), size);
    }
    model_block = allocate(NAME_model_size(NULL));
    check(NAME_model_open_in(model_block, NAME_model_size(NULL), weights, size, NULL, model), "NAME.weights");
    context_block = allocate(NAME_context_size(*model, NULL));
    check(NAME_context_create_in(context_block, NAME_context_size(*model, NULL), *model, NULL, context), "context");
}
#endif

/* Prints the outputs. Returns 0 instead if a capacity among the dimensions is too small. */
static int run(NAME_context *context, const int64_t *dimensions, int file_count, char **files) {
    const tensorkiln_description *about = NAME_describe();

    /* Prepare: from the dimensions to the shapes and the workspace size. */
    size_t workspace_size;
    if (NAME_context_prepare(context, dimensions, &workspace_size) != TENSORKILN_OK)
        fail("prepare", NAME_context_message(context));

    /* The caller owns all the memory of a run. */
    void *workspace = allocate(workspace_size);
    void **inputs = allocate(about->input_count * sizeof *inputs);
    void **outputs = allocate(about->output_count * sizeof *outputs);
    for (int i = 0; i < about->input_count; i++) {
        const tensorkiln_tensor *input = about->inputs[i];
        size_t size = count_elements(input, NAME_context_input_shape(context, i)) * input->element_size;
        inputs[i] = allocate(size);
        if (i < file_count) read_file(files[i], inputs[i], size);
    }
    for (int i = 0; i < about->output_count; i++) {
        const tensorkiln_tensor *output = about->outputs[i];
        outputs[i] = allocate(count_elements(output, NAME_context_output_shape(context, i)) * output->element_size);
    }
    for (int i = 0; i < about->state_count; i++) {
        release(outputs[about->states[i]->output]);
        outputs[about->states[i]->output] = inputs[about->states[i]->input];
    }

    /* Run: as often as you like for one prepare. */
    tensorkiln_status status =
        NAME_context_run(context, (const void *const *)inputs, outputs, workspace, workspace_size);
    if (status != TENSORKILN_OK && status != TENSORKILN_NEEDS_CAPACITY) fail("run", NAME_context_message(context));
    for (int i = 0; i < about->output_count && status == TENSORKILN_OK; i++)
        print_tensor(about->outputs[i], NAME_context_output_shape(context, i), outputs[i]);

    for (int i = 0; i < about->state_count; i++) outputs[about->states[i]->output] = NULL;
    for (int i = 0; i < about->input_count; i++) release(inputs[i]);
    for (int i = 0; i < about->output_count; i++) release(outputs[i]);
    release(inputs);
    release(outputs);
    release(workspace);
    return status == TENSORKILN_OK;
}

int main(int argc, char **argv) {
    const tensorkiln_description *about = NAME_describe();
    if (argc - 1 > about->input_count) fail(argv[0], "more files than the model has inputs");

    tensorkiln_pool *pool = NULL;
    NAME_model *model;
    NAME_context *context;
#ifdef NAME_FREESTANDING
    open_in_own_memory(find_weights(argv[0]), &model, &context);
#else
#ifdef NAME_TENSORRT
    extern const tensorkiln_provider NAME_tensorrt; /* in NAME_tensorrt.cpp */
    check(NAME_set_provider(&NAME_tensorrt), "provider");
#endif
    check(NAME_pool_create(THREADS, &pool), "pool");
    char why[1024];
    tensorkiln_open_options options = {.pool = pool, .message = why, .message_size = sizeof why};
    if (NAME_model_open(find_weights(argv[0]), &options, &model) != TENSORKILN_OK) fail("open", why);
    check(NAME_context_create(model, pool, &context), "context");
#endif

    int64_t *dimensions = allocate(about->dimension_count * sizeof *dimensions);
    for (int i = 0; i < about->dimension_count; i++) dimensions[i] = about->dimensions[i]->typical;
    /* Only a model whose sizes depend on its data ever asks for more room. */
    while (!run(context, dimensions, argc - 1, argv + 1))
        memcpy(dimensions, NAME_context_needed_dimensions(context), about->dimension_count * sizeof *dimensions);

    release(dimensions);
    NAME_context_destroy(context);
    NAME_model_close(model);
    NAME_pool_destroy(pool);
    return 0;
}
