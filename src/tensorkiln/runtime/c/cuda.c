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
/* Programmatic dependent launch starts a kernel while the one before it still runs. Only kernels that are compiled
 * for sm_90 or later wait for that one's results, and drivers capture such launches in graphs from CUDA 12.3. */
enum { TK_FIRST_OVERLAPPING_ARCHITECTURE = 90, TK_FIRST_OVERLAPPING_DRIVER = 12030 };

struct tk_device {
    TK_CUDA_FUNCTIONS(TK_FIELD_OF)
    tk_cuda_elapsed_time *cuEventElapsedTime;
    tk_cuda_launch_with_attributes *cuLaunchKernelEx; /* NULL unless kernels may overlap */
    struct CUctx_st *context;
    bool holds_primary_context;
    int number, driver_version;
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
    int count = 0, oldest = NAME_device_plan.codes->oldest_driver;
    TK_CALL(cuInit, 0);
    TK_CALL(cuDriverGetVersion, &device->driver_version);
    bool is_too_old = device->driver_version < 1000 * oldest;
    if (is_too_old && tk_fail(calls, TENSORKILN_NO_DRIVER, "the driver is older than CUDA "))
        tk_say_number(calls, oldest), tk_say(calls, ", whose NVRTC compiled the kernels");
    if (calls->status == TENSORKILN_OK && (device->context = options->device_context)) return;
    TK_CALL(cuDeviceGetCount, &count);
    if (options->device < 0 || options->device >= count) tk_refuse_device_number(calls, "CUDA", options->device, count);
    TK_CALL(cuDeviceGet, &device->number, options->device);
    /* The one that the CUDA runtime uses, and so PyTorch: their pointers and streams work in it. */
    TK_CALL(cuDevicePrimaryCtxRetain, &device->context, device->number);
    device->holds_primary_context = calls->status == TENSORKILN_OK;
}

static int tk_attribute(tk_calls *calls, unsigned attribute) {
    int value = 0;
    TK_CALL(cuDeviceGetAttribute, &value, attribute, calls->device->number);
    return value;
}

/* The first from `code` on that the GPU can run, or NULL. Machine code serves only its own major number. */
static const tk_code *tk_find_code(const tk_code *code, int architecture) {
    for (; code < NAME_device_plan.codes + NAME_device_plan.code_count; code++)
        if (code->architecture <= architecture && (code->is_text || code->architecture / 10 == architecture / 10))
            return code;
    return NULL;
}

