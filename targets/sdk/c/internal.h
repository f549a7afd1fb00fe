/* What the shim's files share. records.h is generated from runtime_cpu/kernels/records.py. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "records.h"
#include "svdllm.h"

#define ADDRESS(pointer) ((int64_t)(intptr_t)(pointer))
#define POINTER(address) ((void *)(intptr_t)(address))

typedef struct {
    const char *name;
    int32_t (*load)(int64_t engine);
    int32_t (*begin)(int64_t engine, int64_t ids, int64_t count, int64_t position, int64_t keep, int64_t out);
    int32_t (*advance)(int64_t engine);
    int32_t (*assist)(int64_t team, int64_t thread);
    int32_t (*sample)(int64_t sampler, int64_t logits);
} Kernels;

typedef struct {
    const uint8_t *data;
    size_t size;
} Span;

struct svdllm_model {
    atomic_int holders;
    void *mapping;
    size_t mapped;
    Span file; /* within the mapping */
    Entry *directory;
    int64_t entries;
    int32_t vocab, max_context;
    Span stops, pieces, piece_ends;
};

/* processor.c */
const Kernels *svdllm_kernels(void);
/* At most `requested` threads, or with 0 one for each fast core. `pin` also confines the process to those cores. */
int svdllm_threads(int requested, int pin);

/* directory.c */
svdllm_status svdllm_read_directory(svdllm_model *model);
/* A little-endian integer of at most eight bytes. */
uint64_t svdllm_integer(Span bytes);
Span svdllm_find(const svdllm_model *model, const char *name);
