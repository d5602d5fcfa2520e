/* Runs the model `net` once in static memory. It reads the files dimensions, in0, in1... and writes out0, out1...
 * firmware.c and hosted_main.c include it, and give it its files, and ROOM for sizes that the header lacks. */
#include "net.h"

#define CHECK(condition) ((condition) ? (void)0 : fail("failed: " #condition "\n"))

static void fail(const char *message);
static int transfer(const char *file, void *data, size_t size, int writes);

#ifdef net_INPUT_0_OFFSET
enum { ARENA_SIZE = net_ARENA_SIZE, SPARE_SIZE = 64 };
#elif defined(net_ARENA_SIZE)
enum { ARENA_SIZE = net_ARENA_SIZE, SPARE_SIZE = ROOM };
#else
enum { ARENA_SIZE = 2 * ROOM, SPARE_SIZE = ROOM };
#endif

static unsigned char model_block[net_MODEL_SIZE], context_block[net_CONTEXT_SIZE];
static _Alignas(TENSORKILN_ALIGNMENT) unsigned char arena[ARENA_SIZE], spare[SPARE_SIZE];

static size_t bytes(const tensorkiln_tensor *tensor, const int64_t *shape) {
    size_t size = (size_t)tensor->element_size;
    for (int axis = 0; axis < tensor->rank; axis++) size *= (size_t)shape[axis];
    return size;
}

/* In the arena, where offsets.h says that it has room. */
static void *place(int tensor, size_t size) {
    static const long offsets[net_INPUT_COUNT + net_OUTPUT_COUNT] = {
#include "offsets.h"
    };
    static size_t used;
    if (offsets[tensor] >= 0) return arena + offsets[tensor];
    void *start = spare + used;
    CHECK((used += (size + 7) / 8 * 8) <= SPARE_SIZE);
    return start;
}

static int transfer_tensor(int number, void *data, size_t size, int writes) {
    char input[] = "in00", output[] = "out00", *file = writes ? output : input, *digits = file + 2 + writes;
    if (number >= 10) *digits++ = (char)('0' + number / 10);
    digits[0] = (char)('0' + number % 10), digits[1] = '\0';
    return transfer(file, data, size, writes);
}

/* Gives the tier. */
static const char *run_once(void) {
    const tensorkiln_description *about = net_describe();
    int64_t dimensions[net_DIMENSION_COUNT + 1];
    net_model *model;
    net_context *context;
    size_t size;
    CHECK(about->derived_size == 0 && transfer("dimensions", dimensions, net_DIMENSION_COUNT * sizeof(int64_t), 0));
    CHECK(!net_model_open_in(model_block, sizeof model_block, NULL, 0, NULL, &model));
    CHECK(!net_context_create_in(context_block, sizeof context_block, model, NULL, &context));
    CHECK(!net_context_prepare(context, dimensions, &size) && size <= sizeof arena);

    void *inputs[net_INPUT_COUNT], *outputs[net_OUTPUT_COUNT];
    for (int i = 0; i < net_INPUT_COUNT; i++) {
        size = bytes(about->inputs[i], net_context_input_shape(context, i));
        CHECK(transfer_tensor(i, inputs[i] = place(i, size), size, 0));
    }
    for (int i = 0; i < net_OUTPUT_COUNT; i++)
        outputs[i] = place(net_INPUT_COUNT + i, bytes(about->outputs[i], net_context_output_shape(context, i)));
    CHECK(!net_context_run(context, (const void *const *)inputs, outputs, arena, sizeof arena));
    for (int i = 0; i < net_OUTPUT_COUNT; i++)
        CHECK(transfer_tensor(i, outputs[i], bytes(about->outputs[i], net_context_output_shape(context, i)), 1));
    return about->instruction_set;
}