static void tk_check_device(tk_calls *calls, int architecture) {
    const char *name = calls->device->name;
    if (!tk_find_code(NAME_device_plan.codes, architecture) && tk_fail(calls, TENSORKILN_NO_DEVICE, name)) {
        tk_say(calls, " is too old: the kernels need sm_");
        tk_say_number(calls, NAME_device_plan.codes[NAME_device_plan.code_count - 1].architecture);
        tk_say(calls, ", and it is sm_"), tk_say_number(calls, architecture);
    }
    int offered = tk_attribute(calls, TK_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    for (int32_t i = 0; i < NAME_device_plan.kernel_count; i++) {
        int32_t needed = NAME_device_plan.kernels[i].shared_bytes;
        if (needed <= offered || !tk_fail(calls, TENSORKILN_NO_DEVICE, name)) continue;
        tk_say(calls, " gives a block "), tk_say_number(calls, offered);
        tk_say(calls, " bytes of shared memory, and a kernel needs "), tk_say_number(calls, needed);
        tk_say(calls, ": compile for cuda, or for cuda:sm_"), tk_say_number(calls, architecture);
    }
}

/* Gives the architecture that they were compiled for. */
static int tk_load_kernels(tk_calls *calls, tk_device *device) {
    TK_CALL(cuCtxGetDevice, &device->number);
    TK_CALL(cuDeviceGetName, device->name, sizeof device->name - 1, device->number);
    int architecture = 10 * tk_attribute(calls, TK_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    architecture += tk_attribute(calls, TK_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    tk_check_device(calls, architecture);
    const tk_code *code = tk_find_code(NAME_device_plan.codes, architecture);
    for (int32_t i = 0; i < NAME_device_plan.kernel_count && calls->status == TENSORKILN_OK;) {
        unsigned error = device->cuModuleLoadData(&device->modules[i], code->images[i]);
        /* An embedded GPU may refuse the machine code of its own generation. That code's PTX comes later. */
        if (error == TK_CUDA_ERROR_NO_BINARY_FOR_GPU && !code->is_text) code = tk_find_code(code + 1, architecture);
        else tk_check(calls, "cuModuleLoadData", error), i++;
    }
    return calls->status == TENSORKILN_OK ? code->architecture : 0;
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
    bool kernels_wait = tk_load_kernels(calls, device) >= TK_FIRST_OVERLAPPING_ARCHITECTURE;
    if (kernels_wait && device->driver_version >= TK_FIRST_OVERLAPPING_DRIVER && !TK_IS_TIMED)
        tk_find_function(calls, library, "cuLaunchKernelEx", &device->cuLaunchKernelEx);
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

static void tk_buffer_clear(tk_calls *calls, tk_stream stream, tk_buffer buffer, size_t size) {
    TK_CALL(cuMemsetD8Async, tk_address_of(buffer), 0, size, stream);
}

static void tk_buffer_write(tk_calls *calls, tk_stream stream, tk_place to, const void *host, size_t size) {
    TK_CALL(cuMemcpyHtoDAsync, tk_address_of(to.buffer) + to.offset, host, size, stream);
}

static void tk_buffer_read(tk_calls *calls, tk_stream stream, tk_place from, void *host, size_t size) {
    TK_CALL(cuMemcpyDtoHAsync, host, tk_address_of(from.buffer) + from.offset, size, stream);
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
    if (NAME_device_plan.subgraph_count && !tk_is_aligned(buffer, TK_PROVIDERS_ALIGNMENT))
        return "an input or output is not aligned to 256 bytes, as a provider needs";
    return tk_is_aligned(buffer, 16) ? NULL : "an input or output is not aligned to 16 bytes";
}

static void *tk_host_memory_create(tk_calls *calls, size_t size) {
    void *memory = NULL;
    TK_CALL(cuMemHostAlloc, &memory, size, 0);
    return memory;
}

static void tk_host_memory_destroy(const tk_device *device, void *memory) {
    if (memory) device->cuMemFreeHost(memory);
}

static void tk_port_create(tk_calls *calls, tk_stream stream, tk_port *port) {
    (void)stream;
    port->buffer = tk_buffer_create(calls, port->room);
    port->host = tk_host_memory_create(calls, port->room);
}

static void tk_port_destroy(const tk_device *device, tk_stream stream, tk_port *port) {
    (void)stream;
    tk_buffer_destroy(device, port->buffer);
    tk_host_memory_destroy(device, port->host);
}

static void tk_port_send(tk_calls *calls, tk_stream stream, tk_port *port, size_t size) {
    if (size) tk_buffer_write(calls, stream, (tk_place){port->buffer, 0}, port->host, size);
}

static void tk_port_fetch(tk_calls *calls, tk_stream stream, tk_port *port, size_t size) {
    if (size) tk_buffer_read(calls, stream, (tk_place){port->buffer, 0}, port->host, size);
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
    const tk_device_kernel *facts = &NAME_device_plan.kernels[kernel];
    TK_CALL(cuModuleGetFunction, &function, calls->device->modules[kernel], facts->symbol);
    if (facts->shared_bytes) /* A block gets more than 48 KiB only by asking. */
        TK_CALL(cuFuncSetAttribute, function, TK_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, facts->shared_bytes);
    return function;
}

/* A function belongs to its module. */
static void tk_function_destroy(const tk_device *device, tk_function function) { (void)device, (void)function; }

static void tk_function_bind(tk_calls *calls, const tk_launch *launch) {
    (void)calls;
    for (int32_t i = 0; i < launch->argument_count; i++) launch->addresses[i] = &launch->arguments[i];
}

/* A capture takes an ordinary record for a mere dependency, which has no time. */
static void tk_record_time(tk_calls *calls, tk_stream stream, tk_event event) {
    if (calls->is_capturing) TK_CALL(cuEventRecordWithFlags, event, stream, TK_CU_EVENT_RECORD_EXTERNAL);
    else TK_CALL(cuEventRecord, event, stream);
}

static void tk_function_launch(tk_calls *calls, tk_stream stream, tk_launch *launch) {
    unsigned blocks = (unsigned)launch->blocks, threads = (unsigned)launch->threads;
    unsigned shared = (unsigned)launch->shared_bytes;
    if (TK_IS_TIMED) tk_record_time(calls, stream, launch->start);
    if (launch->follows_kernel && calls->device->cuLaunchKernelEx) {
        tk_cuda_attribute overlaps = {TK_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
        tk_cuda_launch config = {blocks, 1, 1, threads, 1, 1, shared, stream, &overlaps, 1};
        TK_CALL(cuLaunchKernelEx, (const struct CUlaunchConfig_st *)&config, launch->function, launch->addresses, NULL);
    } else {
        TK_CALL(cuLaunchKernel, launch->function, blocks, 1, 1, threads, 1, 1, shared, stream, launch->addresses, NULL);
    }
    if (TK_IS_TIMED) tk_record_time(calls, stream, launch->end);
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
    return calls->is_capturing = calls->status == TENSORKILN_OK;
}

static tk_graph tk_graph_end(tk_calls *calls, tk_stream stream) {
    struct CUgraph_st *captured = NULL;
    struct CUgraphExec_st *graph = NULL;
    calls->is_capturing = false;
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
