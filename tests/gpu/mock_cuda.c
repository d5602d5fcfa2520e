/* A MOCK of NVIDIA's driver. It checks the order and the arguments of calls, and proves nothing about a real GPU.
 *
 * It runs no GPU code: the three kernels of handmade.py are imitated by name. Work is done as late as possible, only
 * when something that was ordered after it is waited for, so a missing dependency gives a wrong result. The
 * functions are defined through the real cuda.h, which decides their symbols. */
#include <assert.h>
#include <cuda.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* For the tests to set and read. */
int mock_devices = 1, mock_major = 8, mock_minor, mock_version = 12040, mock_refuses_cubins, mock_live, mock_calls_until_failure = -1;
char mock_log[1 << 16];

typedef struct Work {
    struct Work *before, *awaited, *graph;
    const char *kernel;
    char *to, *from, *other;
    size_t size;
    int pass; /* the last in which it was done */
    bool is_captured;
} Work;

struct CUstream_st { Work *last, *before_capture; bool is_capturing; };
struct CUevent_st { Work *last; bool is_timed; };

static struct CUstream_st default_stream;
static CUstream captured[2];
static struct { char *start; size_t size; bool is_pinned; } blocks[64];
static _Thread_local int depth;
static int passes = 1;

static void note(const char *word) {
    if (strlen(mock_log) < sizeof mock_log - 99) strcat(strcat(mock_log, word), " ");
}

#define MAY_FAIL if (mock_calls_until_failure >= 0 && mock_calls_until_failure-- == 0) return CUDA_ERROR_UNKNOWN
#define IN_CONTEXT assert(depth > 0); MAY_FAIL

static void *make(size_t size) { return mock_live++, calloc(1, size); }
static CUresult unmake(void *made) { return assert(made && depth > 0), mock_live--, free(made), CUDA_SUCCESS; }

static void *allocate(size_t size, bool is_pinned) {
    int i = 0;
    while (blocks[i].start) i++;
    assert(size > 0 && !captured[0]);
    note("allocate");
    blocks[i].size = size, blocks[i].is_pinned = is_pinned;
    return blocks[i].start = memset(make(size), 0x7F, size);
}

static int find(const void *address, size_t size, bool is_pinned) {
    for (int i = 0; i < 64; i++)
        if (blocks[i].start && blocks[i].is_pinned == is_pinned && (const char *)address >= blocks[i].start &&
            (const char *)address + size <= blocks[i].start + blocks[i].size)
            return i;
    return -1;
}

static CUresult release(void *address, bool is_pinned) {
    int i = find(address, 1, is_pinned);
    assert(i >= 0 && blocks[i].start == address);
    blocks[i].start = NULL;
    return unmake(address);
}

static CUstream resolve(CUstream stream) { return (size_t)stream <= 2 ? &default_stream : stream; }

static CUresult append(CUstream stream, const char *word, Work work) {
    stream = resolve(stream);
    if (word) note(word);
    work.before = stream->last, work.is_captured = stream->is_capturing;
    *(stream->last = malloc(sizeof work)) = work;
    return CUDA_SUCCESS;
}

static void perform(Work *work, int pass) {
    if (!work || work->pass >= pass) return;
    work->pass = pass;
    perform(work->before, pass), perform(work->awaited, pass), perform(work->graph, ++passes);
    const float *a = (float *)work->from, *b = (float *)work->other;
    if (!work->kernel && work->from) memcpy(work->to, work->from, work->size);
    else if (!work->kernel && work->to) memset(work->to, 0, work->size);
    for (size_t i = 0; work->kernel && i < work->size; i++)
        if (!strcmp(work->kernel, "same")) *work->to = a[0] == b[0];
        else ((float *)work->to)[i] = !strcmp(work->kernel, "add") ? a[i] + b[i] : a[i] * b[0];
}

static bool follows(const Work *work, const Work *earlier) {
    return work && (work == earlier || follows(work->awaited, earlier) || follows(work->before, earlier));
}

