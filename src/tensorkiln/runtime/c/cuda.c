/* The runtime of a library for CUDA: driver.h by NVIDIA's driver API. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cuda_api.h"
#include "device_library.c"

#define TK_CONSTANT_OF(name, value) TK_##name = value,
#define TK_FIELD_OF(name, symbol, parameters) unsigned(*name) parameters;
#define TK_FIND(name, symbol, parameters) tk_find_function(calls, library, #symbol, &device->name);

enum { TK_CUDA_CONSTANTS(TK_CONSTANT_OF) };
/* The kernels are made by NVRTC 12. */
enum { TK_OLDEST_DRIVER = 12000 };

struct tk_device {
    TK_CUDA_FUNCTIONS(TK_FIELD_OF)
    tk_cuda_elapsed_time *cuEventElapsedTime;
    struct CUctx_st *context;
    bool holds_primary_context;
    int number;
    char name[256];
    struct CUmod_st *modules[]; /* one for each kernel */
};

static void tk_check(tk_calls *calls, const char *function, unsigned error) {
    tensorkiln_status status = error == TK_CUDA_ERROR_OUT_OF_MEMORY              ? TENSORKILN_NO_RESOURCES
                               : error == TK_CUDA_ERROR_NO_DEVICE                ? TENSORKILN_NO_DEVICE
                               : error == TK_CUDA_ERROR_STUB_LIBRARY             ? TENSORKILN_NO_DRIVER
                               : error == TK_CUDA_ERROR_UNSUPPORTED_PTX_VERSION  ? TENSORKILN_NO_DRIVER
                                                                                 : TENSORKILN_DEVICE_FAILED;
    if (!error || !tk_fail(calls, status, function)) return;
    const char *meaning = NULL;
    tk_say(calls, " failed with CUDA error "), tk_say_number(calls, error);
    if (calls->device->cuGetErrorString(error, &meaning) == 0) tk_say(calls, ": "), tk_say(calls, meaning);
}

#define TK_CALL_ANYWAY(function, ...) tk_check(calls, #function, calls->device->function(__VA_ARGS__))
#define TK_CALL(function, ...) (calls->status == TENSORKILN_OK ? TK_CALL_ANYWAY(function, __VA_ARGS__) : (void)0)

static tk_cuda_address tk_address_of(tk_buffer buffer) { return (uintptr_t)buffer; }

static void tk_choose_context(tk_calls *calls, tk_device *device, const tensorkiln_open_options *options) {
    int version = 0, count = 0;
    TK_CALL(cuInit, 0);
    TK_CALL(cuDriverGetVersion, &version);
    if (version < TK_OLDEST_DRIVER) tk_fail(calls, TENSORKILN_NO_DRIVER, "the driver is older than CUDA 12");
    if (calls->status == TENSORKILN_OK && (device->context = options->device_context)) return;
    TK_CALL(cuDeviceGetCount, &count);
    if (options->device < 0 || options->device >= count) tk_refuse_device_number(calls, "CUDA", options->device, count);
    TK_CALL(cuDeviceGet, &device->number, options->device);
    /* The one that the CUDA runtime uses, and so PyTorch: their pointers and streams work in it. */
    TK_CALL(cuDevicePrimaryCtxRetain, &device->context, device->number);
    device->holds_primary_context = calls->status == TENSORKILN_OK;
}

static void tk_load_kernels(tk_calls *calls, tk_device *device) {
    int major = 0;
    TK_CALL(cuCtxGetDevice, &device->number);
    TK_CALL(cuDeviceGetName, device->name, sizeof device->name - 1, device->number);
    TK_CALL(cuDeviceGetAttribute, &major, TK_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device->number);
    const tk_code *code = NAME_device_plan.codes;
    if (10 * major < code->architecture && tk_fail(calls, TENSORKILN_NO_DEVICE, device->name))
        tk_say(calls, " is too old: the kernels need sm_"), tk_say_number(calls, code->architecture);
    for (int32_t i = 0; i < NAME_device_plan.kernel_count && calls->status == TENSORKILN_OK; i++) {
        /* An embedded GPU may refuse the machine code of its own generation. The PTX at the end serves all. */
        unsigned error;
        for (;; code++) {
            if (code->architecture && code->architecture != 10 * major) continue;
            error = device->cuModuleLoadData(&device->modules[i], code->images[i]);
            if (error != TK_CUDA_ERROR_NO_BINARY_FOR_GPU || !code->architecture) break;
        }
        tk_check(calls, "cuModuleLoadData", error);
    }
}

