#include "api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- This library runs on a GPU. It uses no pool and no workspace: prepare gets the device's memory instead. ---- */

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
 * CUDA:   device pointers, aligned to 16 bytes, and a CUstream or cudaStream_t, where NULL is the default stream.
 * OpenCL: cl_mem buffers and a cl_command_queue, of the context that the model was opened with. */
tensorkiln_status NAME_context_enqueue(NAME_context *context, const void *const *inputs, void *const *outputs,
                                       void *stream);
/* Waits for the enqueued runs. Returns TENSORKILN_RUN_FAILED if a check on the last one's data failed. */
tensorkiln_status NAME_context_finish(NAME_context *context);

#ifdef __cplusplus
}
#endif
