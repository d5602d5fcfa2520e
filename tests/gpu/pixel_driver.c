/* A stand-in for the OpenCL library of a Pixel phone, in front of the real one at REAL_LIBRARY.
 *
 * It exports no OpenCL function, and calls its device a GPU. It prints how each program is made and built.
 * In the environment, DRIVER_VERSION and FP_CONFIG are what it reports, and REFUSES_BINARIES fails their builds. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(function) ((__typeof__(function) *)dlsym(real, #function))

static void *real;
static int is_from_binary;

static cl_int device_info(cl_device_id device, cl_device_info query, size_t room, void *answer, size_t *size) {
    cl_int error = REAL(clGetDeviceInfo)(device, query, room, answer, size);
    if (query == CL_DEVICE_TYPE) *(cl_device_type *)answer = CL_DEVICE_TYPE_GPU;
    if (query == CL_DEVICE_SINGLE_FP_CONFIG) *(cl_device_fp_config *)answer = atoi(getenv("FP_CONFIG"));
    if (query == CL_DRIVER_VERSION) snprintf(answer, room, "%s", getenv("DRIVER_VERSION"));
    return error;
}

static cl_program from_source(cl_context context, cl_uint count, const char **texts, const size_t *sizes,
                              cl_int *error) {
    is_from_binary = 0;
    fputs("source\n", stderr);
    return REAL(clCreateProgramWithSource)(context, count, texts, sizes, error);
}

static cl_program from_binary(cl_context context, cl_uint count, const cl_device_id *devices, const size_t *sizes,
                              const unsigned char **binaries, cl_int *statuses, cl_int *error) {
    is_from_binary = 1;
    fputs("binary\n", stderr);
    return REAL(clCreateProgramWithBinary)(context, count, devices, sizes, binaries, statuses, error);
}

static cl_int build(cl_program program, cl_uint count, const cl_device_id *devices, const char *flags,
                    void (*notify)(cl_program, void *), void *user) {
    fprintf(stderr, "flags %s\n", flags);
    if (is_from_binary && getenv("REFUSES_BINARIES")) return CL_INVALID_BINARY;
    return REAL(clBuildProgram)(program, count, devices, flags, notify, user);
}

void enableOpenCL(void) { real = dlopen(REAL_LIBRARY, RTLD_NOW); }

void *loadOpenCLPointer(const char *name) {
    if (!real) return NULL;
    if (!strcmp(name, "clGetDeviceInfo")) return device_info;
    if (!strcmp(name, "clCreateProgramWithSource")) return from_source;
    if (!strcmp(name, "clCreateProgramWithBinary")) return from_binary;
    if (!strcmp(name, "clBuildProgram")) return build;
    return dlsym(real, name);
}