static tk_device *tk_device_open(tk_calls *calls, const tensorkiln_open_options *options) {
#ifdef _WIN32
    static const char *const files[] = {"nvcuda.dll", NULL};
#else
    static const char *const files[] = {"libcuda.so.1", NULL};
#endif
    void *library = tk_load_driver(calls, "CUDA", files);
    tk_device *device = library ? tk_allocate(sizeof *device + NAME_device_plan.kernel_count * sizeof(void *)) : NULL;
    if (!(calls->device = device)) return NULL;
    TK_CUDA_FUNCTIONS(TK_FIND)
    tk_find_function(calls, library, "cuEventElapsedTime", &device->cuEventElapsedTime);
    tk_choose_context(calls, device, options);
    if (!tk_enter(calls)) return device;
    tk_load_kernels(calls, device);
    tk_leave(device);
    return device;
}

static void tk_device_close(tk_device *device) {
    if (device->context && tk_enter(&(tk_calls){.device = device})) {
        for (int32_t i = 0; i < NAME_device_plan.kernel_count; i++)
            if (device->modules[i]) device->cuModuleUnload(device->modules[i]);
        tk_leave(device);
    }
    if (device->holds_primary_context) device->cuDevicePrimaryCtxRelease(device->number);
}

static const char *tk_device_name(const tk_device *device) { return device->name; }

static bool tk_enter(tk_calls *calls) {
    TK_CALL(cuCtxPushCurrent, calls->device->context);
    return calls->status == TENSORKILN_OK;
}

static void tk_leave(const tk_device *device) { device->cuCtxPopCurrent(&(struct CUctx_st *){NULL}); }

static tk_buffer tk_buffer_create(tk_calls *calls, size_t size) {
    tk_cuda_address address = 0;
    TK_CALL(cuMemAlloc, &address, size);
    return (tk_buffer)(uintptr_t)address;
}

static void tk_buffer_destroy(const tk_device *device, tk_buffer buffer) {
    if (buffer) device->cuMemFree(tk_address_of(buffer));
}

static void tk_buffer_fill(tk_calls *calls, tk_stream stream, tk_buffer buffer, const void *content, size_t size) {
    if (content) TK_CALL(cuMemcpyHtoDAsync, tk_address_of(buffer), content, size, stream);
    else TK_CALL(cuMemsetD8Async, tk_address_of(buffer), 0, size, stream);
}

static void tk_buffer_copy(tk_calls *calls, tk_stream stream, tk_place to, tk_place from, size_t size) {
    tk_cuda_address source = tk_address_of(from.buffer) + from.offset;
    TK_CALL(cuMemcpyDtoDAsync, tk_address_of(to.buffer) + to.offset, source, size, stream);
}

static void tk_buffer_write_rows(tk_calls *calls, tk_stream stream, tk_buffer buffer, const void *host, tk_rows rows) {
    tk_cuda_copy copy = {
        .srcXInBytes = rows.start, .srcMemoryType = TK_CU_MEMORYTYPE_HOST, .srcHost = host,
        .dstXInBytes = rows.start, .dstMemoryType = TK_CU_MEMORYTYPE_DEVICE, .dstDevice = tk_address_of(buffer),
        .srcPitch = rows.pitch, .dstPitch = rows.pitch, .WidthInBytes = rows.width, .Height = rows.count,
    };
    TK_CALL(cuMemcpy2DAsync, (const struct CUDA_MEMCPY2D_st *)&copy, stream);
}

static void tk_buffer_read_rows(tk_calls *calls, tk_stream stream, tk_buffer buffer, void *host, tk_rows rows) {
    tk_cuda_copy copy = {
        .srcXInBytes = rows.start, .srcMemoryType = TK_CU_MEMORYTYPE_DEVICE, .srcDevice = tk_address_of(buffer),
        .dstXInBytes = rows.start, .dstMemoryType = TK_CU_MEMORYTYPE_HOST, .dstHost = host,
        .srcPitch = rows.pitch, .dstPitch = rows.pitch, .WidthInBytes = rows.width, .Height = rows.count,
    };
    TK_CALL(cuMemcpy2DAsync, (const struct CUDA_MEMCPY2D_st *)&copy, stream);
}

static const char *tk_buffer_refusal(const tk_device *device, tk_buffer buffer, size_t size) {
    (void)device, (void)size;
    return tk_is_aligned(buffer, 16) ? NULL : "an input or output is not aligned to 16 bytes";
}

static void tk_port_create(tk_calls *calls, tk_stream stream, tk_port *port) {
    (void)stream;
    void *host = NULL;
    port->buffer = tk_buffer_create(calls, port->room);
    TK_CALL(cuMemHostAlloc, &host, port->room, 0);
    port->host = host;
}

