/* Open and map a file, and answer questions about its tokens. */
#include "internal.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

const char *svdllm_status_text(svdllm_status status) {
    switch (status) {
    case SVDLLM_OK: return "no error";
    case SVDLLM_ARGUMENT: return "an argument is null or out of range";
    case SVDLLM_IO: return "the file cannot be opened or mapped";
    case SVDLLM_DAMAGED: return "the file is damaged, or svdllm-export did not write it for --target gguf";
    case SVDLLM_VERSION: return "the file's format version does not allow this; export it again or update the library";
    case SVDLLM_MEMORY: return "out of memory";
    case SVDLLM_CONTEXT_FULL: return "the context is full";
    case SVDLLM_NOT_FINITE: return "the logits are not finite, so the file is damaged or collapsed";
    }
    return "unknown status";
}

static size_t piece_end(const svdllm_model *model, int64_t token) {
    uint32_t end = 0;
    if (token >= 0) memcpy(&end, model->piece_ends.data + 4 * token, 4);
    return end;
}

static svdllm_status check(svdllm_model *model) {
    model->stops = svdllm_find(model, "tokenizer.stop_token_ids");
    model->pieces = svdllm_find(model, "tokenizer.pieces");
    model->piece_ends = svdllm_find(model, "tokenizer.piece_ends");
    if (model->stops.size % 8 || !model->pieces.data != !model->piece_ends.data) return SVDLLM_DAMAGED;
    for (int64_t token = 0; token < (int64_t)model->piece_ends.size / 4; token++) {
        size_t end = piece_end(model, token);
        if (end < piece_end(model, token - 1) || end > model->pieces.size) return SVDLLM_DAMAGED;
    }
    svdllm_context *trial = NULL; /* planning one checks every tensor */
    svdllm_status status = svdllm_context_new(model, 1, 1, &trial);
    svdllm_context_free(trial);
    return status;
}

svdllm_status svdllm_open_fd(int fd, int64_t offset, int64_t length, svdllm_model **out) {
    struct stat facts;
    if (!out) return SVDLLM_ARGUMENT;
    *out = NULL;
    if (offset < 0 || length < 0) return SVDLLM_ARGUMENT;
    if (fstat(fd, &facts) || !S_ISREG(facts.st_mode)) return SVDLLM_IO;
    if (!length || length > facts.st_size - offset) return SVDLLM_DAMAGED;
    svdllm_model *model = calloc(1, sizeof *model);
    if (!model) return SVDLLM_MEMORY;
    int64_t before = offset % sysconf(_SC_PAGESIZE);
    model->holders = 1;
    model->mapped = (size_t)(before + length);
    model->mapping = mmap(NULL, model->mapped, PROT_READ, MAP_PRIVATE, fd, offset - before);
    if (model->mapping == MAP_FAILED) {
        free(model);
        return SVDLLM_IO;
    }
    model->file = (Span){(uint8_t *)model->mapping + before, (size_t)length};
    svdllm_status status = svdllm_read_directory(model);
    if (!status) status = check(model);
    if (status) svdllm_close(model);
    else *out = model;
    return status;
}

svdllm_status svdllm_open(const char *path, svdllm_model **out) {
    struct stat facts;
    if (!path || !out) return SVDLLM_ARGUMENT;
    *out = NULL;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return SVDLLM_IO;
    svdllm_status status = fstat(fd, &facts) ? SVDLLM_IO : svdllm_open_fd(fd, 0, facts.st_size, out);
    close(fd);
    return status;
}

void svdllm_close(svdllm_model *model) {
    if (!model || --model->holders) return;
    munmap(model->mapping, model->mapped);
    free(model->directory);
    free(model);
}

int32_t svdllm_vocab_size(const svdllm_model *model) { return model ? model->vocab : 0; }
int32_t svdllm_max_context(const svdllm_model *model) { return model ? model->max_context : 0; }

int svdllm_is_stop(const svdllm_model *model, int32_t token) {
    int64_t wanted = token;
    for (size_t at = 0; model && at < model->stops.size; at += 8) {
        if (!memcmp(model->stops.data + at, &wanted, 8)) return 1;
    }
    return 0;
}

svdllm_status svdllm_token_text(const svdllm_model *model, int32_t token, const char **text, size_t *size) {
    if (!model || !text || !size || token < 0 || token >= model->vocab) return SVDLLM_ARGUMENT;
    if (!model->pieces.data) return SVDLLM_VERSION;
    int listed = (size_t)token < model->piece_ends.size / 4; /* a model may have more rows than tokens */
    *text = (const char *)model->pieces.data + (listed ? piece_end(model, token - 1) : 0);
    *size = listed ? piece_end(model, token) - piece_end(model, token - 1) : 0;
    return SVDLLM_OK;
}

svdllm_status svdllm_entry(const svdllm_model *model, const char *name, const void **data, size_t *size) {
    if (!model || !name || !data || !size) return SVDLLM_ARGUMENT;
    Span found = svdllm_find(model, name);
    *data = found.data;
    *size = found.size;
    return found.data ? SVDLLM_OK : SVDLLM_ARGUMENT;
}
