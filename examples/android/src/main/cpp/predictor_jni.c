/* The native half of Predictor.java. It reads the model's description, so it fits any model of this name. */
#include <jni.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "predictor.h"

#define METHOD(type, name) JNIEXPORT type JNICALL Java_com_example_tensorkiln_Predictor_##name

static const char BAD_ARGUMENT[] = "java/lang/IllegalArgumentException", FAILED[] = "java/lang/IllegalStateException";

typedef struct {
    void *weights_copy;
    tensorkiln_pool *pool;
    predictor_model *model;
    predictor_context *context;
    void *workspace;
    size_t workspace_size;
} session;

static session *session_of(jlong handle) { return (session *)(intptr_t)handle; }

/* JNI wants modified UTF-8, which a tensor's name need not be. */
static void raise_error(JNIEnv *env, const char *class_name, const char *message) {
    char ascii[512] = {0};
    for (size_t i = 0; message[i] && i < sizeof ascii - 1; i++) ascii[i] = message[i] & 0x80 ? '?' : message[i];
    (*env)->ThrowNew(env, (*env)->FindClass(env, class_name), ascii);
}

static void *allocate(size_t size) {
    void *memory;
    return posix_memalign(&memory, TENSORKILN_ALIGNMENT, size + 1) ? NULL : memory;
}

static void release(session *self) {
    if (!self) return;
    predictor_context_destroy(self->context);
    predictor_model_close(self->model);
    predictor_pool_destroy(self->pool);
    free(self->workspace);
    free(self->weights_copy);
    free(self);
}

static tensorkiln_status start(session *self, const void *weights, size_t size, int32_t threads) {
    if ((uintptr_t)weights % TENSORKILN_ALIGNMENT) { /* An APK aligns its assets to only 4 bytes by default. */
        if (!(self->weights_copy = allocate(size))) return TENSORKILN_NO_RESOURCES;
        weights = memcpy(self->weights_copy, weights, size);
    }
    tensorkiln_status status = predictor_pool_create(threads, &self->pool);
    tensorkiln_open_options options = {.pool = self->pool};
    if (status == TENSORKILN_OK) status = predictor_model_open_memory(weights, size, &options, &self->model);
    if (status == TENSORKILN_OK) status = predictor_context_create(self->model, self->pool, &self->context);
    return status;
}

METHOD(jlong, nativeOpen)(JNIEnv *env, jclass owner, jobject weights, jint threads) {
    const void *address = (*env)->GetDirectBufferAddress(env, weights);
    if (!address) return raise_error(env, BAD_ARGUMENT, "the weights must be in a direct buffer"), 0;
    session *self = calloc(1, sizeof *self);
    size_t size = (size_t)(*env)->GetDirectBufferCapacity(env, weights);
    tensorkiln_status status = self ? start(self, address, size, threads) : TENSORKILN_NO_RESOURCES;
    if (status == TENSORKILN_OK) return (jlong)(intptr_t)self;
    release(self);
    return raise_error(env, FAILED, predictor_status_message(status)), 0;
}

METHOD(void, nativeClose)(JNIEnv *env, jclass owner, jlong handle) { release(session_of(handle)); }

METHOD(void, nativePrepare)(JNIEnv *env, jclass owner, jlong handle, jlongArray dimensions) {
    session *self = session_of(handle);
    jsize count = (*env)->GetArrayLength(env, dimensions);
    if (count != 0 && count != predictor_DIMENSION_COUNT) {
        raise_error(env, BAD_ARGUMENT, "give one size for each dimension that predictor.h lists, or none");
        return;
    }
    int64_t sizes[predictor_DIMENSION_COUNT + 1];
    for (int i = 0; i < predictor_DIMENSION_COUNT; i++) sizes[i] = predictor_describe()->dimensions[i]->typical;
    (*env)->GetLongArrayRegion(env, dimensions, 0, count, (jlong *)sizes);
    size_t needed;
    if (predictor_context_prepare(self->context, sizes, &needed) != TENSORKILN_OK) {
        raise_error(env, BAD_ARGUMENT, predictor_context_message(self->context));
    } else if (!self->workspace || needed > self->workspace_size) {
        free(self->workspace);
        self->workspace = allocate(needed);
        self->workspace_size = self->workspace ? needed : 0;
        if (!self->workspace) raise_error(env, FAILED, predictor_status_message(TENSORKILN_NO_RESOURCES));
    }
}

METHOD(jlongArray, nativeOutputShape)(JNIEnv *env, jclass owner, jlong handle, jint index) {
    const int64_t *shape = predictor_context_output_shape(session_of(handle)->context, index);
    if (!shape) return raise_error(env, FAILED, "there is no such output, or prepare has not been called"), NULL;
    jsize rank = predictor_describe()->outputs[index]->rank;
    jlongArray result = (*env)->NewLongArray(env, rank);
    if (result) (*env)->SetLongArrayRegion(env, result, 0, rank, (const jlong *)shape);
    return result;
}

/* Finds the buffers' addresses, or throws. The library cannot see their sizes, so those are checked here. */
static bool locate(JNIEnv *env, const session *self, jobjectArray buffers, bool are_inputs, void **addresses) {
    const tensorkiln_description *model = predictor_describe();
    int32_t count = are_inputs ? model->input_count : model->output_count;
    if ((*env)->GetArrayLength(env, buffers) != count)
        return raise_error(env, BAD_ARGUMENT, "give one buffer for each tensor that predictor.h lists"), false;
    for (int32_t i = 0; i < count; i++) {
        const tensorkiln_tensor *tensor = (are_inputs ? model->inputs : model->outputs)[i];
        const int64_t *shape = are_inputs ? predictor_context_input_shape(self->context, i)
                                          : predictor_context_output_shape(self->context, i);
        if (!shape) return raise_error(env, FAILED, "prepare has not been called"), false;
        long long bytes = tensor->element_size;
        for (int32_t axis = 0; axis < tensor->rank; axis++) bytes *= shape[axis];
        jobject buffer = (*env)->GetObjectArrayElement(env, buffers, i);
        addresses[i] = buffer ? (*env)->GetDirectBufferAddress(env, buffer) : NULL;
        bool fits = buffer && (*env)->GetDirectBufferCapacity(env, buffer) >= bytes;
        (*env)->DeleteLocalRef(env, buffer);
        if (!fits || (uintptr_t)addresses[i] % (size_t)tensor->element_size) {
            char text[256];
            snprintf(text, sizeof text, "%.150s needs an aligned direct buffer of %lld bytes", tensor->name, bytes);
            return raise_error(env, BAD_ARGUMENT, text), false;
        }
    }
    return true;
}

METHOD(void, nativeRun)(JNIEnv *env, jclass owner, jlong handle, jobjectArray inputs, jobjectArray outputs) {
    session *self = session_of(handle);
    void *sources[predictor_INPUT_COUNT + 1], *results[predictor_OUTPUT_COUNT + 1];
    if (!locate(env, self, inputs, true, sources) || !locate(env, self, outputs, false, results)) return;
    const void *const *readable = (const void *const *)sources;
    if (predictor_context_run(self->context, readable, results, self->workspace, self->workspace_size))
        raise_error(env, FAILED, predictor_context_message(self->context));
}
