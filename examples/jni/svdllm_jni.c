/* The native half of svdllm.Session. A status other than SVDLLM_OK becomes an IllegalStateException. */
#include <jni.h>
#include <stdlib.h>

#include "svdllm.h"

#define METHOD(type, name) JNIEXPORT type JNICALL Java_svdllm_Session_##name
#define SESSION ((Session *)(intptr_t)handle)

typedef struct {
    svdllm_model *model;
    svdllm_context *context;
} Session;

static int failed(JNIEnv *env, svdllm_status status) {
    if (status) (*env)->ThrowNew(env, (*env)->FindClass(env, "java/lang/IllegalStateException"), svdllm_status_text(status));
    return status != SVDLLM_OK;
}

static jlong start(JNIEnv *env, svdllm_status status, svdllm_model *model, jint threads, jint length) {
    Session *session = calloc(1, sizeof *session);
    if (!status) status = session ? svdllm_context_new(model, threads, length, &session->context) : SVDLLM_MEMORY;
    if (failed(env, status)) {
        svdllm_close(model);
        free(session);
        return 0;
    }
    session->model = model;
    return (jlong)(intptr_t)session;
}

METHOD(jlong, open)(JNIEnv *env, jclass class, jbyteArray path, jint threads, jint length) {
    svdllm_model *model;
    jbyte *bytes = (*env)->GetByteArrayElements(env, path, NULL);
    svdllm_status status = svdllm_open((const char *)bytes, &model);
    (*env)->ReleaseByteArrayElements(env, path, bytes, JNI_ABORT);
    return start(env, status, model, threads, length);
}

METHOD(jlong, openFd)(JNIEnv *env, jclass class, jint fd, jlong offset, jlong size, jint threads, jint length) {
    svdllm_model *model;
    svdllm_status status = svdllm_open_fd(fd, offset, size, &model);
    return start(env, status, model, threads, length);
}

METHOD(void, feed)(JNIEnv *env, jclass class, jlong handle, jintArray ids) {
    jint *values = (*env)->GetIntArrayElements(env, ids, NULL);
    svdllm_status status = svdllm_feed(SESSION->context, values, (*env)->GetArrayLength(env, ids));
    (*env)->ReleaseIntArrayElements(env, ids, values, JNI_ABORT);
    failed(env, status);
}

METHOD(jint, sample)(JNIEnv *env, jclass class, jlong handle, jfloat temperature, jint top_k, jfloat top_p, jfloat penalty) {
    int32_t token = 0;
    failed(env, svdllm_sample(SESSION->context, &(svdllm_sampling){temperature, top_k, top_p, penalty}, &token));
    return token;
}

METHOD(jboolean, isStop)(JNIEnv *env, jclass class, jlong handle, jint token) {
    return (jboolean)svdllm_is_stop(SESSION->model, token);
}

METHOD(jbyteArray, bytes)(JNIEnv *env, jclass class, jlong handle, jint token) {
    const char *text;
    size_t size;
    if (failed(env, svdllm_token_text(SESSION->model, token, &text, &size))) return NULL;
    jbyteArray result = (*env)->NewByteArray(env, (jsize)size);
    if (result) (*env)->SetByteArrayRegion(env, result, 0, (jsize)size, (const jbyte *)text);
    return result;
}

METHOD(void, reset)(JNIEnv *env, jclass class, jlong handle) { svdllm_reset(SESSION->context); }

METHOD(void, free)(JNIEnv *env, jclass class, jlong handle) {
    svdllm_context_free(SESSION->context);
    svdllm_close(SESSION->model);
    free(SESSION);
}
