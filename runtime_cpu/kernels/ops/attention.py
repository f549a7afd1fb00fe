"""Attention on the KV cache as it is stored, full or low-rank.

Every chunk of the cache gets a softmax of its own, and the results merge in order, so it does not matter which thread
computes which. `length` counts the positions up to and including the query's.
"""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, store
from runtime_cpu.kernels.dsl.vector import multiply_add, where
from runtime_cpu.kernels.ops.float_matmul import Shape, Strides, matmul_float16, matmul_float32
from runtime_cpu.kernels.ops.floats import (
    LANES,
    exp,
    floats,
    lane_numbers,
    largest_lane,
    load,
    maximum,
    smaller,
    sum_of_lanes,
)
from runtime_cpu.kernels.ops.kv_cache import chunk_address
from runtime_cpu.kernels.records import CHUNK, Attention

_LOWEST = float(np.finfo(np.float32).min)
_TOTAL_AT = LANES // 2


@kernel
def _times_cache(spec: Attention, a: Ptr, b: int, out: Ptr, shape: Shape, strides: Strides, ahead: int) -> None:
    if spec.item_bytes == 4:
        matmul_float32(a, pointer(b, np.float32), out, shape, strides, ahead)
    else:
        matmul_float16(a, pointer(b, np.uint16), out, shape, strides, ahead)


@kernel
def _partial(spec: Attention, partials: int, chunk: int, head: int) -> Ptr:
    """A query head's result for a chunk: the weighted values, then 8 lanes of top score and 8 of total weight."""
    return pointer(partials, np.float32) + (chunk * spec.heads + head) * (spec.width + LANES)


@kernel
def window_start(spec: Attention, length: int) -> int:
    """The earliest position that the query sees."""
    return length - spec.window if 0 < spec.window < length else 0


@routine
def attend_chunk(spec: Attention, token: int, length: int, head: int, chunk: int, partials: int, scratch: int) -> None:
    """All of a token's queries that share a cache head, against one chunk of it."""
    width = spec.width
    group = spec.heads // spec.cache_heads
    positions = smaller(CHUNK, length - chunk * CHUNK)
    queries = pointer(spec.queries, np.float32) + (token * spec.queries_stride + head * group * width)
    keys = chunk_address(spec, chunk, head)
    keys_bytes = CHUNK * width * spec.item_bytes

    scores = pointer(scratch, np.float32)  # [group, CHUNK]
    shape = Shape(rows=group, depth=width, vectors=(positions + LANES - 1) // LANES)
    strides = Strides(a_row=width, b_depth=LANES, b_vector=LANES * width, out_row=CHUNK)
    _times_cache(spec, queries, keys, scores, shape, strides, keys_bytes)  # prefetches the values

    for query in range(group):
        row = scores + query * CHUNK
        for i in range(window_start(spec, length) - chunk * CHUNK):
            row[i] = _LOWEST / 2
        top = floats(_LOWEST)
        for i in range(0, CHUNK, LANES):
            top = maximum(where(lane_numbers() < positions - i, load(row + i), _LOWEST), top)
        top = largest_lane(top)
        total = floats(0)
        for i in range(0, CHUNK, LANES):
            weights = exp(where(lane_numbers() < positions - i, load(row + i) - top, _LOWEST))
            store(row + i, weights)
            total += weights
        summary = where(lane_numbers() < _TOTAL_AT, top, sum_of_lanes(total))
        store(_partial(spec, partials, chunk, head * group + query) + width, summary)

    out = _partial(spec, partials, chunk, head * group)
    shape = Shape(rows=group, depth=positions, vectors=width // LANES)
    strides = Strides(a_row=CHUNK, b_depth=width, b_vector=LANES, out_row=width + LANES)
    _times_cache(spec, scores, keys + keys_bytes, out, shape, strides, spec.chunk_stride - keys_bytes)  # the next keys


@routine
def merge_chunks(spec: Attention, token: int, length: int, head: int, partials: int) -> None:
    """One query head's output from its chunks, padded with zeros to the width that the next product reads."""
    width = spec.width
    first_chunk = window_start(spec, length) // CHUNK
    stop_chunk = (length + CHUNK - 1) // CHUNK
    top = floats(_LOWEST)
    for chunk in range(first_chunk, stop_chunk):
        top = maximum(top, _partial(spec, partials, chunk, head)[width])

    out = pointer(spec.out, np.float32) + (token * spec.out_stride + head * spec.out_width)
    for i in range(0, spec.out_width, LANES):
        store(out + i, floats(0))
    total = floats(0)
    for chunk in range(first_chunk, stop_chunk):
        partial = _partial(spec, partials, chunk, head)
        weight = exp(partial[width] - top)
        total = multiply_add(weight, partial[width + _TOTAL_AT], total)
        for i in range(0, width, LANES):
            store(out + i, multiply_add(load(partial + i), weight, load(out + i)))
    inverse = 1.0 / total
    for i in range(0, width, LANES):
        store(out + i, load(out + i) * inverse)
