/* List a GGUF file's metadata and tensors for the kernels, which check and read them. */
#include "internal.h"

enum { STRING = 8, ARRAY = 9, MOST_DIMENSIONS = 4, LEAST_ALIGNMENT = 32 };
enum { F32 = 0, F16 = 1, BF16 = 30 }; /* GGML's float types */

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

uint64_t svdllm_integer(Span bytes) {
    uint64_t value = 0;
    if (bytes.size && bytes.size <= sizeof value) memcpy(&value, bytes.data, bytes.size);
    return value;
}

static uint64_t number(Reader *reader, size_t size) { return svdllm_integer(take(reader, size)); }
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

typedef struct {
    Span name;
    uint64_t type;
    uint64_t offset; /* into the data, which follows the header */
    uint64_t size;
} TensorInfo;

static TensorInfo tensor_info(Reader *reader, uint64_t file_size) {
    TensorInfo info = {.name = string(reader)};
    uint64_t dimensions = number(reader, 4);
    uint64_t count = 1;
    reader->failed |= dimensions > MOST_DIMENSIONS;
    for (uint64_t i = 0; i < dimensions && !reader->failed; i++) {
        reader->failed |= __builtin_mul_overflow(count, number(reader, 8), &count) || count > file_size;
    }
    info.type = number(reader, 4);
    info.offset = number(reader, 8);
    uint64_t item_size = ITEM_BYTES(info.type);
    info.size = count * item_size;
    reader->failed |= !item_size || info.offset > file_size || info.offset % LEAST_ALIGNMENT;
    return info;
}

/* Activations are rounded to integers, which would turn a NaN into finite, wrong logits. Only scales, gains and biases
 * are floats, so the bulk of a file stays unread. */
static int is_finite(Span values, uint64_t type) {
    if (type != F32 && type != F16 && type != BF16) return 1;
    size_t item_size = ITEM_BYTES(type);
    uint16_t exponent = type == F16 ? 0x7C00 : 0x7F80; /* within a number's last two bytes */
    for (size_t end = item_size; end <= values.size; end += item_size) {
        uint16_t high;
        memcpy(&high, values.data + end - sizeof high, sizeof high);
        if ((high & exponent) == exponent) return 0;
    }
    return 1;
}

/* Fills in `count` entries. Returns whether every tensor lies within the file and is finite. */
static int read_tensors(Reader reader, Span file, uint64_t alignment, Entry *entries, uint64_t count) {
    Reader data = reader;
    for (uint64_t i = 0; i < count; i++) tensor_info(&data, file.size);
    uint64_t header_size = file.size - data.left.size;
    take(&data, (alignment - header_size % alignment) % alignment);
    if (data.failed) return 0;
    for (uint64_t i = 0; i < count; i++) {
        TensorInfo info = tensor_info(&reader, file.size);
        if (info.offset + info.size > data.left.size) return 0;
        Span values = {data.left.data + info.offset, (size_t)info.size};
        if (!is_finite(values, info.type)) return 0;
        int is_for_kernels = !starts_with(info.name, "tokenizer.");
        entries[i] = (Entry){key_of(info.name), ADDRESS(values.data), (int64_t)values.size, is_for_kernels};
    }
    return 1;
}

static int by_key(const void *a, const void *b) {
    int64_t first = ((const Entry *)a)->key, second = ((const Entry *)b)->key;
    return (first > second) - (first < second);
}

svdllm_status svdllm_read_directory(svdllm_model *model) {
    Reader reader = {model->file, 0};
    if (!equals(take(&reader, 4), "GGUF") || number(&reader, 4) != 3) return SVDLLM_DAMAGED;
    uint64_t tensors = number(&reader, 8);
    uint64_t values = number(&reader, 8);
    if (tensors > MAX_ENTRIES || values > MAX_ENTRIES) return SVDLLM_DAMAGED;
    Entry *entries = model->directory = calloc(tensors + values + 1, sizeof *entries);
    if (!entries) return SVDLLM_MEMORY;
    model->entries = (int64_t)(tensors + values);
    uint64_t alignment = LEAST_ALIGNMENT;
    for (uint64_t i = 0; i < values; i++) {
        Span name = string(&reader);
        Span bytes = value(&reader);
        entries[i] = (Entry){key_of(name), ADDRESS(bytes.data), (int64_t)bytes.size, 0};
        if (equals(name, "general.alignment")) alignment = svdllm_integer(bytes);
    }
    if (reader.failed || !alignment || alignment % LEAST_ALIGNMENT) return SVDLLM_DAMAGED;
    if (!read_tensors(reader, model->file, alignment, entries + values, tensors)) return SVDLLM_DAMAGED;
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
