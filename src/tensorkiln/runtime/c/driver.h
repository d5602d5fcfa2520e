/* What the GPU runtime asks of a driver. opencl.c and cuda.c each define these functions.
 *
 *   tk_device    the driver's library, a device, and the kernels loaded on it
 *   tk_buffer    memory on the device
 *   tk_stream    work in order
 *   tk_event     a place in a stream
 *   tk_function  a kernel, for one step of one context
 *   tk_graph     a run's work, kept to be launched again
 *
 * All but the first are the driver's own handles. Destroying one that is NULL does nothing. */
#pragma once
/* The system's headers also hold what only the CPU's runtime needs. */
#pragma GCC diagnostic ignored "-Wunused-function"
#include "device_plan.h"
#include "system.h"
#pragma GCC visibility push(default)
#include "device_api.h"
#pragma GCC visibility pop

#ifdef TK_TIMED
#define TK_IS_TIMED true
#else
#define TK_IS_TIMED false
#endif

typedef struct tk_device tk_device;
typedef void *tk_buffer, *tk_stream, *tk_event, *tk_function, *tk_graph;

/* A series of calls to the driver. After one has failed the rest are skipped, so only the end needs a check. */
typedef struct {
    const tk_device *device;
    tensorkiln_status status;
    char *message; /* why it failed, cut off to fit */
    size_t room;
    bool is_capturing; /* between tk_graph_begin and tk_graph_end */
} tk_calls;

static void tk_say(tk_calls *calls, const char *text) {
    for (; *text && calls->room > 1; calls->room--) *calls->message++ = *text++;
    if (calls->room) *calls->message = '\0';
}

static void tk_say_number(tk_calls *calls, int64_t number) {
    if (number < 0) tk_say(calls, "-"), number = -number;
    if (number >= 10) tk_say_number(calls, number / 10);
    tk_say(calls, (char[]){(char)('0' + number % 10), '\0'});
}

/* False if another failure came first, and is the one to report. Otherwise the caller may say more. */
static bool tk_fail(tk_calls *calls, tensorkiln_status status, const char *message) {
    if (calls->status != TENSORKILN_OK) return false;
    calls->status = status;
    tk_say(calls, message);
    return true;
}

/* Part of a buffer: `count` rows of `width` bytes, which are `pitch` apart, and of which the first is at `start`. */
typedef struct {
    size_t start, width, pitch, count;
} tk_rows;

/* A tensor's way between the host and the device. While the device has it, the host may not touch it. */
typedef struct {
    tk_buffer buffer;
    char *host;
    size_t room;
    tk_event arrived;
    bool is_result; /* the caller will read this run's output from `host`, wherever that is by then */
    /* A growing state has no `host`. The last run left these rows of `buffer` equal to those of the caller's memory. */
    tk_rows mirrored;
    const void *original;
} tk_port;

typedef struct {
    tk_buffer buffer;
    size_t offset;
} tk_place;

/* A kernel takes a buffer and an offset for each tensor, and then its sizes. */
typedef struct {
    union {
        tk_buffer buffer;
        uint64_t offset;
        int32_t size;
    };
    size_t bytes;
} tk_argument;

typedef struct {
    tk_function function;
    int64_t blocks, threads, shared_bytes;
    int32_t buffer_count, argument_count;
    tk_argument *arguments;
    void **addresses; /* room for that of each argument */
    bool follows_kernel; /* directly, in its stream, so it may start while that one ends */
    tk_event start, end; /* in a timed build */
} tk_launch;

/* What NAME_set_cache_folder was given. */
static const char *tk_cache_folder;

/* Also sets calls->device. Unless that is NULL, it must be closed and released, even after a failure. */
static tk_device *tk_device_open(tk_calls *calls, const tensorkiln_open_options *options);
static void tk_device_close(tk_device *device);
static const char *tk_device_name(const tk_device *device);
/* Around the calls below, on whichever thread. If entering gives false, the calls have failed and need not leave. */
static bool tk_enter(tk_calls *calls);
static void tk_leave(const tk_device *device);

static tk_buffer tk_buffer_create(tk_calls *calls, size_t size);
static void tk_buffer_destroy(const tk_device *device, tk_buffer buffer);
static void tk_buffer_clear(tk_calls *calls, tk_stream stream, tk_buffer buffer, size_t size);
static void tk_buffer_copy(tk_calls *calls, tk_stream stream, tk_place to, tk_place from, size_t size);
/* From or to any host memory, which must stay until the stream has finished. Rows lie alike on both sides. Nothing is
 * empty. */
static void tk_buffer_write(tk_calls *calls, tk_stream stream, tk_place to, const void *host, size_t size);
static void tk_buffer_read(tk_calls *calls, tk_stream stream, tk_place from, void *host, size_t size);
static void tk_buffer_write_rows(tk_calls *calls, tk_stream stream, tk_buffer buffer, const void *host, tk_rows rows);
static void tk_buffer_read_rows(tk_calls *calls, tk_stream stream, tk_buffer buffer, void *host, tk_rows rows);
/* Why a caller's buffer cannot hold a tensor of this size, or NULL. */
static const char *tk_buffer_refusal(const tk_device *device, tk_buffer buffer, size_t size);

