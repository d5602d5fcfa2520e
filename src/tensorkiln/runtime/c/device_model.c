/* Opening a model on a GPU: load the kernels, upload the weights, and compute the derived block there. */
#include "launch.h"
#include "open.c"
#include "setup.h"
#include "subgraphs.c"

static void tk_derive(tk_calls *calls, NAME_model *model, tk_stream stream) {
    const tk_plan *plan = model->plan;
    size_t size = plan->description.derived_size;
    int64_t *values = tk_allocate(plan->slot_count * sizeof *values + tk_launches_bytes(&plan->setup));
    if (!values) {
        tk_fail(calls, TENSORKILN_NO_RESOURCES, "");
        return;
    }
    tk_read_constant_slots(plan, values);
    tk_buffer_clear(calls, stream, model->device_derived = tk_buffer_create(calls, size), size);
    tk_buffers buffers = {.weights = model->device_weights, .derived = model->device_derived};
    tk_launch *launches = (tk_launch *)(values + plan->slot_count);
    tk_launches_create(calls, launches, &plan->setup, NAME_device_plan.setup_kernels);
    tk_launches_bind(calls, launches, &plan->setup, &buffers, values);
    for (int32_t i = 0; i < plan->setup.call_count; i++)
        if (launches[i].blocks > 0) tk_function_launch(calls, stream, &launches[i]);
    tk_stream_finish(calls, stream);
    tk_launches_destroy(model->device, launches, &plan->setup);
    tk_release(values);
}

static void tk_upload(tk_calls *calls, NAME_model *model) {
    size_t size = (size_t)NAME_device_plan.weights_size;
    tk_stream stream = tk_stream_create(calls);
    model->device_weights = tk_buffer_create(calls, size);
    tk_buffer_write(calls, stream, (tk_place){model->device_weights, 0}, model->weights, size);
    if (model->plan->description.derived_size > 0) tk_derive(calls, model, stream);
    tk_stream_finish(calls, stream);
    tk_stream_destroy(model->device, stream);
}

static tensorkiln_status tk_model_start(NAME_model *model, const tensorkiln_open_options *options) {
    tk_calls calls = {.message = options->message, .room = options->message ? options->message_size : 0};
    model->process = tk_process();
    tk_subgraphs_check(&calls, model);
    if (calls.status == TENSORKILN_OK) model->device = tk_device_open(&calls, options);
    if (!model->device) tk_fail(&calls, TENSORKILN_NO_RESOURCES, "");
    if (tk_enter(&calls)) {
        tk_upload(&calls, model);
        tk_subgraphs_open(&calls, model);
        tk_leave(model->device);
    }
    return calls.status;
}

size_t NAME_model_size(const tensorkiln_pool *pool) { return (void)pool, TK_SEPARATION + sizeof(NAME_model); }

static tensorkiln_status tk_model_start_in(NAME_model *model, const tensorkiln_pool *pool) {
    return (void)pool, tk_model_start(model, &(tensorkiln_open_options){0});
}

static void tk_model_stop(NAME_model *model) {
    tk_calls calls = {.device = model->device};
    /* A forked child has none of the driver's threads, so calling it could hang. */
    if (model->device && model->process == tk_process()) {
        if (model->device_weights && tk_enter(&calls)) {
            tk_subgraphs_close(model);
            tk_buffer_destroy(model->device, model->device_derived);
            tk_buffer_destroy(model->device, model->device_weights);
            tk_leave(model->device);
        }
        tk_device_close(model->device);
    }
    tk_release(model->subgraphs);
    tk_release(model->device);
}

void NAME_set_cache_folder(const char *folder) { tk_cache_folder = folder; }

const char *NAME_model_device_name(const NAME_model *model) { return model ? tk_device_name(model->device) : ""; }
