/* The runner on stock ONNX Runtime. After the graph's path come the library's, then vocab, blocks, heads and width.
 *
 * Its wheel ships no header. The C API is a table of functions that only ever grows, so their places are fixed. */
#include "runner.h"

#include <dlfcn.h>
#include <stdio.h>

enum { ERROR_MESSAGE = 2, CREATE_ENV = 3, DISABLE_TELEMETRY = 6, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10,
       SET_THREADS = 24, WRAP_TENSOR = 49, CPU_MEMORY = 69, RELEASE_VALUE = 96 };
enum { API_VERSION = 17, FLOAT = 1, INT64 = 7, LOG_ERRORS = 3, INPUTS = 3 };

static void *const *api;
static void *session, *memory, **inputs, **outputs;
static char **input_names, **output_names;
static size_t caches;
static int64_t *tokens, *mask, *positions;
static float *logits;

#define CALL(place, types, ...) check(((void *(*)types)api[place])(__VA_ARGS__))

static void check(void *status) {
    if (status) fail("ONNX Runtime", ((const char *(*)(void *))api[ERROR_MESSAGE])(status));
}

static void *zeros(size_t count, size_t size) {
    void *data = calloc(count, size);
    if (!data) fail("runner", "out of memory");
    return data;
}

static void *tensor(void *data, int type, size_t rank, const int64_t *shape) {
    size_t size = type == FLOAT ? 4 : 8;
    void *value;
    for (size_t axis = 0; axis < rank; axis++) size *= (size_t)shape[axis];
    CALL(WRAP_TENSOR, (const void *, void *, size_t, const int64_t *, size_t, int, void **), memory,
         data ? data : zeros(size, 1), size, shape, rank, type, &value);
    return value;
}

static char *cache_name(const char *prefix, size_t cache) {
    char *name = zeros(64, 1);
    snprintf(name, 64, "%s.%zu.%s", prefix, cache / 2, cache % 2 ? "value" : "key");
    return name;
}

int backend_open(char **arguments, int threads, int context, const char **name) {
    struct Base { void *const *(*api)(uint32_t); const char *(*version)(void); };
    void *environment, *options;
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) fail("cannot load ONNX Runtime", dlerror());
    const struct Base *base = ((const struct Base *(*)(void))dlsym(library, "OrtGetApiBase"))();
    api = base->api(API_VERSION);
    *name = base->version();
    CALL(CREATE_ENV, (int, const char *, void **), LOG_ERRORS, "svdllm", &environment);
    CALL(DISABLE_TELEMETRY, (void *), environment);
    CALL(CREATE_OPTIONS, (void **), &options);
    CALL(SET_THREADS, (void *, int), options, threads);
    CALL(CREATE_SESSION, (void *, const char *, void *, void *), environment, arguments[0], options, &session);
    CALL(CPU_MEMORY, (int, int, void *), 0, 0, &memory);

    int vocab = atoi(arguments[2]);
    caches = 2 * (size_t)atoi(arguments[3]);
    inputs = zeros(INPUTS + caches, 8);
    input_names = zeros(INPUTS + caches, 8);
    outputs = zeros(1 + caches, 8);
    output_names = zeros(1 + caches, 8);
    input_names[0] = "input_ids";
    input_names[1] = "attention_mask";
    input_names[2] = "position_ids";
    output_names[0] = "logits";
    logits = zeros((size_t)vocab, 4);
    outputs[0] = tensor(logits, FLOAT, 3, (int64_t[]){1, 1, vocab});
    for (size_t cache = 0; cache < caches; cache++) { /* past and present share a buffer */
        int64_t shape[] = {1, atoi(arguments[4]), context, atoi(arguments[5])};
        inputs[INPUTS + cache] = outputs[1 + cache] = tensor(NULL, FLOAT, 4, shape);
        input_names[INPUTS + cache] = cache_name("past_key_values", cache);
        output_names[1 + cache] = cache_name("present", cache);
    }
    tokens = zeros((size_t)context, 8);
    mask = zeros((size_t)context, 8);
    positions = zeros((size_t)context, 8);
    for (int at = 0; at < context; at++) {
        mask[at] = 1;
        positions[at] = at;
    }
    return vocab;
}

const float *backend_feed(const int32_t *ids, int count, int position) {
    for (int at = 0; at < count; at++) tokens[at] = ids[at];
    inputs[0] = tensor(tokens, INT64, 2, (int64_t[]){1, count});
    inputs[1] = tensor(mask, INT64, 2, (int64_t[]){1, position + count});
    inputs[2] = tensor(positions + position, INT64, 2, (int64_t[]){1, count});
    CALL(RUN, (const void *, void *, char **, void **, size_t, char **, size_t, void **), session, NULL, input_names,
         inputs, INPUTS + caches, output_names, 1 + caches, outputs);
    for (int input = 0; input < INPUTS; input++) ((void (*)(void *))api[RELEASE_VALUE])(inputs[input]);
    return logits;
}
