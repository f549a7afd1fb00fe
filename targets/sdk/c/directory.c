/* List a GGUF file's metadata and tensors for the kernels, which check and read them. */
#include "internal.h"

enum { STRING = 8, ARRAY = 9, MOST_DIMENSIONS = 4, LEAST_ALIGNMENT = 32 };

/* A reader that has run out gives zeros from then on. */
typedef struct {
    Span left;
    int failed;
} Reader;

static Span take(Reader *reader, uint64_t size) {
    if (reader->failed || size > reader->left.size) {
        reader->failed = 1;
        return (Span){NULL, 0};
    }
    reader->left.data += size;
    reader->left.size -= size;
    return (Span){reader->left.data - size, size};
}

static uint64_t little_endian(Span bytes) {
    uint64_t value = 0;
    if (bytes.size && bytes.size <= sizeof value) memcpy(&value, bytes.data, bytes.size);
    return value;
}

static uint64_t number(Reader *reader, size_t size) { return little_endian(take(reader, size)); }
static Span string(Reader *reader) { return take(reader, number(reader, 8)); }

static int starts_with(Span text, const char *start) {
    return text.size >= strlen(start) && !memcmp(text.data, start, strlen(start));
}

static int equals(Span text, const char *other) { return text.size == strlen(other) && starts_with(text, other); }

static int64_t key_of(Span name) {
    uint64_t key = 0;
    for (size_t i = 0; i < name.size; i++) key = key * KEY_BASE + name.data[i];
    return (int64_t)key;
}

static Span value(Reader *reader) {
    static const uint8_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t type = number(reader, 4), count = 1;
    if (type == STRING) return string(reader);
    if (type == ARRAY) {
        type = number(reader, 4);
        count = number(reader, 8);
    }
    reader->failed |= count > MAX_ENTRIES || type == ARRAY || type >= sizeof sizes;
    const uint8_t *start = reader->left.data;
    for (uint64_t i = 0; i < count && !reader->failed; i++) {
        take(reader, type == STRING ? number(reader, 8) : sizes[type]);
    }
    return (Span){start, (size_t)(reader->left.data - start)};
}

/* Its address is still an offset into the data. */
static Entry tensor(Reader *reader, uint64_t limit) {
    Span name = string(reader);
    uint64_t dimensions = number(reader, 4), size = 1;
    reader->failed |= dimensions > MOST_DIMENSIONS;
    for (uint64_t i = 0; i < dimensions && !reader->failed; i++) {
        reader->failed |= __builtin_mul_overflow(size, number(reader, 8), &size) || size > limit;
    }
    uint64_t type = number(reader, 4), offset = number(reader, 8), item = ITEM_BYTES(type);
    reader->failed |= !item || offset > limit || offset % LEAST_ALIGNMENT;
    return (Entry){key_of(name), (int64_t)offset, (int64_t)(size * item), !starts_with(name, "tokenizer.")};
}

static int by_key(const void *a, const void *b) {
    int64_t first = ((const Entry *)a)->key, second = ((const Entry *)b)->key;
    return (first > second) - (first < second);
}

svdllm_status svdllm_read_directory(Span file, svdllm_model *model) {
    Reader reader = {file, 0};
    if (!equals(take(&reader, 4), "GGUF") || number(&reader, 4) != 3) return SVDLLM_DAMAGED;
    uint64_t tensors = number(&reader, 8), values = number(&reader, 8), alignment = LEAST_ALIGNMENT;
    if (tensors > MAX_ENTRIES || values > MAX_ENTRIES) return SVDLLM_DAMAGED;
    Entry *entries = model->directory = calloc(tensors + values + 1, sizeof *entries);
    if (!entries) return SVDLLM_MEMORY;
    model->entries = (int64_t)(tensors + values);
    for (uint64_t i = 0; i < values; i++) {
        Span name = string(&reader), found = value(&reader);
        entries[i] = (Entry){key_of(name), ADDRESS(found.data), (int64_t)found.size, 0};
        if (equals(name, "general.alignment")) alignment = little_endian(found);
    }
    for (uint64_t i = 0; i < tensors; i++) entries[values + i] = tensor(&reader, file.size);
    if (reader.failed || !alignment || alignment % LEAST_ALIGNMENT) return SVDLLM_DAMAGED;
    take(&reader, (alignment - (file.size - reader.left.size) % alignment) % alignment);
    for (Entry *entry = entries + values; entry < entries + model->entries; entry++) {
        if (reader.failed || (uint64_t)(entry->address + entry->size) > reader.left.size) return SVDLLM_DAMAGED;
        entry->address += ADDRESS(reader.left.data);
    }
    qsort(entries, (size_t)model->entries, sizeof *entries, by_key);
    for (int64_t i = 1; i < model->entries; i++) {
        if (entries[i].key == entries[i - 1].key) return SVDLLM_DAMAGED;
    }
    return equals(svdllm_find(model, "general.architecture"), "svdllm") ? SVDLLM_OK : SVDLLM_DAMAGED;
}

Span svdllm_find(const svdllm_model *model, const char *name) {
    Entry wanted = {.key = key_of((Span){(const uint8_t *)name, strlen(name)})};
    const Entry *found = bsearch(&wanted, model->directory, (size_t)model->entries, sizeof wanted, by_key);
    return found ? (Span){POINTER(found->address), (size_t)found->size} : (Span){NULL, 0};
}
