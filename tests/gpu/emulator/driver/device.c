/* The device, its context, errors, and what the tests can set and see. */
#include "driver.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#define INITIAL_VALUE(name, initial) .name = initial,
Settings emulator_settings = {SETTINGS(INITIAL_VALUE)};
EXPORTED int emulator_live_objects;
EXPORTED char emulator_log[1 << 16], emulator_misuse[MESSAGE_BYTES];

_Thread_local int context_depth;
static _Thread_local struct { CUresult error; char text[MESSAGE_BYTES]; } explained;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

__attribute__((constructor)) static void read_environment(void) {
    const char *text;
#define READ_SETTING(name, initial) if ((text = getenv("PTX_EMULATOR_" #name))) emulator_settings.name = atoll(text);
    SETTINGS(READ_SETTING)
}

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *held) { (void)held, pthread_mutex_unlock(&mutex); }

bool is_time_to_fail(void) {
    return emulator_settings.calls_until_failure >= 0 && emulator_settings.calls_until_failure-- == 0;
}

CUresult explain(CUresult error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(explained.text, sizeof explained.text, format, arguments);
    va_end(arguments);
    return explained.error = error;
}

CUresult misuse(const char *function, const char *condition) {
    snprintf(emulator_misuse, sizeof emulator_misuse, "%s requires %s", function, condition);
    return explain(CUDA_ERROR_INVALID_VALUE, "%s", emulator_misuse);
}

void note(const char *word) {
    size_t used = strlen(emulator_log);
    snprintf(emulator_log + used, sizeof emulator_log - used, "%s ", word);
}

void *make(size_t size) { return emulator_live_objects++, calloc(1, size); }
CUresult unmake(void *made) { return emulator_live_objects--, free(made), CUDA_SUCCESS; }

/* For one block, from the CUDA programming guide's table of compute capabilities. */
int most_shared_bytes(void) {
    int64_t capability = emulator_settings.capability;
    if (capability < 80) return (capability == 75 ? 64 : 96) << 10;
    if (capability == 80 || capability == 87) return 163 << 10;
    return (capability >= 90 && capability < 120 ? 227 : 99) << 10;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(!flags);
    return emulator_settings.devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return *text = error == explained.error ? explained.text : "emulated", CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = emulator_settings.driver_version, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
    LOCKED; MAY_FAIL;
    return *count = emulator_settings.devices, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
    LOCKED; MAY_FAIL;
    REQUIRE(number >= 0 && number < emulator_settings.devices);
    return *device = number, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    return snprintf(name, room, "Emulator %d", device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE(device >= 0 && device < emulator_settings.devices);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = emulator_settings.capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = emulator_settings.capability % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = most_shared_bytes(), CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = MULTIPROCESSORS, CUDA_SUCCESS;
    default: return misuse(__func__, "an attribute that the emulator knows");
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOCKED; MAY_FAIL;
    return (void)device, emulator_live_objects++, *context = (CUcontext)&mutex, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    LOCKED;
    return (void)device, emulator_live_objects--, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context);
    return context_depth++, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(context_depth > 0);
    return (void)context, context_depth--, CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    IN_CONTEXT; MAY_FAIL;
    return *device = 0, CUDA_SUCCESS;
}

EXPORTED int emulator_context_depth(void) { return context_depth; }
