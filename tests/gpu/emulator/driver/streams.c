/* Streams, events and graphs. Work is done as late as possible, only when something that was ordered after it is
 * waited for, so a missing dependency gives a wrong result. */
#include "driver.h"

/* A node of the order. Nodes are never freed, nor are events, since later nodes point to them. */
typedef struct Work {
    struct Work *before, *after, *awaited, *graph;
    const Launch *launch;
    CUevent timed;
    char *to;
    const char *from;
    size_t size;
    int pass; /* the last in which it was done */
    bool is_captured, is_to_allocation;
} Work;

struct CUstream_st { Work *last, *before_capture; bool is_capturing; };
struct CUevent_st { Work *last; bool can_be_timed; int64_t nanoseconds; };

static struct CUstream_st default_stream;
/* The stream that began this thread's capture, and the one that has joined it. */
static _Thread_local CUstream captured[2];
static int passes = 1;
static int64_t nanoseconds;

bool is_capturing(void) { return captured[0]; }

static CUstream resolve(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ? &default_stream : stream;
}

static CUresult append(CUstream stream, const char *word, Work work) {
    stream = resolve(stream);
    if (word) note(word);
    work.before = stream->last, work.is_captured = stream->is_capturing;
    work.is_to_allocation = work.to && find_allocation(work.to, work.size);
    *(stream->last = malloc(sizeof work)) = work;
    return CUDA_SUCCESS;
}

static void perform(Work *last, int pass, CUresult *error);

/* After an error, the rest is dropped. Unlike a GPU's, the error is reported once, and the context lives on. */
static void perform_one(Work *work, int pass, CUresult *error) {
    perform(work->awaited, pass, error);
    if (work->graph) perform(work->graph, ++passes, error);
    if (*error) return;
    if (work->launch) *error = perform_launch(work->launch, &nanoseconds);
    else if (work->timed) work->timed->nanoseconds = nanoseconds;
    else if (work->is_to_allocation && !find_allocation(work->to, work->size))
        *error = misuse("a copy", "memory that outlives it");
    else if (work->from) memcpy(work->to, work->from, work->size);
    else if (work->to) memset(work->to, 0, work->size);
}

/* Does what is left of a stream, up to `last`. That may be too long a chain for recursion. */
static void perform(Work *last, int pass, CUresult *error) {
    Work *first = NULL;
    for (Work *work = last; work && work->pass < pass; work = work->before) work->after = first, first = work;
    for (Work *work = first; work; work = work == last ? NULL : work->after)
        work->pass = pass, perform_one(work, pass, error);
}

static bool follows(const Work *work, const Work *earlier) {
    return work && (work == earlier || follows(work->awaited, earlier) || follows(work->before, earlier));
}

bool ends_with_kernel(CUstream stream) { return resolve(stream)->last && resolve(stream)->last->launch; }

CUresult enqueue_launch(CUstream stream, Launch *launch) {
    return append(stream, launch->kernel->name, (Work){.launch = launch});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(!value && is_allocated((void *)to, size, false));
    return append(stream, "zero", (Work){.to = (char *)to, .size = size});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(is_allocated((void *)to, size, false));
    /* CUDA allows this. But the runtime also serves OpenCL, whose drivers may read the source at once. */
    for (const Work *work = resolve(stream)->last; work && !work->pass; work = work->before)
        if (work->to == from) return misuse("an upload", "a wait for the download into its source");
    const char *word = is_allocated(from, size, true) ? "upload" : "pageable-upload";
    return append(stream, word, (Work){.to = (char *)to, .from = from, .size = size});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(is_allocated(to, size, true) && is_allocated((void *)from, size, false));
    return append(stream, "download", (Work){.to = to, .from = (char *)from, .size = size});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(is_allocated((void *)to, size, false) && is_allocated((void *)from, size, false));
    return append(stream, "copy", (Work){.to = (char *)to, .from = (char *)from, .size = size});
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    bool is_upload = copy->srcMemoryType == CU_MEMORYTYPE_HOST;
    REQUIRE((is_upload ? copy->dstMemoryType : copy->srcMemoryType) == CU_MEMORYTYPE_DEVICE);
    REQUIRE(is_upload || copy->dstMemoryType == CU_MEMORYTYPE_HOST);
    size_t size = copy->WidthInBytes;
    REQUIRE(copy->srcXInBytes + size <= copy->srcPitch && copy->dstXInBytes + size <= copy->dstPitch);
    const char *from = (is_upload ? copy->srcHost : (char *)copy->srcDevice) + copy->srcXInBytes;
    char *to = (is_upload ? (char *)copy->dstDevice : copy->dstHost) + copy->dstXInBytes;
    from += copy->srcY * copy->srcPitch, to += copy->dstY * copy->dstPitch;
    note(is_upload ? "upload-rows" : "download-rows");
    for (size_t row = 0; row < copy->Height; row++, from += copy->srcPitch, to += copy->dstPitch) {
        REQUIRE(is_allocated(is_upload ? to : from, size, false));
        append(stream, NULL, (Work){.to = to, .from = from, .size = size});
    }
    return CUDA_SUCCESS;
}

