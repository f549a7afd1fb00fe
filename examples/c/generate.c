/* generate MODEL.gguf COUNT ID...: continue token ids greedily, and print the text. */
#include <stdio.h>
#include <stdlib.h>

#include "svdllm.h"

static void check(svdllm_status status) {
    if (status == SVDLLM_OK) return;
    fprintf(stderr, "%s\n", svdllm_status_text(status));
    exit(1);
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: generate MODEL.gguf COUNT ID...\n");
        return 2;
    }
    svdllm_model *model;
    svdllm_context *context;
    check(svdllm_open(argv[1], &model));
    check(svdllm_context_new(model, 0, 0, &context));

    int32_t count = argc - 3, *prompt = calloc((size_t)count, sizeof *prompt), token;
    for (int32_t i = 0; prompt && i < count; i++) prompt[i] = atoi(argv[3 + i]);
    check(svdllm_feed(context, prompt, count));
    free(prompt);

    svdllm_sampling greedy = {.temperature = 0, .top_p = 1, .repeat_penalty = 1};
    for (int left = atoi(argv[2]); left > 0; left--) {
        const char *text;
        size_t size;
        check(svdllm_sample(context, &greedy, &token));
        if (svdllm_is_stop(model, token)) break;
        check(svdllm_token_text(model, token, &text, &size));
        fwrite(text, 1, size, stdout);
        fflush(stdout);
        if (svdllm_feed(context, &token, 1) == SVDLLM_CONTEXT_FULL) break;
    }
    svdllm_context_free(context);
    svdllm_close(model);
    return 0;
}