CUresult cuInit(unsigned flags) { return assert(!flags), mock_devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuGetErrorString(CUresult error, const char **text) { return (void)error, *text = "mock", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = mock_version, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { MAY_FAIL; return *count = mock_devices, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { MAY_FAIL; return *device = number, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    return snprintf(name, room, "Mock %d", device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    assert(device < mock_devices);
    if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return *value = 99 << 10, CUDA_SUCCESS;
    return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? mock_major : mock_minor, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    MAY_FAIL;
    return (void)device, mock_live++, *context = (CUcontext)blocks, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return (void)device, mock_live--, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return assert(context && depth == 0), depth++, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return (void)context, assert(depth == 1), depth--, CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    const unsigned char *bytes = image;
    bool is_cubin = !memcmp(image, "\177ELF", 4);
    assert((size_t)image % 8 == 0 && (is_cubin || strstr(image, ".target sm_")));
    if (is_cubin && mock_refuses_cubins) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    /* The architecture is in a cubin's flags, whose layout depends on its ABI version. */
    char word[16];
    if (is_cubin) sprintf(word, "cubin%d", bytes[bytes[8] >= 8 ? 49 : 48]);
    else sprintf(word, "ptx%d", atoi(strstr(image, ".target sm_") + 11));
    note(word);
    return *module = make(1), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return unmake(module); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    return assert(module), *function = (CUfunction)name, CUDA_SUCCESS;
}

static unsigned allowed_shared;

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    assert(function && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    return allowed_shared = value, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT;
    return size > 1 << 20 ? CUDA_ERROR_OUT_OF_MEMORY : (*address = (CUdeviceptr)allocate(size, false), CUDA_SUCCESS);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    IN_CONTEXT;
    return assert(!flags), *address = allocate(size, true), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { return release((void *)address, false); }
CUresult cuMemFreeHost(void *address) { return release(address, true); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    IN_CONTEXT;
    assert(!value && find((void *)to, size, false) >= 0);
    return append(stream, "zero", (Work){.to = (char *)to, .size = size});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT;
    assert(find((void *)to, size, false) >= 0);
    const char *word = find(from, size, true) >= 0 ? "upload" : "pageable-upload";
    return append(stream, word, (Work){.to = (char *)to, .from = (char *)from, .size = size});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    assert(find(to, size, true) >= 0 && find((void *)from, size, false) >= 0);
    return append(stream, "download", (Work){.to = to, .from = (char *)from, .size = size});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    assert(find((void *)from, size, false) >= 0);
    return append(stream, "copy", (Work){.to = (char *)to, .from = (char *)from, .size = size});
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) {
    IN_CONTEXT;
    bool is_upload = copy->srcMemoryType == CU_MEMORYTYPE_HOST;
    char *from = (is_upload ? (char *)copy->srcHost : (char *)copy->srcDevice) + copy->srcXInBytes;
    char *to = (is_upload ? (char *)copy->dstDevice : (char *)copy->dstHost) + copy->dstXInBytes;
    note(is_upload ? "upload-rows" : "download-rows");
    for (size_t row = 0; row < copy->Height; row++, from += copy->srcPitch, to += copy->dstPitch) {
        assert(find(is_upload ? to : from, copy->WidthInBytes, false) >= 0);
        append(stream, NULL, (Work){.to = to, .from = from, .size = copy->WidthInBytes});
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
    IN_CONTEXT;
    char *buffers[3];
    for (int i = 0; i < 3; i++) buffers[i] = *(char **)parameters[2 * i] + *(uint64_t *)parameters[2 * i + 1];
    unsigned n = (unsigned)*(int32_t *)parameters[6];
    assert(gx == (n + 31) / 32 && gx > 0 && bx == 32 && gy * gz * by * bz == 1 && !extra);
    const char *name = (const char *)function;
    assert(shared == (strcmp(name, "scale") ? 0 : allowed_shared));
    Work work = {.kernel = name, .from = buffers[0], .other = buffers[1], .to = buffers[2], .size = n};
    return append(stream, name, work);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    assert(c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    assert(c->attrs->value.programmaticStreamSerializationAllowed == 1 && c->hStream->last->kernel);
    note("early");
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                          c->sharedMemBytes, c->hStream, parameters, extra);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    return assert(flags == CU_STREAM_NON_BLOCKING), *stream = make(sizeof **stream), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return assert(!stream->last || stream->last->pass), unmake(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
    assert(depth > 0 && !resolve(stream)->is_capturing);
    perform(resolve(stream)->last, 1);
    MAY_FAIL;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    return (*event = make(sizeof **event))->is_timed = !(flags & CU_EVENT_DISABLE_TIMING), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return unmake(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    append(stream, NULL, (Work){0});
    return event->last = resolve(stream)->last, CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    return assert(flags == CU_EVENT_RECORD_EXTERNAL && stream->is_capturing), cuEventRecord(event, stream);
}

/* A stream joins a capture by waiting for an event in it. Nothing in a capture may wait for what is outside. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    stream = resolve(stream);
    assert(!flags && event->last && (event->last->is_captured ? captured[0] != NULL : !stream->is_capturing));
    if (event->last->is_captured && !stream->is_capturing)
        *(captured[1] = stream) = (struct CUstream_st){.before_capture = stream->last, .is_capturing = true};
    return append(stream, NULL, (Work){.awaited = event->last});
}

#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT;
    assert(start->is_timed && end->is_timed && start->last->pass && follows(end->last, start->last));
    *milliseconds = 0; /* Each kernel takes one. */
    for (Work *work = end->last; work != start->last; work = work->before) *milliseconds += work->kernel != NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    assert(resolve(stream) != &default_stream && !captured[0] && mode != CU_STREAM_CAPTURE_MODE_GLOBAL);
    *(captured[0] = stream) = (struct CUstream_st){.before_capture = stream->last, .is_capturing = true};
    return note("capture"), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    assert(depth > 0 && stream == captured[0]);
    Work *last = stream->last;
    bool is_joined = !captured[1] || follows(last, captured[1]->last);
    for (int i = 0; i < 2 && captured[i]; captured[i++] = NULL)
        *captured[i] = (struct CUstream_st){.last = captured[i]->before_capture};
    if (!is_joined) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    return *(Work **)(*graph = make(sizeof last)) = last, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    return assert(!flags), *(Work **)(*executable = make(sizeof(Work *))) = *(Work **)graph, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    IN_CONTEXT;
    return append(stream, "replay", (Work){.graph = *(Work **)graph});
}

CUresult cuGraphDestroy(CUgraph graph) { return unmake(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return unmake(graph); }

/* Stands for a caller's kernel that has been launched in the default stream, and has not run yet. */
void mock_copy_later(void *to, void *from, size_t size) {
    append(NULL, NULL, (Work){.to = to, .from = from, .size = size});
}
