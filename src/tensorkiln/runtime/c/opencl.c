/* The runtime of a library for OpenCL: driver.h by OpenCL 1.2. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "device_library.c"
#include "opencl_api.h"
#include "program_cache.h"

#define TK_CONSTANT_OF(name, value) TK_##name = value,
#define TK_FIELD_OF(result, name, parameters) result(*name) parameters;
#define TK_FIND(result, name, parameters)                                                                              \
    tk_set_function(calls, load ? load(#name) : tk_look_up(library, #name), #name, &device->name);

enum { TK_CL_CONSTANTS(TK_CONSTANT_OF) };
enum { TK_MOST_DEVICES = 64 };

static const char *const tk_driver_files[] = {
#if defined(_WIN32)
    "OpenCL.dll",
#elif defined(__APPLE__)
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
#elif defined(__ANDROID__) /* An app may load only the bare name. A program in the shell needs the paths. */
    "libOpenCL.so", "libOpenCL-pixel.so", "/vendor/lib64/libOpenCL.so", "/system/vendor/lib64/libOpenCL.so",
    "/vendor/lib64/libOpenCL-pixel.so", "/vendor/lib64/egl/libGLES_mali.so",
#else
    "libOpenCL.so.1", "libOpenCL.so",
#endif
    NULL,
};

struct tk_device {
    TK_CL_FUNCTIONS(TK_FIELD_OF)
    tk_cl_device id;
    tk_cl_context context;
    tk_cl_program program;
    char name[256];
};

static void tk_check(tk_calls *calls, const char *function, int32_t error) {
    bool lacks_memory = error == TK_CL_MEM_OBJECT_ALLOCATION_FAILURE || error == TK_CL_OUT_OF_HOST_MEMORY ||
                        error == TK_CL_INVALID_BUFFER_SIZE;
    if (!error || !tk_fail(calls, lacks_memory ? TENSORKILN_NO_RESOURCES : TENSORKILN_DEVICE_FAILED, function)) return;
    tk_say(calls, " failed with OpenCL error "), tk_say_number(calls, error);
    if (lacks_memory) tk_say(calls, ": out of memory");
}

