/* The part of OpenCL 1.2 that the runtime uses. The tests compare every entry with CL/cl.h. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct _cl_platform_id *tk_cl_platform;
typedef struct _cl_device_id *tk_cl_device;
typedef struct _cl_context *tk_cl_context;
typedef struct _cl_command_queue *tk_cl_queue;
typedef struct _cl_mem *tk_cl_buffer;
typedef struct _cl_program *tk_cl_program;
typedef struct _cl_kernel *tk_cl_kernel;
typedef struct _cl_event *tk_cl_event;

#define TK_CL_CONSTANTS(X)                                                                                             \
    X(CL_MEM_OBJECT_ALLOCATION_FAILURE, -4)                                                                            \
    X(CL_OUT_OF_HOST_MEMORY, -6)                                                                                       \
    X(CL_INVALID_BUFFER_SIZE, -61)                                                                                     \
    X(CL_DEVICE_TYPE_CPU, 2)                                                                                           \
    X(CL_DEVICE_TYPE_GPU, 4)                                                                                           \
    X(CL_DEVICE_TYPE_ACCELERATOR, 8)                                                                                   \
    X(CL_DEVICE_TYPE, 0x1000)                                                                                          \
    X(CL_DEVICE_SINGLE_FP_CONFIG, 0x101B)                                                                              \
    X(CL_DEVICE_NAME, 0x102B)                                                                                          \
    X(CL_DRIVER_VERSION, 0x102D)                                                                                       \
    X(CL_DEVICE_VERSION, 0x102F)                                                                                       \
    X(CL_DEVICE_PLATFORM, 0x1031)                                                                                      \
    X(CL_FP_FMA, 32)                                                                                                   \
    X(CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 128)                                                                        \
    X(CL_CONTEXT_DEVICES, 0x1081)                                                                                      \
    X(CL_CONTEXT_PLATFORM, 0x1084)                                                                                     \
    X(CL_QUEUE_PROFILING_ENABLE, 2)                                                                                    \
    X(CL_MEM_READ_WRITE, 1)                                                                                            \
    X(CL_MEM_ALLOC_HOST_PTR, 16)                                                                                       \
    X(CL_MEM_SIZE, 0x1102)                                                                                             \
    X(CL_MAP_READ, 1)                                                                                                  \
    X(CL_MAP_WRITE, 2)                                                                                                 \
    X(CL_PROGRAM_DEVICES, 0x1163)                                                                                      \
    X(CL_PROGRAM_BINARY_SIZES, 0x1165)                                                                                 \
    X(CL_PROGRAM_BINARIES, 0x1166)                                                                                     \
    X(CL_PROGRAM_BUILD_LOG, 0x1183)                                                                                    \
    X(CL_KERNEL_WORK_GROUP_SIZE, 0x11B0)                                                                               \
    X(CL_PROFILING_COMMAND_START, 0x1282)                                                                              \
    X(CL_PROFILING_COMMAND_END, 0x1283)

/* The last parameters of a query, and of a command: the events to wait for, and its own. */
#define TK_CL_QUERY uint32_t, size_t, void *, size_t *
#define TK_CL_EVENTS uint32_t, const tk_cl_event *, tk_cl_event *
/* Two origins and a region, and then the pitches of rows and of slices on each side. */
#define TK_CL_RECTANGLE const size_t *, const size_t *, const size_t *, size_t, size_t, size_t, size_t

