"""The memory of an engine: pages from the host, small records, shared buffers and rotation tables."""

import math

import numpy as np

from runtime_cpu.kernels.dsl.compiler import ensure, fallible, kernel
from runtime_cpu.kernels.dsl.memory import Record, call_host, pointer, record
from runtime_cpu.kernels.ops.floats import LANES, cosine_and_sine
from runtime_cpu.kernels.records import ENGINE, SPARE_ROWS, Status

HIDDEN, PROJECTED, LATENTS, PREPARED, QUERIES, PARTIALS, MIXED, ATTENDED, UPDATE, LOGITS, BUFFERS = range(11)
_MEMORY = int(Status.MEMORY)
_ARENA_BYTES = 1 << 18
_HEADROOM = 2  # pages that nothing touches cost no RAM


@kernel
def rounded(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@fallible
def pages(engine: Record, size: int) -> int:
    address = call_host(engine.allocate, engine.owner, size)
    ensure(address, _MEMORY)
    return address


@fallible
def small(engine: Record, size: int) -> int:
    """Zeros, aligned to 8 bytes."""
    size = rounded(size, 8)
    if size > engine.arena_left:
        engine.arena, engine.arena_left = pages(engine, size + _ARENA_BYTES), size + _ARENA_BYTES
    engine.arena += size
    engine.arena_left -= size
    return engine.arena - size


@kernel
def stride_of(width: int) -> int:
    """Rows a power of two apart would fall in the same cache sets."""
    return width + LANES


@fallible
def buffer(plan: Record, purpose: int, width: int) -> int:
    """[tokens, width] floats, in memory that every request for the same purpose shares."""
    slot = pointer(plan.buffers, np.int64) + 2 * purpose
    size = 4 * (plan.tokens + (SPARE_ROWS if purpose == PREPARED else 0)) * stride_of(width)
    if size > slot[1]:
        slot[0], slot[1] = pages(record(plan.engine, ENGINE), _HEADROOM * size), _HEADROOM * size
    return slot[0]


@fallible
def odd_rotation(engine: Record, width: int) -> int:
    """The dense part of the rotation at this width, with the normalization of its butterflies."""
    known = engine.rotations
    while known:  # each is the next one's address, a width, and the table
        if pointer(known, np.int64)[1] == width:
            return known + 16
        known = pointer(known, np.int64)[0]
    odd = width // (width & -width)
    known = small(engine, 16 + 4 * odd * odd)
    pointer(known, np.int64)[0], pointer(known, np.int64)[1], engine.rotations = engine.rotations, width, known
    table = pointer(known + 16, np.float32)
    for index in range(odd * odd):
        cosine, sine = cosine_and_sine(2 * math.pi / odd * (index // odd * (index % odd) % odd))
        table[index] = (cosine + sine) / np.sqrt(np.float64(width))
    return known + 16
