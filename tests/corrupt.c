/* corrupt MODEL HEADER_BYTES SCRATCH COUNT: open and use seeded corruptions of a model, and count the outcomes.
 * Every one that opens must fail svdllm_verify.
 *
 * Link with --wrap=mmap and --wrap=munmap: mappings then come from the heap, where AddressSanitizer sees overruns. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "svdllm.h"

void *__wrap_mmap(void *where, size_t size, int protection, int flags, int fd, off_t offset) {
    void *start;
    if (size > 1 << 26 || posix_memalign(&start, 4096, size)) return MAP_FAILED;
    if (fd < 0) return memset(start, 0, size);
    return pread(fd, start, size, offset) < 0 ? MAP_FAILED : start;
}

int __wrap_munmap(void *start, size_t size) {
    free(start);
    return 0;
}

static void use(svdllm_model *model) {
    svdllm_context *context;
    int32_t ids[] = {0, 5, svdllm_vocab_size(model) - 1}, token;
    if (svdllm_context_new(model, 1, 8, &context)) return;
    if (!svdllm_feed(context, ids, 3) && !svdllm_sample(context, NULL, &token)) svdllm_feed(context, &token, 1);
    for (token = 0; token < svdllm_vocab_size(model); token++) {
        static volatile char last;
        const char *text;
        size_t size;
        if (!svdllm_token_text(model, token, &text, &size) && size) last = text[size - 1] + svdllm_is_stop(model, token);
    }
    svdllm_context_free(context);
}

int main(int argc, char **argv) {
    static unsigned char whole[1 << 20], copy[sizeof whole];
    static const uint64_t extremes[] = {0, 1, 16, 32, 255, 65536, 1ull << 31, 1ull << 32, 1ull << 63, ~0ull};
    size_t size = (size_t)read(open(argv[1], O_RDONLY), whole, sizeof whole), header = (size_t)atol(argv[2]);
    int fd = open(argv[3], O_RDWR | O_CREAT, 0600), opened = 0, count = atoi(argv[4]);
    for (int seed = 0; seed < count; seed++) {
        srand((unsigned)seed + 2);
        memcpy(copy, whole, size);
        for (int left = seed % 5 ? 1 + seed % 3 : 0; left; left--) {
            size_t at = (size_t)rand() % (seed % 5 == 4 ? size - 8 : header);
            if (seed % 5 == 1) copy[at] ^= 1 << rand() % 8;
            else if (seed % 5 == 2) copy[at] = (unsigned char)rand();
            else memcpy(copy + at, extremes + rand() % 10, rand() % 2 ? 4 : 8);
        }
        svdllm_model *model;
        int64_t length = seed % 5 ? (int64_t)size : rand() % (int64_t)(seed % 2 ? header : size - 64);
        if (pwrite(fd, copy, size, 0) < 0) return 1;
        if (svdllm_open_fd(fd, 0, length, &model)) continue;
        if (seed % 5 == 0) return 1; /* a truncated file must be refused */
        opened++;
        int is_changed = memcmp(copy, whole, size) != 0;
        if ((svdllm_verify(model) != SVDLLM_OK) != is_changed) return 1;
        use(model);
        svdllm_close(model);
    }
    printf("%d %d\n", opened, count - opened);
    return 0;
}