#define TK_CL_FUNCTIONS(X)                                                                                             \
    X(int32_t, clGetPlatformIDs, (uint32_t, tk_cl_platform *, uint32_t *))                                             \
    X(int32_t, clGetDeviceIDs, (tk_cl_platform, uint64_t, uint32_t, tk_cl_device *, uint32_t *))                       \
    X(int32_t, clGetDeviceInfo, (tk_cl_device, TK_CL_QUERY))                                                           \
    X(tk_cl_context, clCreateContext,                                                                                  \
      (const intptr_t *, uint32_t, const tk_cl_device *, void (*)(const char *, const void *, size_t, void *), void *, \
       int32_t *))                                                                                                     \
    X(int32_t, clGetContextInfo, (tk_cl_context, TK_CL_QUERY))                                                         \
    X(int32_t, clRetainContext, (tk_cl_context))                                                                       \
    X(int32_t, clReleaseContext, (tk_cl_context))                                                                      \
    X(tk_cl_program, clCreateProgramWithSource, (tk_cl_context, uint32_t, const char **, const size_t *, int32_t *))   \
    X(tk_cl_program, clCreateProgramWithBinary,                                                                        \
      (tk_cl_context, uint32_t, const tk_cl_device *, const size_t *, const unsigned char **, int32_t *, int32_t *))   \
    X(int32_t, clBuildProgram,                                                                                         \
      (tk_cl_program, uint32_t, const tk_cl_device *, const char *, void (*)(tk_cl_program, void *), void *))          \
    X(int32_t, clGetProgramInfo, (tk_cl_program, TK_CL_QUERY))                                                         \
    X(int32_t, clGetProgramBuildInfo, (tk_cl_program, tk_cl_device, TK_CL_QUERY))                                      \
    X(int32_t, clReleaseProgram, (tk_cl_program))                                                                      \
    X(tk_cl_kernel, clCreateKernel, (tk_cl_program, const char *, int32_t *))                                          \
    X(int32_t, clGetKernelWorkGroupInfo, (tk_cl_kernel, tk_cl_device, TK_CL_QUERY))                                    \
    X(int32_t, clSetKernelArg, (tk_cl_kernel, uint32_t, size_t, const void *))                                         \
    X(int32_t, clReleaseKernel, (tk_cl_kernel))                                                                        \
    X(tk_cl_buffer, clCreateBuffer, (tk_cl_context, uint64_t, size_t, void *, int32_t *))                              \
    X(int32_t, clGetMemObjectInfo, (tk_cl_buffer, TK_CL_QUERY))                                                        \
    X(int32_t, clReleaseMemObject, (tk_cl_buffer))                                                                     \
    X(tk_cl_queue, clCreateCommandQueue, (tk_cl_context, tk_cl_device, uint64_t, int32_t *))                           \
    X(int32_t, clFlush, (tk_cl_queue))                                                                                 \
    X(int32_t, clFinish, (tk_cl_queue))                                                                                \
    X(int32_t, clReleaseCommandQueue, (tk_cl_queue))                                                                   \
    X(int32_t, clGetEventProfilingInfo, (tk_cl_event, TK_CL_QUERY))                                                    \
    X(int32_t, clReleaseEvent, (tk_cl_event))                                                                          \
    X(int32_t, clEnqueueMarkerWithWaitList, (tk_cl_queue, TK_CL_EVENTS))                                               \
    X(int32_t, clEnqueueBarrierWithWaitList, (tk_cl_queue, TK_CL_EVENTS))                                              \
    X(int32_t, clEnqueueReadBuffer, (tk_cl_queue, tk_cl_buffer, uint32_t, size_t, size_t, void *, TK_CL_EVENTS))       \
    X(int32_t, clEnqueueWriteBuffer,                                                                                   \
      (tk_cl_queue, tk_cl_buffer, uint32_t, size_t, size_t, const void *, TK_CL_EVENTS))                               \
    X(int32_t, clEnqueueWriteBufferRect,                                                                               \
      (tk_cl_queue, tk_cl_buffer, uint32_t, TK_CL_RECTANGLE, const void *, TK_CL_EVENTS))                              \
    X(int32_t, clEnqueueReadBufferRect, (tk_cl_queue, tk_cl_buffer, uint32_t, TK_CL_RECTANGLE, void *, TK_CL_EVENTS))  \
    X(int32_t, clEnqueueFillBuffer, (tk_cl_queue, tk_cl_buffer, const void *, size_t, size_t, size_t, TK_CL_EVENTS))   \
    X(int32_t, clEnqueueCopyBuffer, (tk_cl_queue, tk_cl_buffer, tk_cl_buffer, size_t, size_t, size_t, TK_CL_EVENTS))   \
    X(void *, clEnqueueMapBuffer,                                                                                      \
      (tk_cl_queue, tk_cl_buffer, uint32_t, uint64_t, size_t, size_t, TK_CL_EVENTS, int32_t *))                        \
    X(int32_t, clEnqueueUnmapMemObject, (tk_cl_queue, tk_cl_buffer, void *, TK_CL_EVENTS))                             \
    X(int32_t, clEnqueueNDRangeKernel,                                                                                 \
      (tk_cl_queue, tk_cl_kernel, uint32_t, const size_t *, const size_t *, const size_t *, TK_CL_EVENTS))
