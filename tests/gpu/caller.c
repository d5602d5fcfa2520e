/* A program with OpenCL objects of its own, which runs the plan of handwritten_plan.py through the C API. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <assert.h>
#include <math.h>
#include <string.h>

#include "net.h"

enum { N = 70 };

static void fill(float *x, float *z, int seed) {
    for (int i = 0; i < N; i++) x[i] = (float)(i + seed), z[i] = (float)-i;
}

static void check(const float *late, int seed) {
    for (int i = 0; i < N; i++) assert(late[i] == 5 * i + 6 * seed);
}

static void use_the_contexts_buffers(net_context *context) {
    for (int seed = 0; seed < 3; seed++) {
        float *x = net_context_input_buffer(context, 0), z[N], early[N];
        fill(x, z, seed);
        void *outputs[] = {early, net_context_output_buffer(context, 1)};
        assert(net_context_run(context, (const void *[]){x, z}, outputs, NULL, 0) == TENSORKILN_OK);
        assert(early[1] == 6 + 6 * seed);
        check(net_context_output_buffer(context, 1), seed);
    }
    assert(!net_context_input_buffer(context, 2) && !net_context_output_buffer(context, -1));
}

static void use_own_buffers(net_context *context, cl_context owner, cl_device_id device) {
    cl_command_queue queue = clCreateCommandQueue(owner, device, 0, NULL);
    float x[N], z[N], late[N];
    void *buffers[5];
    for (int i = 0; i < 5; i++) buffers[i] = clCreateBuffer(owner, CL_MEM_READ_WRITE, sizeof x - (i == 4), NULL, NULL);
    const void *inputs[] = {buffers[0], buffers[1]};
    for (int seed = 0; seed < 4; seed++) {
        fill(x, z, seed);
        if (seed == 2) x[0] = NAN;
        clEnqueueWriteBuffer(queue, buffers[0], CL_FALSE, 0, sizeof x, x, 0, NULL, NULL);
        clEnqueueWriteBuffer(queue, buffers[1], CL_FALSE, 0, sizeof z, z, 0, NULL, NULL);
        assert(net_context_enqueue(context, inputs, buffers + 2, queue) == TENSORKILN_OK);
        clEnqueueReadBuffer(queue, buffers[3], CL_TRUE, 0, sizeof late, late, 0, NULL, NULL);
        if (seed != 2) check(late, seed);
        if (seed > 0) assert(net_context_finish(context) == (seed == 2 ? TENSORKILN_RUN_FAILED : TENSORKILN_OK));
    }
    assert(net_context_enqueue(context, inputs, buffers + 3, queue) == TENSORKILN_BAD_ARGUMENT);
    assert(strstr(net_context_message(context), "too small"));
    for (int i = 0; i < 5; i++) clReleaseMemObject(buffers[i]);
    clReleaseCommandQueue(queue);
}

int main(void) {
    cl_platform_id platform;
    cl_device_id device;
    assert(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context owner = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);

    net_model *model;
    net_context *context;
    char text[256];
    tensorkiln_open_options options = {.message = text, .message_size = 33, .device = 9, .device_context = owner};
    assert(net_model_open("absent", &options, &model) == TENSORKILN_UNREADABLE_FILE && strlen(text) == 32);
    assert(net_model_open("net.weights", &options, &model) == TENSORKILN_NO_DEVICE && !model);
    assert(!strcmp(text, "there is no OpenCL device number"));
    options.device = 0;
    assert(net_model_open("net.weights", &options, &model) == TENSORKILN_OK);
    clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof text, text, NULL);
    assert(!strcmp(net_model_device_name(model), text) && !strcmp(net_describe()->instruction_set, "opencl"));

    size_t workspace_size = 1;
    assert(net_context_create(model, NULL, &context) == TENSORKILN_OK && !net_context_input_buffer(context, 0));
    assert(net_context_enqueue(context, NULL, NULL, NULL) == TENSORKILN_BAD_ARGUMENT);
    assert(net_context_finish(context) == TENSORKILN_OK);
    assert(net_context_prepare(context, (int64_t[]){N}, &workspace_size) == TENSORKILN_OK && workspace_size == 0);
    use_the_contexts_buffers(context);
    use_own_buffers(context, owner, device);
    use_the_contexts_buffers(context);
    net_context_destroy(context);
    net_model_close(model);
    return clReleaseContext(owner);
}