static void tk_port_destroy(const tk_device *device, tk_stream stream, tk_port *port) {
    (void)stream;
    tk_buffer_destroy(device, port->buffer);
    if (port->host) device->cuMemFreeHost(port->host);
}

static void tk_port_send(tk_calls *calls, tk_stream stream, tk_port *port, size_t size) {
    if (size) TK_CALL(cuMemcpyHtoDAsync, tk_address_of(port->buffer), port->host, size, stream);
}

static void tk_port_fetch(tk_calls *calls, tk_stream stream, tk_port *port, size_t size) {
    if (size) TK_CALL(cuMemcpyDtoHAsync, port->host, tk_address_of(port->buffer), size, stream);
}

static tk_stream tk_stream_create(tk_calls *calls) {
    struct CUstream_st *stream = NULL;
    TK_CALL(cuStreamCreate, &stream, TK_CU_STREAM_NON_BLOCKING);
    return stream;
}

static void tk_stream_destroy(const tk_device *device, tk_stream stream) {
    if (stream) device->cuStreamDestroy(stream);
}

static void tk_stream_finish(tk_calls *calls, tk_stream stream) {
    if (stream) TK_CALL_ANYWAY(cuStreamSynchronize, stream);
}

static tk_event tk_event_create(tk_calls *calls, bool is_timed) {
    struct CUevent_st *event = NULL;
    TK_CALL(cuEventCreate, &event, is_timed ? TK_CU_EVENT_DEFAULT : TK_CU_EVENT_DISABLE_TIMING);
    return event;
}

static void tk_event_record(tk_calls *calls, tk_stream stream, tk_event *event) {
    TK_CALL(cuEventRecord, *event, stream);
}

static void tk_event_await(tk_calls *calls, tk_stream stream, tk_event event) {
    TK_CALL(cuStreamWaitEvent, stream, event, 0);
}

static void tk_event_destroy(const tk_device *device, tk_event event) {
    if (event) device->cuEventDestroy(event);
}

static tk_function tk_function_create(tk_calls *calls, int32_t kernel) {
    struct CUfunc_st *function = NULL;
    TK_CALL(cuModuleGetFunction, &function, calls->device->modules[kernel], NAME_device_plan.kernels[kernel].symbol);
    return function;
}

/* A function belongs to its module. */
static void tk_function_destroy(const tk_device *device, tk_function function) { (void)device, (void)function; }

static void tk_function_bind(tk_calls *calls, const tk_launch *launch) {
    (void)calls;
    for (int32_t i = 0; i < launch->argument_count; i++) launch->addresses[i] = &launch->arguments[i];
}

static void tk_function_launch(tk_calls *calls, tk_stream stream, tk_launch *launch) {
    if (TK_IS_TIMED) tk_event_record(calls, stream, &launch->start);
    unsigned blocks = (unsigned)launch->blocks, threads = (unsigned)launch->threads;
    TK_CALL(cuLaunchKernel, launch->function, blocks, 1, 1, threads, 1, 1, 0, stream, launch->addresses, NULL);
    if (TK_IS_TIMED) tk_event_record(calls, stream, &launch->end);
}

static void tk_function_times(tk_calls *calls, const tk_launch *earlier, const tk_launch *launch, int64_t times[2]) {
    float delay = 0, duration = 0; /* in milliseconds */
    TK_CALL(cuEventElapsedTime, &delay, earlier->start, launch->start);
    TK_CALL(cuEventElapsedTime, &duration, launch->start, launch->end);
    times[0] = (int64_t)(delay * 1e6);
    times[1] = times[0] + (int64_t)(duration * 1e6);
}

static bool tk_graph_begin(tk_calls *calls, tk_stream stream) {
    /* In the global mode, another thread's allocation would spoil the capture. */
    TK_CALL(cuStreamBeginCapture, stream, TK_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    return calls->status == TENSORKILN_OK;
}

static tk_graph tk_graph_end(tk_calls *calls, tk_stream stream) {
    struct CUgraph_st *captured = NULL;
    struct CUgraphExec_st *graph = NULL;
    TK_CALL_ANYWAY(cuStreamEndCapture, stream, &captured);
    TK_CALL(cuGraphInstantiate, &graph, captured, 0);
    if (captured) calls->device->cuGraphDestroy(captured);
    return graph;
}

static void tk_graph_launch(tk_calls *calls, tk_stream stream, tk_graph graph) {
    TK_CALL(cuGraphLaunch, graph, stream);
}

static void tk_graph_destroy(const tk_device *device, tk_graph graph) {
    if (graph) device->cuGraphExecDestroy(graph);
}
