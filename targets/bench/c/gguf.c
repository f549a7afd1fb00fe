/* The runner on our own library. */
#include "runner.h"

static svdllm_context *context;

static void check(svdllm_status status) {
    if (status) fail("svdllm", svdllm_status_text(status));
}

int backend_open(char **arguments, int threads, int length, const char **name) {
    svdllm_model *model;
    check(svdllm_open(arguments[0], &model));
    check(svdllm_context_new(model, threads, length, &context));
    *name = svdllm_instruction_set();
    return svdllm_vocab_size(model);
}

const float *backend_feed(const int32_t *ids, int count, int position) {
    check(svdllm_rewind(context, position));
    check(svdllm_feed(context, ids, count));
    return svdllm_logits(context);
}
