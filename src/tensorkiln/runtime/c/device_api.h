#include "api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Shared by every generated header for a GPU. ---- */
#ifndef TENSORKILN_PROVIDER_VERSION
#define TENSORKILN_PROVIDER_VERSION 1

/* How a provider's function ended. It starts as a failure, so that a function that is cut short counts as one. */
typedef struct tensorkiln_outcome {
    tensorkiln_status status;
    char message[512];
} tensorkiln_outcome;

/* Runs the subgraphs that --offload gave to one provider. Each function is called with the model's CUDA context
 * current. While a subgraph's results have no elements, it is neither prepared nor run. */
typedef struct tensorkiln_provider {
    int32_t version; /* TENSORKILN_PROVIDER_VERSION */
    const char *name;
    void *user;
    /* For each subgraph, when a model is opened. The code stays where it is until the model is closed. */
    void (*open)(void *user, const void *code, size_t size, void **subgraph, tensorkiln_outcome *outcome);
    void (*close)(void *subgraph);
    /* For each subgraph of each context. One thread uses an instance at a time. */
    void (*create)(void *subgraph, void **instance, tensorkiln_outcome *outcome);
    void (*destroy)(void *instance);
    /* Gets the sizes that the provider asked for when compiling, and says how much device memory a run needs. */
    void (*prepare)(void *instance, const int64_t *sizes, size_t *workspace_size, tensorkiln_outcome *outcome);
    /* Puts a run in the stream. The buffers are its operands and then its results. All the addresses are on the device,
     * and multiples of 256. The workspace is never NULL, and keeps no content between runs. */
    void (*run)(void *instance, void *const *buffers, void *workspace, void *stream, tensorkiln_outcome *outcome);
} tensorkiln_provider;

#endif

/* ---- This library runs on a GPU. It uses no workspace: prepare gets its own memory instead. A pool serves only the
 * kernels that stay on the CPU. ---- */

/* Before a model with subgraphs is opened, give it their provider, which must outlive it. */
tensorkiln_status NAME_set_provider(const tensorkiln_provider *provider);

/* Lets OpenCL keep the program that its driver builds in this folder, so that later openings skip the build. The folder
 * must exist, and only those whom you trust to run code may write to it. The library keeps the pointer, and reads it
 * whenever a model opens. NULL, the default, keeps nothing. CUDA ignores it, since its driver has a cache. */
void NAME_set_cache_folder(const char *folder);

/* As its driver gives it. Valid until the model is closed. */
const char *NAME_model_device_name(const NAME_model *model);

/* The context's own host memory for a tensor: pinned for CUDA, and mapped for OpenCL. Passing it to run as that tensor
 * saves a copy. Every prepare and run may move it, so ask again after each. NULL if the context is not prepared, and
 * for a state that grows. */
void *NAME_context_input_buffer(NAME_context *context, int32_t index);
void *NAME_context_output_buffer(NAME_context *context, int32_t index);

/* A run sends the filled part of each growing state to the device, and fetches what it appends. While `is_trusted` is
 * not 0, you promise that a buffer at the address of the last run's holds what that run left. It is then not sent. */
void NAME_context_trust_states(NAME_context *context, int32_t is_trusted);

/* Starts a run on tensors that are on the device, and does not wait for it. The run follows the work that is in
 * `stream`, and what is put there later follows the run. The rules on overlapping are those of NAME_context_run.
 * If the CPU has a part in the model, the call returns only when that part is done.
 * CUDA:   device pointers, aligned to 16 bytes, or 256 with a provider, and a CUstream or cudaStream_t, where NULL is
 *         the default stream.
 * OpenCL: cl_mem buffers and a cl_command_queue, of the context that the model was opened with. */
tensorkiln_status NAME_context_enqueue(NAME_context *context, const void *const *inputs, void *const *outputs,
                                       void *stream);
/* Waits for the enqueued runs. Returns TENSORKILN_RUN_FAILED if a check on the last one's data failed. */
tensorkiln_status NAME_context_finish(NAME_context *context);

#ifdef __cplusplus
}
#endif
