"""Apply RoPE to a token's queries and keys, and add its keys and values to the cache, full or low-rank.

The cache is kept in chunks of 64 positions. For one head a chunk holds keys [4, width, 16], then values [64, width].
"""

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, store
from runtime_cpu.kernels.dsl.vector import Vec, constant, lane, multiply_add, shuffle
from runtime_cpu.kernels.formats.float16 import load_halves
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.ops.floats import LANES, floats, inverse_rms, load, swap1
from runtime_cpu.kernels.records import CHUNK, Attention

_real_parts = shuffle([i & ~1 for i in range(LANES)])
_imaginary_parts = shuffle([i | 1 for i in range(LANES)])
_alternating_signs = constant(types.float32, [-1, 1] * (LANES // 2))


@kernel
def _complex_product(a: Vec, b: Vec) -> Vec:
    return multiply_add(a, _real_parts(b), swap1(a) * _imaginary_parts(b) * _alternating_signs())


@kernel
def _gather_pairs(spec: Attention, head: Ptr, out: Ptr) -> None:
    """out[c] = head[pairs[c]], in complex numbers."""
    pairs = pointer(spec.pairs, np.int32)
    numbers = pointer(head, np.int64)
    gathered = pointer(out, np.int64)
    for start in range(0, spec.width >> 1, 8):
        for i in range(8):
            gathered[start + i] = numbers[pairs[start + i]]


@kernel
def chunk_address(spec: Attention, chunk: int, head: int) -> int:
    return spec.cache + chunk * spec.chunk_stride + head * 2 * CHUNK * spec.width * spec.item_bytes


@kernel
def _store_in_chunk(chunk: Ptr, slot: int, width: int, channel: int, key: Vec, value: Vec) -> None:
    """16 channels of the key and the value at one of the chunk's positions."""
    keys = chunk + ((slot // LANES * width + channel) * LANES + slot % LANES)
    for i in range(LANES):
        keys[i * LANES] = lane(key, i)
    store(chunk + ((CHUNK + slot) * width + channel), value)


@routine
def _normalize_heads(spec: Attention, x: Ptr, heads: int, gain: int) -> None:
    for start in range(0, heads * spec.head_dim, spec.head_dim):
        head = x + start
        scale = inverse_rms(head, spec.head_dim, floats(0), spec.epsilon)
        for i in range(0, spec.head_dim, LANES):
            store(head + i, load(head + i) * scale * load_halves(pointer(gain, np.uint16) + i))


@routine
def _blend_keys(spec: Attention, keys: Ptr, gathered: Ptr) -> None:
    """Project whole keys into the cache's space. A group's result overwrites keys that have been read."""
    width = spec.width
    group = spec.kv_heads // spec.cache_heads
    for head in range(spec.cache_heads):
        for member in range(group):
            _gather_pairs(spec, keys + (head * group + member) * spec.head_dim, gathered + member * width)
        blend = pointer(spec.blend, np.float32) + head * group * width
        for channel in range(0, width, LANES):
            total = floats(0)
            for i in range(channel, group * width, width):
                total += _complex_product(load(gathered + i), load(blend + i))
            store(keys + (head * width + channel), total)


@routine
def rope_and_cache(spec: Attention, token: int, position: int, scratch: int) -> None:
    """Also leaves the token's queries in `spec.queries`."""
    width = spec.width
    head_dim = spec.head_dim
    rope = pointer(scratch, np.float32)  # for each channel of the cache
    _gather_pairs(spec, pointer(spec.rope, np.float32) + token * 2 * head_dim, rope)

    queries = pointer(spec.qkv, np.float32) + token * spec.qkv_stride
    keys = queries + spec.heads * head_dim
    values = keys + spec.cache_heads * width
    if spec.query_norm:  # then keys come whole
        values = keys + spec.kv_heads * head_dim
        _normalize_heads(spec, queries, spec.heads, spec.query_norm)
        _normalize_heads(spec, keys, spec.kv_heads, spec.key_norm)
        if spec.blend:
            _blend_keys(spec, keys, rope + width)

    out = pointer(spec.queries, np.float32) + token * spec.queries_stride
    for head in range(spec.heads):
        _gather_pairs(spec, queries + head * head_dim, out + head * width)
    for head in range(spec.heads):
        kv_head = head * spec.kv_heads // spec.heads
        mix = pointer(spec.mix, np.float32) + kv_head * width
        query = out + head * width
        for i in range(0, width, LANES):
            mixed = _complex_product(load(query + i), load(mix + i))
            store(query + i, _complex_product(mixed, load(rope + i)))

    slot = position % CHUNK
    for head in range(spec.cache_heads):
        chunk = chunk_address(spec, position // CHUNK, head)
        for i in range(0, width, LANES):
            key = _complex_product(load(keys + (head * width + i)), load(rope + i))
            value = load(values + (head * width + i))
            if spec.item_bytes == 4:
                _store_in_chunk(pointer(chunk, np.float32), slot, width, i, key, value)
            else:
                _store_in_chunk(pointer(chunk, np.uint16), slot, width, i, isa.narrow(key), isa.narrow(value))
