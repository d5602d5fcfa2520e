/* The part of NVIDIA's driver API that the runtime uses. The tests compare every entry with cuda.h. */
#pragma once
#include <stddef.h>

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;
struct CUevent_st;
struct CUgraph_st;
struct CUgraphExec_st;
struct CUlaunchConfig_st;
struct CUDA_MEMCPY2D_st;
typedef unsigned long long tk_cuda_address;

/* The fields of that last struct, each with its type. */
#define TK_CUDA_COPY_FIELDS(X)                                                                                         \
    X(size_t, srcXInBytes) X(size_t, srcY) X(unsigned, srcMemoryType) X(const void *, srcHost)                         \
    X(tk_cuda_address, srcDevice) X(void *, srcArray) X(size_t, srcPitch)                                              \
    X(size_t, dstXInBytes) X(size_t, dstY) X(unsigned, dstMemoryType) X(void *, dstHost)                               \
    X(tk_cuda_address, dstDevice) X(void *, dstArray) X(size_t, dstPitch)                                              \
    X(size_t, WidthInBytes) X(size_t, Height)
#define TK_DECLARE_FIELD(type, name) type name;
typedef struct { TK_CUDA_COPY_FIELDS(TK_DECLARE_FIELD) } tk_cuda_copy;

/* CUlaunchAttribute, whose value is a union of 64 bytes, and CUlaunchConfig. */
typedef struct {
    unsigned id;
    _Alignas(8) int value[16];
} tk_cuda_attribute;

typedef struct {
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    struct CUstream_st *hStream;
    tk_cuda_attribute *attrs;
    unsigned numAttrs;
} tk_cuda_launch;

#define TK_CUDA_CONSTANTS(X)                                                                                           \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                                     \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                                                                                     \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                                       \
    X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                                                               \
    X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                                                                         \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                                \
    X(CU_MEMORYTYPE_HOST, 1)                                                                                           \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                                         \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                                \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                                       \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                                              \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                                        \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                                       \
    X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                                                                          \
    X(CU_EVENT_RECORD_EXTERNAL, 1)                                                                                     \
    X(CU_EVENT_DEFAULT, 0)                                                                                             \
    X(CU_EVENT_DISABLE_TIMING, 2)

/* Each has its name, the symbol that stands behind that, and its parameters. Enumerations are unsigned. */
#define TK_CUDA_FUNCTIONS(X)                                                                                           \
    X(cuInit, cuInit, (unsigned))                                                                                      \
    X(cuGetErrorString, cuGetErrorString, (unsigned, const char **))                                                   \
    X(cuDriverGetVersion, cuDriverGetVersion, (int *))                                                                 \
    X(cuDeviceGetCount, cuDeviceGetCount, (int *))                                                                     \
    X(cuDeviceGet, cuDeviceGet, (int *, int))                                                                          \
    X(cuDeviceGetName, cuDeviceGetName, (char *, int, int))                                                            \
    X(cuDeviceGetAttribute, cuDeviceGetAttribute, (int *, unsigned, int))                                              \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (struct CUctx_st **, int))                                   \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, (int))                                                  \
    X(cuCtxPushCurrent, cuCtxPushCurrent_v2, (struct CUctx_st *))                                                      \
    X(cuCtxPopCurrent, cuCtxPopCurrent_v2, (struct CUctx_st **))                                                       \
    X(cuCtxGetDevice, cuCtxGetDevice, (int *))                                                                         \
    X(cuModuleLoadData, cuModuleLoadData, (struct CUmod_st **, const void *))                                          \
    X(cuModuleUnload, cuModuleUnload, (struct CUmod_st *))                                                             \
    X(cuModuleGetFunction, cuModuleGetFunction, (struct CUfunc_st **, struct CUmod_st *, const char *))                \
    X(cuFuncSetAttribute, cuFuncSetAttribute, (struct CUfunc_st *, unsigned, int))                                     \
    X(cuMemAlloc, cuMemAlloc_v2, (tk_cuda_address *, size_t))                                                          \
    X(cuMemFree, cuMemFree_v2, (tk_cuda_address))                                                                      \
    X(cuMemHostAlloc, cuMemHostAlloc, (void **, size_t, unsigned))                                                     \
    X(cuMemFreeHost, cuMemFreeHost, (void *))                                                                          \
    X(cuMemsetD8Async, cuMemsetD8Async, (tk_cuda_address, unsigned char, size_t, struct CUstream_st *))                \
    X(cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, (tk_cuda_address, const void *, size_t, struct CUstream_st *))          \
    X(cuMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, (void *, tk_cuda_address, size_t, struct CUstream_st *))                \
    X(cuMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2, (tk_cuda_address, tk_cuda_address, size_t, struct CUstream_st *))       \
    X(cuMemcpy2DAsync, cuMemcpy2DAsync_v2, (const struct CUDA_MEMCPY2D_st *, struct CUstream_st *))                    \
    X(cuStreamCreate, cuStreamCreate, (struct CUstream_st **, unsigned))                                               \
    X(cuStreamDestroy, cuStreamDestroy_v2, (struct CUstream_st *))                                                     \
    X(cuStreamSynchronize, cuStreamSynchronize, (struct CUstream_st *))                                                \
    X(cuStreamWaitEvent, cuStreamWaitEvent, (struct CUstream_st *, struct CUevent_st *, unsigned))                     \
    X(cuEventCreate, cuEventCreate, (struct CUevent_st **, unsigned))                                                  \
    X(cuEventDestroy, cuEventDestroy_v2, (struct CUevent_st *))                                                        \
    X(cuEventRecord, cuEventRecord, (struct CUevent_st *, struct CUstream_st *))                                       \
    X(cuEventRecordWithFlags, cuEventRecordWithFlags, (struct CUevent_st *, struct CUstream_st *, unsigned))           \
    X(cuLaunchKernel, cuLaunchKernel,                                                                                  \
      (struct CUfunc_st *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, struct CUstream_st *, \
       void **, void **))                                                                                              \
    X(cuStreamBeginCapture, cuStreamBeginCapture_v2, (struct CUstream_st *, unsigned))                                 \
    X(cuStreamEndCapture, cuStreamEndCapture, (struct CUstream_st *, struct CUgraph_st **))                            \
    X(cuGraphInstantiate, cuGraphInstantiateWithFlags,                                                                 \
      (struct CUgraphExec_st **, struct CUgraph_st *, unsigned long long))                                             \
    X(cuGraphLaunch, cuGraphLaunch, (struct CUgraphExec_st *, struct CUstream_st *))                                   \
    X(cuGraphExecDestroy, cuGraphExecDestroy, (struct CUgraphExec_st *))                                               \
    X(cuGraphDestroy, cuGraphDestroy, (struct CUgraph_st *))

/* cuLaunchKernelEx, which is looked up only where it is wanted. */
typedef unsigned tk_cuda_launch_with_attributes(const struct CUlaunchConfig_st *, struct CUfunc_st *, void **, void **);
/* Recent headers make this name stand for cuEventElapsedTime_v2, which older drivers lack. All drivers have this. */
typedef unsigned tk_cuda_elapsed_time(float *, struct CUevent_st *, struct CUevent_st *);