/* Stands for a caller's kernel that has been launched in the default stream, and has not run yet. */
EXPORTED void emulator_copy_later(void *to, void *from, size_t size) {
    LOCKED;
    append(NULL, NULL, (Work){.to = to, .from = from, .size = size});
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    return *stream = make(sizeof **stream), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    REQUIRE(stream && (!stream->last || stream->last->pass));
    return unmake(stream);
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    REQUIRE(!resolve(stream)->is_capturing);
    CUresult error = CUDA_SUCCESS;
    perform(resolve(stream)->last, 1, &error);
    MAY_FAIL;
    return error;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT; MAY_FAIL;
    return (*event = make(sizeof **event))->can_be_timed = !(flags & CU_EVENT_DISABLE_TIMING), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    REQUIRE(event);
    return *event = (struct CUevent_st){0}, unmake(NULL);
}

/* In a capture, an ordinary record is a mere dependency. Only an external one gets a time. */
static CUresult record(CUevent event, CUstream stream, bool gets_time) {
    append(stream, NULL, (Work){.timed = gets_time ? event : NULL});
    return event->last = resolve(stream)->last, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    return record(event, stream, !resolve(stream)->is_capturing);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(flags == CU_EVENT_RECORD_EXTERNAL && resolve(stream)->is_capturing);
    return record(event, stream, true);
}

/* A stream joins a capture by waiting for an event in it. Nothing in a capture may wait for what is outside. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT; MAY_FAIL;
    stream = resolve(stream);
    REQUIRE(!flags && event->last && (event->last->is_captured ? is_capturing() : !stream->is_capturing));
    if (event->last->is_captured && !stream->is_capturing) {
        REQUIRE(!captured[1]);
        *(captured[1] = stream) = (struct CUstream_st){.before_capture = stream->last, .is_capturing = true};
    }
    return append(stream, NULL, (Work){.awaited = event->last});
}

#undef cuEventElapsedTime
EXPORTED CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(start->can_be_timed && end->can_be_timed && start->last && end->last);
    REQUIRE(start->last->timed && end->last->timed && end->last->pass && follows(end->last, start->last));
    return *milliseconds = (float)((end->nanoseconds - start->nanoseconds) / 1e6), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(resolve(stream) != &default_stream && !is_capturing() && mode != CU_STREAM_CAPTURE_MODE_GLOBAL);
    *(captured[0] = stream) = (struct CUstream_st){.before_capture = stream->last, .is_capturing = true};
    return note("capture"), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    REQUIRE(stream && stream == captured[0]);
    Work *last = stream->last;
    bool is_joined = !captured[1] || follows(last, captured[1]->last);
    for (int i = 0; i < 2 && captured[i]; captured[i++] = NULL)
        *captured[i] = (struct CUstream_st){.last = captured[i]->before_capture};
    if (!is_joined) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    return *(Work **)(*graph = make(sizeof last)) = last, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(graph && !flags);
    return *(Work **)(*executable = make(sizeof(Work *))) = *(Work **)graph, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    IN_CONTEXT; MAY_FAIL;
    return append(stream, "replay", (Work){.graph = *(Work **)graph});
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT;
    REQUIRE(graph);
    return unmake(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    IN_CONTEXT;
    REQUIRE(graph);
    return unmake(graph);
}
