/* runner THREADS SCHEDULE LOGITS MODEL [...]: feed a schedule of tokens, and print what each feed took.
 *
 * A schedule is int32: the stride between the logits to save, a count of ids, the ids, and then the feeds. */
#include "runner.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>

typedef struct {
    int32_t start, stop, saves_logits;
} Feed;

void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static long peak_kilobytes(void) {
    char line[256];
    long peak = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &peak);
    return peak;
}

static int32_t next_number(FILE *schedule) {
    int32_t number;
    if (fread(&number, sizeof number, 1, schedule) != 1) fail("cannot read the schedule", "it is cut short");
    return number;
}

static void save_logits(const float *logits, int vocab, int stride, FILE *saved) {
    for (int token = 0; token < vocab; token += stride) fwrite(logits + token, sizeof *logits, 1, saved);
    if (fflush(saved) || ferror(saved)) fail("cannot save the logits", strerror(errno));
}

int main(int argc, char **argv) {
    if (argc < 5) fail("usage", "runner THREADS SCHEDULE LOGITS MODEL");
    FILE *schedule = fopen(argv[2], "rb");
    if (!schedule) fail("cannot read the schedule", strerror(errno));
    FILE *saved = fopen(argv[3], "wb");
    if (!saved) fail("cannot save the logits", strerror(errno));
    int32_t stride = next_number(schedule);
    int32_t count = next_number(schedule);
    int32_t *ids = calloc((size_t)count, sizeof *ids);
    if (!ids) fail("runner", "out of memory");
    for (int32_t at = 0; at < count; at++) ids[at] = next_number(schedule);

    const char *name;
    int threads = svdllm_threads(atoi(argv[1]), 1);
    int vocab = backend_open(argv + 4, threads, count, &name);
    setvbuf(stdout, NULL, _IOFBF, 1 << 16);
    printf("engine %s\nthreads %d\n", name, threads);
    for (Feed feed; fread(&feed, sizeof feed, 1, schedule);) {
        double began = now();
        const float *logits = backend_feed(ids + feed.start, feed.stop - feed.start, feed.start);
        printf("seconds %.9f\n", now() - began);
        if (feed.saves_logits) save_logits(logits, vocab, stride, saved);
    }
    printf("peak %ld\n", peak_kilobytes());
    return 0;
}
