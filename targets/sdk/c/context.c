/* Give the kernels memory and threads, and pass requests on to them. */
#include "internal.h"

#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

typedef struct Pages {
    struct Pages *next;
    void *start;
    size_t size;
} Pages;

struct svdllm_context {
    svdllm_model *model;
    const Kernels *kernels;
    Engine engine;
    Sampler sampler;
    Pages *pages;
    int32_t position;
    int has_logits;
    uint64_t random;
    pthread_t *workers;
    pthread_mutex_t lock;
    pthread_cond_t wakeup;
    atomic_int last_index; /* workers number themselves from 1; the caller is thread 0 */
    atomic_int asleep;
    int started;
    int closed;
};

static int64_t allocate(int64_t owner, int64_t size) {
    svdllm_context *context = POINTER(owner);
    Pages *pages = malloc(sizeof *pages);
    if (!pages) return 0;
    void *start = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) {
        free(pages);
        return 0;
    }
    *pages = (Pages){context->pages, start, (size_t)size};
    context->pages = pages;
    return ADDRESS(start);
}

/* A worker that misses a wakeup only misses a step, since the caller can finish one alone. */
static void *work(void *argument) {
    svdllm_context *context = argument;
    int thread = ++context->last_index;
    for (;;) {
        context->kernels->assist(context->engine.team, thread);
        pthread_mutex_lock(&context->lock);
        context->asleep++;
        if (!context->closed) pthread_cond_wait(&context->wakeup, &context->lock);
        context->asleep--;
        int closed = context->closed;
        pthread_mutex_unlock(&context->lock);
        if (closed) return NULL;
    }
}

static void wake_workers(svdllm_context *context, int closed) {
    pthread_mutex_lock(&context->lock);
    context->closed = closed;
    pthread_cond_broadcast(&context->wakeup);
    pthread_mutex_unlock(&context->lock);
}

static svdllm_status start(svdllm_context *context) {
    Engine *engine = &context->engine;
    svdllm_status status = (svdllm_status)context->kernels->load(ADDRESS(engine));
    if (status) return status;
    if (!context->model->vocab) {
        context->model->vocab = (int32_t)engine->vocab;
        context->model->max_context = (int32_t)engine->max_positions;
    }
    context->sampler.vocab = engine->vocab;
    context->sampler.memory = allocate(ADDRESS(context), SAMPLER_BYTES * (engine->vocab + RECENT));
    context->workers = calloc((size_t)engine->threads, sizeof(pthread_t));
    if (!context->sampler.memory || !context->workers) return SVDLLM_MEMORY;
    while (context->started + 1 < engine->threads) {
        if (pthread_create(context->workers + context->started, NULL, work, context)) break;
        context->started++;
    }
    return SVDLLM_OK;
}

svdllm_status svdllm_context_new(svdllm_model *model, int32_t threads, int32_t length, svdllm_context **out) {
    if (!out) return SVDLLM_ARGUMENT;
    *out = NULL;
    if (!model || threads < 0) return SVDLLM_ARGUMENT;
    svdllm_context *context = calloc(1, sizeof *context);
    if (!context) return SVDLLM_MEMORY;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    model->holders++;
    context->model = model;
    context->kernels = svdllm_kernels();
    context->random = (uint64_t)now.tv_sec << 30 ^ (uint64_t)now.tv_nsec;
    context->engine = (Engine){.directory = ADDRESS(model->directory), .entries = model->entries,
                               .allocate = ADDRESS(allocate), .owner = ADDRESS(context),
                               .threads = svdllm_threads(threads, 0), .context = length};
    pthread_mutex_init(&context->lock, NULL);
    pthread_cond_init(&context->wakeup, NULL);
    svdllm_status status = start(context);
    if (status) svdllm_context_free(context);
    else *out = context;
    return status;
}

void svdllm_context_free(svdllm_context *context) {
    if (!context) return;
    wake_workers(context, 1);
    while (context->started) pthread_join(context->workers[--context->started], NULL);
    while (context->pages) {
        Pages *pages = context->pages;
        context->pages = pages->next;
        munmap(pages->start, pages->size);
        free(pages);
    }
    pthread_mutex_destroy(&context->lock);
    pthread_cond_destroy(&context->wakeup);
    svdllm_close(context->model);
    free(context->workers);
    free(context);
}

svdllm_status svdllm_feed(svdllm_context *context, const int32_t *ids, int32_t count) {
    if (!context || !ids) return SVDLLM_ARGUMENT;
    int32_t status = context->kernels->begin(ADDRESS(&context->engine), ADDRESS(ids), count, context->position, 1, 0);
    if (status) return (svdllm_status)status;
    while (context->engine.pending) {
        if (context->asleep) wake_workers(context, 0);
        context->kernels->advance(ADDRESS(&context->engine));
    }
    context->position += count;
    context->has_logits = 1;
    return SVDLLM_OK;
}

const float *svdllm_logits(const svdllm_context *context) {
    return context && context->has_logits ? POINTER(context->engine.logits) : NULL;
}

/* SplitMix64 */
static double uniform(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

svdllm_status svdllm_sample(svdllm_context *context, const svdllm_sampling *sampling, int32_t *token) {
    if (!svdllm_logits(context) || !token) return SVDLLM_ARGUMENT;
    svdllm_sampling chosen = sampling ? *sampling : (svdllm_sampling){0.7f, 40, 0.95f, 1.0f};
    Sampler *sampler = &context->sampler;
    sampler->temperature = chosen.temperature;
    sampler->top_k = chosen.top_k;
    sampler->top_p = chosen.top_p;
    sampler->repeat_penalty = chosen.repeat_penalty;
    /* The penalty covers the last tokens fed, which go at the start of the sampler's memory. */
    const int32_t *history = POINTER(context->engine.history);
    sampler->drawn = context->position < RECENT ? context->position : RECENT;
    memcpy(POINTER(sampler->memory), history + context->position - sampler->drawn,
           (size_t)sampler->drawn * sizeof *history);
    sampler->uniform = uniform(&context->random);
    svdllm_status status = (svdllm_status)context->kernels->sample(ADDRESS(sampler), context->engine.logits);
    if (!status) *token = (int32_t)sampler->token;
    return status;
}

void svdllm_seed(svdllm_context *context, uint64_t seed) {
    if (context) context->random = seed;
}

int32_t svdllm_position(const svdllm_context *context) { return context ? context->position : 0; }

svdllm_status svdllm_rewind(svdllm_context *context, int32_t position) {
    if (!context || position < 0 || position > context->position) return SVDLLM_ARGUMENT;
    if (position != context->position) context->has_logits = 0;
    context->position = position;
    return SVDLLM_OK;
}

void svdllm_reset(svdllm_context *context) { svdllm_rewind(context, 0); }
