/* Run a GGUF file that svdllm-export wrote. docs/apps.md is the guide.
 *
 * No function aborts: each reports a status. A model may serve several contexts on several threads. One context is
 * for one thread at a time. */
#ifndef SVDLLM_H
#define SVDLLM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    SVDLLM_OK = 0,
    SVDLLM_ARGUMENT = 1,     /* a null pointer, or a value out of range */
    SVDLLM_IO = 2,           /* the file cannot be opened or mapped; see errno */
    SVDLLM_DAMAGED = 3,      /* it is not a whole, sound svdllm file */
    SVDLLM_VERSION = 4,      /* it is newer than this library, or too old to hold what was asked for */
    SVDLLM_MEMORY = 5,
    SVDLLM_CONTEXT_FULL = 6, /* nothing was fed */
    SVDLLM_NOT_FINITE = 7    /* the weights are damaged or collapsed */
} svdllm_status;

typedef struct svdllm_model svdllm_model;
typedef struct svdllm_context svdllm_context;

typedef struct {
    float temperature;    /* 0 always takes the likeliest token */
    int32_t top_k;        /* 0 for all */
    float top_p;
    /* Divides the positive logits, and multiplies the negative ones, of the last 64 tokens fed, the prompt's
     * included, as in llama.cpp. 1 is off, and so is 0. It must be finite and not negative, and it applies at
     * temperature 0 too. */
    float repeat_penalty;
} svdllm_sampling;

const char *svdllm_status_text(svdllm_status status);
/* The kernels in use: the fastest that this processor runs, or those that the variable SVDLLM_ISA names. */
const char *svdllm_instruction_set(void);

/* The file is mapped, and must not change while it is open. */
svdllm_status svdllm_open(const char *path, svdllm_model **model);
/* A file inside another, such as an uncompressed APK asset. The descriptor may be closed afterwards. */
svdllm_status svdllm_open_fd(int fd, int64_t offset, int64_t length, svdllm_model **model);
/* Read the whole file and compare it with its checksum: SVDLLM_DAMAGED if they differ, and SVDLLM_VERSION for a file of
 * format version 1 or 2, which has none. Opening reads no weights, so call this once after a download or a copy. */
svdllm_status svdllm_verify(const svdllm_model *model);
/* The model lasts until its contexts are freed too. */
void svdllm_close(svdllm_model *model);

int32_t svdllm_vocab_size(const svdllm_model *model);
int32_t svdllm_max_context(const svdllm_model *model);
/* Whether this token ends the model's turn. */
int svdllm_is_stop(const svdllm_model *model, int32_t token);
/* The UTF-8 bytes that a token adds, with no terminator. A character can span tokens. Special tokens add none. */
svdllm_status svdllm_token_text(const svdllm_model *model, int32_t token, const char **text, size_t *size);
/* The bytes of a metadata value or a tensor, such as "tokenizer.chat_template", "tokenizer.special_tokens" or
 * "tokenizer.json.zlib". SVDLLM_ARGUMENT if there is none. */
svdllm_status svdllm_entry(const svdllm_model *model, const char *name, const void **data, size_t *size);

/* Threads of 0 means the fast cores. A length of 0 means the model's, at most 8,192 tokens. */
svdllm_status svdllm_context_new(svdllm_model *model, int32_t threads, int32_t length, svdllm_context **context);
void svdllm_context_free(svdllm_context *context);

/* Add tokens after those fed so far. */
svdllm_status svdllm_feed(svdllm_context *context, const int32_t *ids, int32_t count);
/* One logit for each token of the vocabulary, valid until the next feed. Null before a feed and after a rewind. */
const float *svdllm_logits(const svdllm_context *context);
/* Draw from those logits; feed the token to go on. Null `sampling` means {0.7, 40, 0.95, 1}. */
svdllm_status svdllm_sample(svdllm_context *context, const svdllm_sampling *sampling, int32_t *token);
/* Without this, every context draws differently. */
void svdllm_seed(svdllm_context *context, uint64_t seed);
int32_t svdllm_position(const svdllm_context *context);
/* Keep only the first `position` tokens. */
svdllm_status svdllm_rewind(svdllm_context *context, int32_t position);
/* Forget all tokens fed. */
void svdllm_reset(svdllm_context *context);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
