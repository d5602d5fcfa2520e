#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Shared by every generated header, so that several models fit in one program. ---- */
#ifndef TENSORKILN_API_VERSION
#define TENSORKILN_API_VERSION 1

/* Weights, the derived block and workspaces start on a multiple of this many bytes.
 * Inputs and outputs need only the alignment of their element type. */
#define TENSORKILN_ALIGNMENT 64

/* Later versions may add codes: treat anything but TENSORKILN_OK as a failure. */
typedef int32_t tensorkiln_status;
enum {
    TENSORKILN_OK = 0,
    TENSORKILN_BAD_ARGUMENT = 1,
    TENSORKILN_NO_RESOURCES = 2,
    TENSORKILN_UNREADABLE_FILE = 3,
    TENSORKILN_DAMAGED_WEIGHTS = 4,
    TENSORKILN_WRONG_WEIGHTS = 5,
    TENSORKILN_UNSUPPORTED_CPU = 6,
    TENSORKILN_BAD_DIMENSIONS = 7,
    TENSORKILN_RUN_FAILED = 8,
    TENSORKILN_NEEDS_CAPACITY = 9,
    TENSORKILN_CANCELLED = 10,
    TENSORKILN_NO_DRIVER = 11,
    TENSORKILN_NO_DEVICE = 12,
    TENSORKILN_DEVICE_FAILED = 13
};

/* Numbered as in ONNX. A boolean is a byte that holds 0 or 1. A type of fewer than 8 bits is not packed:
   each element is the low bits of a byte. */
typedef int32_t tensorkiln_dtype;
enum {
    TENSORKILN_FLOAT32 = 1,
    TENSORKILN_UINT8 = 2,
    TENSORKILN_INT8 = 3,
    TENSORKILN_UINT16 = 4,
    TENSORKILN_INT16 = 5,
    TENSORKILN_INT32 = 6,
    TENSORKILN_INT64 = 7,
    TENSORKILN_BOOL = 9,
    TENSORKILN_FLOAT16 = 10,
    TENSORKILN_FLOAT64 = 11,
    TENSORKILN_UINT32 = 12,
    TENSORKILN_UINT64 = 13,
    TENSORKILN_BFLOAT16 = 16,
    TENSORKILN_FLOAT8_E4M3FN = 17,
    TENSORKILN_FLOAT8_E4M3FNUZ = 18,
    TENSORKILN_FLOAT8_E5M2 = 19,
    TENSORKILN_FLOAT8_E5M2FNUZ = 20,
    TENSORKILN_UINT4 = 21,
    TENSORKILN_INT4 = 22,
    TENSORKILN_FLOAT4_E2M1FN = 23,
    TENSORKILN_FLOAT8_E8M0FNU = 24,
    TENSORKILN_UINT2 = 25,
    TENSORKILN_INT2 = 26,
    TENSORKILN_FLOAT6_E2M3FN = 27,
    TENSORKILN_FLOAT6_E3M2FN = 28
};

/* The next four structs belong to the library, and later versions may add fields at their ends. */

/* A size that is chosen at run time. */
typedef struct tensorkiln_dimension {
    const char *name;
    int64_t min, max, typical;
    int32_t is_capacity; /* not the size of an input, but a bound on a size that depends on the data */
} tensorkiln_dimension;

/* An input or an output: a dense array in row-major order. */
typedef struct tensorkiln_tensor {
    const char *name;
    tensorkiln_dtype dtype;
    int32_t element_size;
    int32_t rank;
    const int64_t *shape;       /* -1 where the size depends on the dimensions */
    const char *const *symbols; /* there, an input's dimension name or an output's formula; elsewhere NULL */
} tensorkiln_tensor;

/* An input, and the output that takes its place in the next run. Give both the same buffer. */
typedef struct tensorkiln_state {
    int32_t input, output;
    /* All -1, unless the state grows along an axis. Both tensors then have the dimension `room` as that axis's size.
     * The dimension `length` says how many positions are filled, and a run appends to those and moves nothing. */
    int32_t axis, length, room;
} tensorkiln_state;

typedef struct tensorkiln_description {
    int32_t api_version;
    int32_t dimension_count, input_count, output_count;
    const tensorkiln_dimension *const *dimensions;
    const tensorkiln_tensor *const *inputs;
    const tensorkiln_tensor *const *outputs;
    size_t derived_size;         /* bytes that opening the model computes from its weights */
    const char *instruction_set; /* the tier that this CPU gets, or the lowest if it has none; or opencl or cuda */
    int32_t state_count;
    const tensorkiln_state *const *states;
} tensorkiln_description;

typedef void tensorkiln_work(void *argument, int32_t index);

/* Threads. Take the built-in pool of any model, or fill this in to use your own.
 * parallel_for calls work(argument, i) once for each i in [0, count), where count <= threads, and returns when all
 * those calls have returned. It may make them in any order and on any threads, even one after another. */
