/* runner THREADS SCHEDULE LOGITS MODEL [...]: feed a schedule of tokens, and print what each feed took.
 *
 * A schedule is int32: a count of ids, the ids, then for each feed its start, its stop, and whether to save logits. */
#include "runner.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>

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

int main(int argc, char **argv) {
    if (argc < 5) fail("usage", "runner THREADS SCHEDULE LOGITS MODEL");
    FILE *schedule = fopen(argv[2], "rb"), *saved = fopen(argv[3], "wb");
    int32_t count = 0, feed[3], *ids = NULL;
    if (!schedule || !saved || fread(&count, 4, 1, schedule) != 1 || !(ids = calloc((size_t)count, 4)) ||
        fread(ids, 4, (size_t)count, schedule) != (size_t)count) {
        fail("cannot read the schedule", strerror(errno));
    }
    const char *name;
    int threads = svdllm_threads(atoi(argv[1]), 1);
    size_t vocab = (size_t)backend_open(argv + 4, threads, count, &name);
    setvbuf(stdout, NULL, _IOFBF, 1 << 16);
    printf("engine %s\nthreads %d\n", name, threads);
    while (fread(feed, sizeof feed, 1, schedule)) {
        double began = now();
        const float *logits = backend_feed(ids + feed[0], feed[1] - feed[0], feed[0]);
        printf("seconds %.9f\n", now() - began);
        if (feed[2] && (fwrite(logits, 4, vocab, saved) != vocab || fflush(saved))) fail("cannot save", strerror(errno));
    }
    printf("peak %ld\n", peak_kilobytes());
    return 0;
}
