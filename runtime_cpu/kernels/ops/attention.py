"""Attention on the cache as it is stored, full or low-rank.

The cache is kept in chunks of 64 positions. For one head a chunk holds keys [4, width, 16], then values [64, width].
Every chunk gets a softmax of its own and the results merge in order, so it does not matter who computes which.
"""

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, Record, pointer, store
from runtime_cpu.kernels.dsl.vector import Vec, constant, lane, multiply_add, shuffle, where
from runtime_cpu.kernels.ops.float_product import times_floats, times_halves
from runtime_cpu.kernels.ops.floats import (
    LANES,
    exp,
    floats,
    inverse_rms,
    lane_numbers,
    larger,
    largest_lane,
    load,
    load_halves,
    narrow,
    smaller,
    sum_of_lanes,
    swap1,
)
from runtime_cpu.kernels.records import CHUNK

_real, _imaginary = shuffle([i & ~1 for i in range(LANES)]), shuffle([i | 1 for i in range(LANES)])
_alternate = constant(types.float32, [-1, 1] * (LANES // 2))
_LOWEST = float(np.finfo(np.float32).min)


@kernel
def _complex_product(a: Vec, b: Vec) -> Vec:
    return multiply_add(a, _real(b), swap1(a) * _imaginary(b) * _alternate())


@kernel
def _gather_pairs(spec: Record, source: Ptr, out: Ptr) -> None:
    pairs, numbers, gathered = pointer(spec.pairs, np.int32), pointer(source, np.int64), pointer(out, np.int64)
    for i in range(0, spec.width >> 1, 8):
        for j in range(8):
            gathered[i + j] = numbers[pairs[i + j]]


@kernel
def _chunk_address(spec: Record, chunk: int, head: int) -> int:
    return spec.cache + chunk * spec.chunk_stride + head * 2 * CHUNK * spec.width * spec.item_bytes


@kernel
def _remember(chunk: Ptr, slot: int, width: int, i: int, key: Vec, value: Vec) -> None:
    keys = chunk + ((slot // LANES * width + i) * LANES + slot % LANES)
    for j in range(LANES):
        keys[j * LANES] = lane(key, j)
    store(chunk + ((CHUNK + slot) * width + i), value)


@routine
def _normalize_heads(spec: Record, x: Ptr, heads: int, weights: int) -> None:
    for start in range(0, heads * spec.head_dim, spec.head_dim):
        scale = inverse_rms(x + start, spec.head_dim, floats(0), spec.epsilon)
        for i in range(0, spec.head_dim, LANES):
            store(x + (start + i), load(x + (start + i)) * scale * load_halves(pointer(weights, np.uint16) + i))


@routine
def _blend_keys(spec: Record, keys: Ptr, gathered: Ptr) -> None:
    """Project whole keys into the cache's space. A group's result overwrites keys that have been read."""
    width, group = spec.width, spec.kv_heads // spec.cache_heads
    for head in range(spec.cache_heads):
        for member in range(group):
            _gather_pairs(spec, keys + (head * group + member) * spec.head_dim, gathered + member * width)
        blend = pointer(spec.blend, np.float32) + head * group * width
        for i in range(0, width, LANES):
            total = floats(0)
            for at in range(i, group * width, width):
                total += _complex_product(load(gathered + at), load(blend + at))
            store(keys + (head * width + i), total)


@routine
def turn(spec: Record, token: int, position: int, scratch: int) -> None:
    """Apply RoPE, add the token's keys and values to the cache, and bring its queries into the cache's space."""
    width, head_dim, turns = spec.width, spec.head_dim, pointer(scratch, np.float32)
    _gather_pairs(spec, pointer(spec.turns, np.float32) + token * 2 * head_dim, turns)
    queries = pointer(spec.source, np.float32) + token * spec.stride
    out = pointer(spec.queries, np.float32) + token * spec.queries_stride
    to_values = spec.cache_heads * width
    if spec.query_norm:
        to_values = spec.kv_heads * head_dim
        _normalize_heads(spec, queries, spec.heads, spec.query_norm)
        _normalize_heads(spec, queries + spec.heads * head_dim, spec.kv_heads, spec.key_norm)
        if spec.blend:
            _blend_keys(spec, queries + spec.heads * head_dim, turns + width)
    for head in range(spec.heads):
        _gather_pairs(spec, queries + head * head_dim, out + head * width)
    for head in range(spec.heads):
        mix, query = pointer(spec.mix, np.float32) + head * spec.kv_heads // spec.heads * width, out + head * width
        for i in range(0, width, LANES):
            store(query + i, _complex_product(_complex_product(load(query + i), load(mix + i)), load(turns + i)))
    for head in range(spec.cache_heads):
        keys = queries + (spec.heads * head_dim + head * width)
        chunk = _chunk_address(spec, position // CHUNK, head)
        for i in range(0, width, LANES):
            key, value = _complex_product(load(keys + i), load(turns + i)), load(keys + (to_values + i))
            if spec.item_bytes == 4:
                _remember(pointer(chunk, np.float32), position % CHUNK, width, i, key, value)
            else:
                _remember(pointer(chunk, np.uint16), position % CHUNK, width, i, narrow(key), narrow(value))


@kernel
def _times_cache(spec: Record, a: Ptr, address: int, out: Ptr, shape: tuple, strides: tuple, ahead: int) -> None:
    if spec.item_bytes == 4:
        times_floats(a, pointer(address, np.float32), out, shape, strides, ahead)
    else:
        times_halves(a, pointer(address, np.uint16), out, shape, strides, ahead)


@kernel
def _partial(spec: Record, partials: int, chunk: int, head: int) -> Ptr:
    """A query head's result for a chunk: the weighted values, then 8 lanes of top score and 8 of total weight."""
    return pointer(partials, np.float32) + (chunk * spec.heads + head) * (spec.width + LANES)


@kernel
def first_seen(spec: Record, length: int) -> int:
    """The earliest position within the window of the last of `length` tokens."""
    return length - spec.window if 0 < spec.window < length else 0


@routine
def attend(spec: Record, token: int, length: int, head: int, chunk: int, partials: int, scratch: int) -> None:
    """All the queries that share a cache head, against one chunk of it."""
    width, group, scores = spec.width, spec.heads // spec.cache_heads, pointer(scratch, np.float32)
    count, keys, half = smaller(CHUNK, length - chunk * CHUNK), _chunk_address(spec, chunk, head), CHUNK * width
    half *= spec.item_bytes
    queries = pointer(spec.queries, np.float32) + (token * spec.queries_stride + head * group * width)
    shape = group, width, (count + LANES - 1) // LANES
    _times_cache(spec, queries, keys, scores, shape, (width, LANES, LANES * width, CHUNK), half)
    for query in range(group):
        row, top, total = scores + query * CHUNK, floats(_LOWEST), floats(0)
        for i in range(first_seen(spec, length) - chunk * CHUNK):
            row[i] = _LOWEST / 2
        for i in range(0, CHUNK, LANES):
            top = larger(where(lane_numbers() < count - i, load(row + i), _LOWEST), top)
        top = largest_lane(top)
        for i in range(0, CHUNK, LANES):
            weights = exp(where(lane_numbers() < count - i, load(row + i) - top, _LOWEST))
            store(row + i, weights)
            total += weights
        summary = where(lane_numbers() < 8, top, sum_of_lanes(total))
        store(_partial(spec, partials, chunk, head * group + query) + width, summary)
    out, shape = _partial(spec, partials, chunk, head * group), (group, count, width // LANES)
    _times_cache(spec, scores, keys + half, out, shape, (CHUNK, width, LANES, width + LANES), spec.chunk_stride - half)


@routine
def merge(spec: Record, token: int, length: int, head: int, partials: int) -> None:
    """One query head's output from its chunks, padded with zeros to the width that the next product reads."""
    width, top, total = spec.width, floats(_LOWEST), floats(0)
    out = pointer(spec.out, np.float32) + (token * spec.out_stride + head * spec.out_width)
    for i in range(0, spec.out_width, LANES):
        store(out + i, floats(0))
    first, stop = first_seen(spec, length) // CHUNK, (length + CHUNK - 1) // CHUNK
    for chunk in range(first, stop):
        top = larger(top, _partial(spec, partials, chunk, head)[width])
    for chunk in range(first, stop):
        partial = _partial(spec, partials, chunk, head)
        weight = exp(partial[width] - top)
        total = multiply_add(weight, partial[width + 8], total)
        for i in range(0, width, LANES):
            store(out + i, multiply_add(load(partial + i), weight, load(out + i)))
    inverse = 1.0 / total
    for i in range(0, width, LANES):
        store(out + i, load(out + i) * inverse)