typedef struct tensorkiln_pool {
    int32_t threads;
    void (*parallel_for)(void *user, tensorkiln_work *work, void *argument, int32_t count);
    void *user;
} tensorkiln_pool;

/* All zeros, like a NULL pointer to it, gives the defaults. */
typedef struct tensorkiln_open_options {
    const tensorkiln_pool *pool; /* used only while opening */
    void *derived;               /* where to keep the derived block until the model is closed; NULL allocates it */
    size_t derived_size;
    char *message; /* room for why opening failed, in more detail than its status; may be NULL */
    size_t message_size;
    /* Only for a library that runs on a GPU, which in turn ignores the first three. */
    int32_t device;       /* which one, from 0 */
    void *device_context; /* a CUcontext or cl_context to work in; NULL takes CUDA's primary one, or makes one */
} tensorkiln_open_options;

#endif

/* ---- This model. No function aborts, prints or reads the environment. ---- */

/* The weights. A model is read-only, and any number of threads may share it. */
typedef struct NAME_model NAME_model;
/* One caller's dimensions. Use it from one thread at a time; different contexts run concurrently. */
typedef struct NAME_context NAME_context;

const tensorkiln_description *NAME_describe(void);
const char *NAME_status_message(tensorkiln_status status);

/* Starts threads - 1 workers; the thread that calls run is the last one. They sleep between runs.
 * While the pool is busy, and in a forked child, a caller does its work alone.
 * A freestanding library, and one for WebAssembly, start no workers. */
tensorkiln_status NAME_pool_create(int32_t threads, tensorkiln_pool **pool);
/* Joins the workers of a pool that NAME_pool_create made. Destroy its contexts first. */
void NAME_pool_destroy(tensorkiln_pool *pool);

/* Maps NAME.weights. If the library embeds its weights, NULL means those, here and in the other ways to open. */
tensorkiln_status NAME_model_open(const char *path, const tensorkiln_open_options *options, NAME_model **model);
/* Uses the whole content of NAME.weights in place. The memory must outlive the model. */
tensorkiln_status NAME_model_open_memory(const void *weights, size_t size, const tensorkiln_open_options *options,
                                         NAME_model **model);
/* Destroy the model's contexts first. */
void NAME_model_close(NAME_model *model);

/* With a NULL pool, runs use the calling thread alone. */
tensorkiln_status NAME_context_create(const NAME_model *model, const tensorkiln_pool *pool, NAME_context **context);
void NAME_context_destroy(NAME_context *context);

/* The same in the caller's memory, which is the only way in a freestanding library. A block needs no alignment and no
 * content, and must outlive its handle. A model's holds the derived block too. */
size_t NAME_model_size(const tensorkiln_pool *pool);
tensorkiln_status NAME_model_open_in(void *block, size_t block_size, const void *weights, size_t size,
                                     const tensorkiln_pool *pool, NAME_model **model);
size_t NAME_context_size(const NAME_model *model, const tensorkiln_pool *pool);
tensorkiln_status NAME_context_create_in(void *block, size_t block_size, const NAME_model *model,
                                         const tensorkiln_pool *pool, NAME_context **context);

/* Checks the dimensions, given in the order of the description (NULL if there are none), and works out the shapes
 * and the workspace size. They hold for every run until the next prepare. Allocates nothing. */
tensorkiln_status NAME_context_prepare(NAME_context *context, const int64_t *dimensions, size_t *workspace_size);
/* A tensor's sizes, or NULL if the context is not prepared or has no such tensor. Where an output's sizes depend on
 * the data, they are the most to make room for after prepare, and the true ones after a successful run. */
const int64_t *NAME_context_input_shape(const NAME_context *context, int32_t index);
const int64_t *NAME_context_output_shape(const NAME_context *context, int32_t index);
/* How many positions of a growing state a run leaves filled, or -1 as above. */
int64_t NAME_context_state_length(const NAME_context *context, int32_t index);

/* Allocates nothing. Outputs and the workspace must not overlap each other or the inputs, but for state pairs.
 * An empty tensor may be NULL. The workspace needs no content and keeps none between runs. */
tensorkiln_status NAME_context_run(NAME_context *context, const void *const *inputs, void *const *outputs,
                                   void *workspace, size_t workspace_size);
/* After TENSORKILN_NEEDS_CAPACITY: the dimensions, with that capacity raised. Prepare with them and run again. */
const int64_t *NAME_context_needed_dimensions(const NAME_context *context);
/* Makes the run in progress, if there is one, return TENSORKILN_CANCELLED. Safe in any thread or signal handler. */
void NAME_context_cancel(NAME_context *context);
/* For hosts that must be asked: while a run is in a loop, its own thread calls should_stop about 50 times a second,
 * as it does before each offloaded subgraph. A result other than 0 cancels it. NULL removes the function. */
void NAME_context_poll(NAME_context *context, int32_t (*should_stop)(void *user), void *user);
/* Why the last prepare or run failed, in more detail than its status. Valid until the context is used again. */
const char *NAME_context_message(const NAME_context *context);

#ifdef __cplusplus
}
#endif