/* The host's memory, of the kind that transfers fastest. It starts on a cache line. */
static void *tk_host_memory_create(tk_calls *calls, size_t size);
static void tk_host_memory_destroy(const tk_device *device, void *memory);

/* Makes `buffer` and `host`, of `room` bytes. The host has them once the stream has finished. */
static void tk_port_create(tk_calls *calls, tk_stream stream, tk_port *port);
static void tk_port_destroy(const tk_device *device, tk_stream stream, tk_port *port);
/* `size` is how many bytes the other side will read. */
static void tk_port_send(tk_calls *calls, tk_stream stream, tk_port *port, size_t size);
static void tk_port_fetch(tk_calls *calls, tk_stream stream, tk_port *port, size_t size);

static tk_stream tk_stream_create(tk_calls *calls);
static void tk_stream_destroy(const tk_device *device, tk_stream stream);
/* Not skipped after a failure. */
static void tk_stream_finish(tk_calls *calls, tk_stream stream);
static tk_event tk_event_create(tk_calls *calls, bool is_timed);
static void tk_event_record(tk_calls *calls, tk_stream stream, tk_event *event);
static void tk_event_await(tk_calls *calls, tk_stream stream, tk_event event);
static void tk_event_destroy(const tk_device *device, tk_event event);

static tk_function tk_function_create(tk_calls *calls, int32_t kernel);
static void tk_function_destroy(const tk_device *device, tk_function function);
/* Whenever the arguments have changed. */
static void tk_function_bind(tk_calls *calls, const tk_launch *launch);
static void tk_function_launch(tk_calls *calls, tk_stream stream, tk_launch *launch);
/* When a finished launch started and ended, in nanoseconds since an earlier one or itself started. */
static void tk_function_times(tk_calls *calls, const tk_launch *earlier, const tk_launch *launch, int64_t times[2]);

/* False if the driver has no graphs. If true, work is collected instead of done, until tk_graph_end. */
static bool tk_graph_begin(tk_calls *calls, tk_stream stream);
static tk_graph tk_graph_end(tk_calls *calls, tk_stream stream);
static void tk_graph_launch(tk_calls *calls, tk_stream stream, tk_graph graph);
static void tk_graph_destroy(const tk_device *device, tk_graph graph);

#ifdef _WIN32
#if !__STDC_HOSTED__
enum { LOAD_LIBRARY_SEARCH_SYSTEM32 = 0x800 };
void *LoadLibraryExA(const char *name, HANDLE file, DWORD flags);
void *GetProcAddress(void *library, const char *name);
#endif
static void *tk_load(const char *file) { return LoadLibraryExA(file, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32); }
static void *tk_look_up(void *library, const char *symbol) { return (void *)GetProcAddress(library, symbol); }
#else
#if __STDC_HOSTED__
#include <dlfcn.h>
#else
enum { RTLD_NOW = 2 };
void *dlopen(const char *file, int flags);
void *dlsym(void *library, const char *symbol);
#endif
static void *tk_load(const char *file) { return dlopen(file, RTLD_NOW); }
static void *tk_look_up(void *library, const char *symbol) { return dlsym(library, symbol); }
#endif

/* The first of the files that loads. It is never unloaded, because drivers keep threads of their own. */
static void *tk_load_driver(tk_calls *calls, const char *title, const char *const *files) {
    for (const char *const *file = files; *file; file++) {
        void *library = tk_load(*file);
        if (library) return library;
    }
    tk_fail(calls, TENSORKILN_NO_DRIVER, "there is no ");
    tk_say(calls, title), tk_say(calls, " driver: cannot load ");
    for (const char *const *file = files; *file; file++) tk_say(calls, file == files ? "" : ", "), tk_say(calls, *file);
    return NULL;
}

static void tk_set_function(tk_calls *calls, void *address, const char *symbol, void *pointer) {
    __builtin_memcpy(pointer, &address, sizeof address);
    if (!address && tk_fail(calls, TENSORKILN_NO_DRIVER, "the driver is too old: it has no ")) tk_say(calls, symbol);
}

static void tk_find_function(tk_calls *calls, void *library, const char *symbol, void *pointer) {
    tk_set_function(calls, tk_look_up(library, symbol), symbol, pointer);
}

static void tk_refuse_device_number(tk_calls *calls, const char *title, int32_t wanted, int64_t count) {
    if (!tk_fail(calls, TENSORKILN_NO_DEVICE, "there is no ")) return;
    tk_say(calls, title), tk_say(calls, " device");
    if (wanted) tk_say(calls, " number "), tk_say_number(calls, wanted);
    tk_say(calls, ": the driver has "), tk_say_number(calls, count);
}
