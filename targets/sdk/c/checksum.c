/* Verify a file's checksum: zlib's CRC-32 of all its bytes but those of the checksum itself. */
#include "internal.h"

enum { SLICES = 8, FIRST_VERSION_WITH_CHECKSUM = 3 };

/* Entry [s][b] is the remainder of byte b followed by s zero bytes, so that eight bytes take one step. */
typedef uint32_t Remainders[SLICES][256];

static void fill(Remainders remainders) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < SLICES; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
            remainders[slice][byte] = crc;
        }
    }
}

static uint32_t update(Remainders remainders, uint32_t crc, const uint8_t *at, const uint8_t *end) {
    for (; end - at >= SLICES; at += SLICES) {
        uint64_t word;
        memcpy(&word, at, sizeof word);
        word ^= crc;
        crc = 0;
#pragma GCC unroll 8
        for (int byte = 0; byte < SLICES; byte++) crc ^= remainders[SLICES - 1 - byte][(word >> 8 * byte) & 0xFF];
    }
    for (; at < end; at++) crc = (crc >> 8) ^ remainders[0][(crc ^ *at) & 0xFF];
    return crc;
}

svdllm_status svdllm_verify(const svdllm_model *model) {
    if (!model) return SVDLLM_ARGUMENT;
    Span stored = svdllm_find(model, "svdllm.checksum");
    if (!stored.data) {
        uint64_t version = svdllm_integer(svdllm_find(model, "svdllm.format_version"));
        return version < FIRST_VERSION_WITH_CHECKSUM ? SVDLLM_VERSION : SVDLLM_DAMAGED;
    }
    Remainders remainders;
    fill(remainders);
    uint32_t crc = update(remainders, ~0u, model->file.data, stored.data);
    crc = ~update(remainders, crc, stored.data + stored.size, model->file.data + model->file.size);
    return stored.size == sizeof crc && svdllm_integer(stored) == crc ? SVDLLM_OK : SVDLLM_DAMAGED;
}