#define TK_CALL_ANYWAY(function, ...) tk_check(calls, #function, calls->device->function(__VA_ARGS__))
#define TK_CALL(function, ...) (calls->status == TENSORKILN_OK ? TK_CALL_ANYWAY(function, __VA_ARGS__) : (void)0)
/* For the functions that return what they make, and give their error by the last argument. */
#define TK_MAKE(made, function, ...)                                                                                   \
    do {                                                                                                               \
        int32_t error = 0;                                                                                             \
        made = calls->status == TENSORKILN_OK ? calls->device->function(__VA_ARGS__, &error) : NULL;                   \
        tk_check(calls, #function, error);                                                                             \
    } while (0)

/* The driver of some Pixel phones must be switched on, and then hands out its functions itself. */
static void tk_find_functions(tk_calls *calls, tk_device *device, void *library) {
    void (*enable)(void) = NULL, *(*load)(const char *) = NULL;
    if (tk_look_up(library, "loadOpenCLPointer")) {
        tk_find_function(calls, library, "loadOpenCLPointer", &load);
        tk_find_function(calls, library, "enableOpenCL", &enable);
    }
    if (enable) enable();
    TK_CL_FUNCTIONS(TK_FIND)
}

/* Those of every platform, with the GPUs first. A platform that fails has none. */
static size_t tk_list_devices(const tk_device *device, tk_cl_device *ids) {
    static const uint64_t types[] = {TK_CL_DEVICE_TYPE_GPU, TK_CL_DEVICE_TYPE_ACCELERATOR, TK_CL_DEVICE_TYPE_CPU};
    tk_cl_platform platforms[TK_MOST_DEVICES];
    uint32_t platform_count = 0, count = 0;
    if (device->clGetPlatformIDs(TK_MOST_DEVICES, platforms, &platform_count)) return 0;
    for (size_t type = 0; type < sizeof types / sizeof *types; type++)
        for (uint32_t i = 0; i < platform_count && i < TK_MOST_DEVICES; i++) {
            uint32_t room = TK_MOST_DEVICES - count, found = 0;
            if (device->clGetDeviceIDs(platforms[i], types[type], room, ids + count, &found)) continue;
            count += found < room ? found : room;
        }
    return count;
}

static void tk_choose_context(tk_calls *calls, tk_device *device, const tensorkiln_open_options *options) {
    tk_cl_device ids[TK_MOST_DEVICES];
    tk_cl_context given = options->device_context;
    size_t bytes = 0;
    if (given) TK_CALL(clGetContextInfo, given, TK_CL_CONTEXT_DEVICES, sizeof ids, ids, &bytes);
    int64_t count = (int64_t)(given ? bytes / sizeof *ids : tk_list_devices(device, ids));
    if (options->device < 0 || options->device >= count)
        tk_refuse_device_number(calls, "OpenCL", options->device, count);
    if (calls->status != TENSORKILN_OK) return;
    device->id = ids[options->device];
    if (given) {
        device->clRetainContext(device->context = given);
        return;
    }
    intptr_t properties[] = {TK_CL_CONTEXT_PLATFORM, 0, 0};
    TK_CALL(clGetDeviceInfo, device->id, TK_CL_DEVICE_PLATFORM, sizeof *properties, &properties[1], NULL);
    TK_MAKE(device->context, clCreateContext, properties, 1, &device->id, NULL, NULL);
}

static void tk_say_build_log(tk_calls *calls, const tk_device *device) {
    size_t size = 0;
    device->clGetProgramBuildInfo(device->program, device->id, TK_CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = tk_allocate(size + 1);
    if (!log) return;
    device->clGetProgramBuildInfo(device->program, device->id, TK_CL_PROGRAM_BUILD_LOG, size, log, NULL);
    tk_say(calls, " on "), tk_say(calls, device->name), tk_say(calls, ":\n"), tk_say(calls, log);
    tk_release(log);
}

/* A small GPU allows a kernel fewer threads the more registers it needs. */
static void tk_check_block_size(tk_calls *calls, const tk_device *device, int32_t number) {
    const tk_device_kernel *kernel = &NAME_device_plan.kernels[number];
    tk_function function = tk_function_create(calls, number);
    size_t most = 0;
    TK_CALL(clGetKernelWorkGroupInfo, function, device->id, TK_CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL);
    tk_function_destroy(device, function);
    if (most >= (size_t)kernel->threads || !tk_fail(calls, TENSORKILN_NO_DEVICE, device->name)) return;
    tk_say(calls, " allows work-groups of "), tk_say_number(calls, (int64_t)most), tk_say(calls, " in ");
    tk_say(calls, kernel->symbol), tk_say(calls, ", which needs "), tk_say_number(calls, kernel->threads);
}

/* Of a program that was made from source or from a binary. */
static void tk_build_kernels(tk_calls *calls, tk_device *device, const char *flags) {
    if (calls->status != TENSORKILN_OK) return;
    TK_CALL(clBuildProgram, device->program, 1, &device->id, flags, NULL, NULL);
    if (calls->status != TENSORKILN_OK) tk_say_build_log(calls, device);
    for (int32_t i = 0; i < NAME_device_plan.kernel_count; i++) tk_check_block_size(calls, device, i);
}

/* Not for a CPU: PoCL has a cache of its own, and to hand out a binary it compiles every kernel once more. */
static bool tk_is_worth_caching(tk_calls *calls, const tk_device *device) {
    uint64_t type = 0;
    TK_CALL(clGetDeviceInfo, device->id, TK_CL_DEVICE_TYPE, sizeof type, &type, NULL);
    return calls->status == TENSORKILN_OK && !(type & TK_CL_DEVICE_TYPE_CPU);
}

/* A hash of all that a built program depends on. */
static uint64_t tk_program_key(const tk_device *device, const char *source, const char *flags) {
    static const uint32_t queries[] = {TK_CL_DEVICE_NAME, TK_CL_DEVICE_VERSION, TK_CL_DRIVER_VERSION};
    uint64_t key = tk_hash(tk_hash(TK_EMPTY_HASH, source, tk_text_bytes(source)), flags, tk_text_bytes(flags));
    for (size_t i = 0; i < sizeof queries / sizeof *queries; i++) {
        char answer[1024] = "";
        device->clGetDeviceInfo(device->id, queries[i], sizeof answer - 1, answer, NULL);
        key = tk_hash(key, answer, tk_text_bytes(answer));
    }
    return key;
}

/* False, with no program and no failure to report, if the cache has none that the driver accepts. */
static bool tk_restore_program(tk_device *device, uint64_t key, const char *flags) {
    tk_mapping file = tk_cache_get(tk_cache_folder, key);
    if (!file.address) return false;
    tk_calls attempt = {.device = device}, *calls = &attempt;
    const unsigned char *binary = ((const tk_cache_entry *)file.address)->program;
    size_t size = file.size - sizeof(tk_cache_entry);
    TK_MAKE(device->program, clCreateProgramWithBinary, device->context, 1, &device->id, &size, &binary, NULL);
    tk_build_kernels(calls, device, flags);
    tk_unmap_file(file);
    if (calls->status == TENSORKILN_OK) return true;
    if (device->program) device->clReleaseProgram(device->program);
    device->program = NULL;
    return false;
}

/* In a caller's context the program may have several devices, and a binary for each. */
static void tk_store_program(const tk_device *device, uint64_t key) {
    tk_calls attempt = {.device = device}, *calls = &attempt;
    tk_cl_device ids[TK_MOST_DEVICES] = {0};
    size_t sizes[TK_MOST_DEVICES] = {0}, bytes = 0, ours = 0;
    unsigned char *binaries[TK_MOST_DEVICES] = {0};
    TK_CALL(clGetProgramInfo, device->program, TK_CL_PROGRAM_DEVICES, sizeof ids, ids, &bytes);
    size_t count = bytes / sizeof *ids;
    TK_CALL(clGetProgramInfo, device->program, TK_CL_PROGRAM_BINARY_SIZES, count * sizeof *sizes, sizes, NULL);
    if (calls->status != TENSORKILN_OK) return;
    while (ours < count && ids[ours] != device->id) ours++;
    tk_cache_entry *entry = ours < count && sizes[ours] ? tk_allocate(sizeof *entry + sizes[ours]) : NULL;
    if (!entry) return;
    binaries[ours] = entry->program;
    TK_CALL(clGetProgramInfo, device->program, TK_CL_PROGRAM_BINARIES, count * sizeof *binaries, binaries, NULL);
    if (calls->status == TENSORKILN_OK) tk_cache_put(tk_cache_folder, key, entry, sizes[ours]);
    tk_release(entry);
}

/* prelude_ieee.h makes up for the arithmetic that the device lacks. */
static void tk_choose_flags(tk_calls *calls, const tk_device *device, char *flags, size_t room) {
    uint64_t arithmetic = 0;
    TK_CALL(clGetDeviceInfo, device->id, TK_CL_DEVICE_SINGLE_FP_CONFIG, sizeof arithmetic, &arithmetic, NULL);
    tk_calls text = {.message = flags, .room = room};
    tk_say(&text, "-cl-std=CL1.2 -w");
    if (arithmetic & TK_CL_FP_FMA) tk_say(&text, " -DTK_HAS_FMA");
    if (arithmetic & TK_CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)
        tk_say(&text, " -DTK_HAS_EXACT_DIVISION -cl-fp32-correctly-rounded-divide-sqrt");
}

static void tk_make_program(tk_calls *calls, tk_device *device) {
    const char *source = NAME_device_plan.codes->images[0];
    char flags[128];
    tk_choose_flags(calls, device, flags, sizeof flags);
    bool is_cached = tk_cache_folder && *tk_cache_folder && tk_is_worth_caching(calls, device);
    uint64_t key = is_cached ? tk_program_key(device, source, flags) : 0;
    if (is_cached && tk_restore_program(device, key, flags)) return;
    TK_MAKE(device->program, clCreateProgramWithSource, device->context, 1, &source, NULL);
    tk_build_kernels(calls, device, flags);
    if (is_cached && calls->status == TENSORKILN_OK) tk_store_program(device, key);
}

static tk_device *tk_device_open(tk_calls *calls, const tensorkiln_open_options *options) {
    void *library = tk_load_driver(calls, "OpenCL", tk_driver_files);
    tk_device *device = library ? tk_allocate(sizeof *device) : NULL;
    if (!(calls->device = device)) return NULL;
    tk_find_functions(calls, device, library);
    if (calls->status == TENSORKILN_OK) tk_choose_context(calls, device, options);
    TK_CALL(clGetDeviceInfo, device->id, TK_CL_DEVICE_NAME, sizeof device->name - 1, device->name, NULL);
    tk_make_program(calls, device);
    return device;
}

static void tk_device_close(tk_device *device) {
    if (device->program) device->clReleaseProgram(device->program);
    if (device->context) device->clReleaseContext(device->context);
}

static const char *tk_device_name(const tk_device *device) { return device->name; }

/* OpenCL has no current context. */
static bool tk_enter(tk_calls *calls) { return calls->status == TENSORKILN_OK; }
static void tk_leave(const tk_device *device) { (void)device; }

static tk_buffer tk_buffer_create(tk_calls *calls, size_t size) {
    tk_buffer buffer;
    TK_MAKE(buffer, clCreateBuffer, calls->device->context, TK_CL_MEM_READ_WRITE, size, NULL);
    return buffer;
}

static void tk_buffer_destroy(const tk_device *device, tk_buffer buffer) {
    if (buffer) device->clReleaseMemObject(buffer);
}

static void tk_buffer_clear(tk_calls *calls, tk_stream stream, tk_buffer buffer, size_t size) {
    TK_CALL(clEnqueueFillBuffer, stream, buffer, "", 1, 0, size, 0, NULL, NULL);
}

static void tk_buffer_write(tk_calls *calls, tk_stream stream, tk_place to, const void *host, size_t size) {
    TK_CALL(clEnqueueWriteBuffer, stream, to.buffer, false, to.offset, size, host, 0, NULL, NULL);
}

static void tk_buffer_read(tk_calls *calls, tk_stream stream, tk_place from, void *host, size_t size) {
    TK_CALL(clEnqueueReadBuffer, stream, from.buffer, false, from.offset, size, host, 0, NULL, NULL);
}

static void tk_buffer_copy(tk_calls *calls, tk_stream stream, tk_place to, tk_place from, size_t size) {
    TK_CALL(clEnqueueCopyBuffer, stream, from.buffer, to.buffer, from.offset, to.offset, size, 0, NULL, NULL);
}

static void tk_buffer_write_rows(tk_calls *calls, tk_stream stream, tk_buffer buffer, const void *host, tk_rows rows) {
    size_t origin[3] = {rows.start}, region[3] = {rows.width, rows.count, 1};
    TK_CALL(clEnqueueWriteBufferRect, stream, buffer, false, origin, origin, region, rows.pitch, 0, rows.pitch, 0, host,
            0, NULL, NULL);
}

static void tk_buffer_read_rows(tk_calls *calls, tk_stream stream, tk_buffer buffer, void *host, tk_rows rows) {
    size_t origin[3] = {rows.start}, region[3] = {rows.width, rows.count, 1};
    TK_CALL(clEnqueueReadBufferRect, stream, buffer, false, origin, origin, region, rows.pitch, 0, rows.pitch, 0, host,
            0, NULL, NULL);
}

static const char *tk_buffer_refusal(const tk_device *device, tk_buffer buffer, size_t size) {
    size_t room = 0;
    device->clGetMemObjectInfo(buffer, TK_CL_MEM_SIZE, sizeof room, &room, NULL);
    return room >= size ? NULL : "the buffer of an input or output is too small";
}

static void *tk_host_memory_create(tk_calls *calls, size_t size) {
    void *memory = tk_allocate(size);
    if (!memory) tk_fail(calls, TENSORKILN_NO_RESOURCES, "the host has not enough memory");
    return memory;
}

static void tk_host_memory_destroy(const tk_device *device, void *memory) { (void)device, tk_release(memory); }

/* Where the device shares the host's memory, as on a phone, kernels use a port in place and mapping copies nothing. */
static void tk_port_create(tk_calls *calls, tk_stream stream, tk_port *port) {
    uint64_t flags = TK_CL_MEM_READ_WRITE | TK_CL_MEM_ALLOC_HOST_PTR;
    TK_MAKE(port->buffer, clCreateBuffer, calls->device->context, flags, port->room, NULL);
    tk_port_fetch(calls, stream, port, 0);
}

static void tk_port_destroy(const tk_device *device, tk_stream stream, tk_port *port) {
    if (port->host) device->clEnqueueUnmapMemObject(stream, port->buffer, port->host, 0, NULL, NULL);
    tk_buffer_destroy(device, port->buffer);
}

static void tk_port_send(tk_calls *calls, tk_stream stream, tk_port *port, size_t size) {
    (void)size;
    TK_CALL(clEnqueueUnmapMemObject, stream, port->buffer, port->host, 0, NULL, NULL);
    if (calls->status == TENSORKILN_OK) port->host = NULL;
}

static void tk_port_fetch(tk_calls *calls, tk_stream stream, tk_port *port, size_t size) {
    (void)size;
    if (calls->status != TENSORKILN_OK) return;
    uint64_t access = TK_CL_MAP_READ | TK_CL_MAP_WRITE;
    TK_MAKE(port->host, clEnqueueMapBuffer, stream, port->buffer, false, access, 0, port->room, 0, NULL, NULL);
}

static tk_stream tk_stream_create(tk_calls *calls) {
    tk_stream stream;
    uint64_t properties = TK_IS_TIMED ? TK_CL_QUEUE_PROFILING_ENABLE : 0;
    TK_MAKE(stream, clCreateCommandQueue, calls->device->context, calls->device->id, properties);
    return stream;
}

static void tk_stream_destroy(const tk_device *device, tk_stream stream) {
    if (stream) device->clReleaseCommandQueue(stream);
}

static void tk_stream_finish(tk_calls *calls, tk_stream stream) {
    if (stream) TK_CALL_ANYWAY(clFinish, stream);
}

/* Each command makes an event of its own. */
static tk_event tk_event_create(tk_calls *calls, bool is_timed) { return (void)calls, (void)is_timed, NULL; }

static void tk_event_record(tk_calls *calls, tk_stream stream, tk_event *event) {
    tk_cl_event made = NULL;
    TK_CALL(clEnqueueMarkerWithWaitList, stream, 0, NULL, &made);
    TK_CALL(clFlush, stream); /* Or else another queue that waits for the event may wait for ever. */
    tk_event_destroy(calls->device, *event);
    *event = made;
}

static void tk_event_await(tk_calls *calls, tk_stream stream, tk_event event) {
    TK_CALL(clEnqueueBarrierWithWaitList, stream, 1, &(tk_cl_event){event}, NULL);
}

static void tk_event_destroy(const tk_device *device, tk_event event) {
    if (event) device->clReleaseEvent(event);
}

static tk_function tk_function_create(tk_calls *calls, int32_t kernel) {
    tk_function function;
    TK_MAKE(function, clCreateKernel, calls->device->program, NAME_device_plan.kernels[kernel].symbol);
    return function;
}

static void tk_function_destroy(const tk_device *device, tk_function function) {
    if (function) device->clReleaseKernel(function);
}

static void tk_function_bind(tk_calls *calls, const tk_launch *launch) {
    for (int32_t i = 0; i < launch->argument_count; i++)
        TK_CALL(clSetKernelArg, launch->function, (uint32_t)i, launch->arguments[i].bytes, &launch->arguments[i]);
}

static void tk_function_launch(tk_calls *calls, tk_stream stream, tk_launch *launch) {
    size_t threads = (size_t)launch->threads, all = (size_t)launch->blocks * threads;
    tk_cl_event made = NULL, *wanted = TK_IS_TIMED ? &made : NULL;
    TK_CALL(clEnqueueNDRangeKernel, stream, launch->function, 1, NULL, &all, &threads, 0, NULL, wanted);
    tk_event_destroy(calls->device, launch->end);
    launch->end = made;
}

static int64_t tk_event_time(tk_calls *calls, tk_event event, uint32_t which) {
    uint64_t nanoseconds = 0;
    TK_CALL(clGetEventProfilingInfo, event, which, sizeof nanoseconds, &nanoseconds, NULL);
    return (int64_t)nanoseconds;
}

static void tk_function_times(tk_calls *calls, const tk_launch *earlier, const tk_launch *launch, int64_t times[2]) {
    int64_t origin = tk_event_time(calls, earlier->end, TK_CL_PROFILING_COMMAND_START);
    times[0] = tk_event_time(calls, launch->end, TK_CL_PROFILING_COMMAND_START) - origin;
    times[1] = tk_event_time(calls, launch->end, TK_CL_PROFILING_COMMAND_END) - origin;
}

/* OpenCL 1.2 has no graphs. */
static bool tk_graph_begin(tk_calls *calls, tk_stream stream) { return (void)calls, (void)stream, false; }
static tk_graph tk_graph_end(tk_calls *calls, tk_stream stream) { return (void)calls, (void)stream, NULL; }
static void tk_graph_destroy(const tk_device *device, tk_graph graph) { (void)device, (void)graph; }

static void tk_graph_launch(tk_calls *calls, tk_stream stream, tk_graph graph) {
    (void)calls, (void)stream, (void)graph;
}
