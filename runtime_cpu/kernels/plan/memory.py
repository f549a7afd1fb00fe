"""The memory of an engine: pages from the host, small records, shared buffers and each thread's scratch."""

from enum import IntEnum

import numpy as np

from runtime_cpu.kernels.dsl.compiler import ensure, fallible, kernel, routine
from runtime_cpu.kernels.dsl.memory import call_host, pointer, record
from runtime_cpu.kernels.ops.floats import LANES, greater
from runtime_cpu.kernels.records import Engine, Plan, Status

_ARENA_BYTES = 1 << 18
_HEADROOM = 2  # pages that nothing touches cost no RAM


class Purpose(IntEnum):
    """Of a buffer that every block uses again."""

    HIDDEN = 0
    PROJECTED = 1
    """The outputs of q, k and v, or of gate and up."""
    LATENTS = 2
    """Between a layer's factors."""
    ROWS = 3
    """Prepared inputs."""
    QUERIES = 4
    PARTIALS = 5
    LOW_RANK_VALUES = 6
    ATTENDED = 7
    UPDATE = 8
    """Before a post-norm."""
    LOGITS = 9


BUFFER_TABLE_BYTES = 16 * len(Purpose)


@kernel
def round_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@kernel
def stride_of(width: int) -> int:
    """Of a buffer's rows. A power of two apart, they would fall in the same cache sets. A permutation's moves also
    need the padding."""
    return width + LANES


@fallible
def allocate_pages(engine: Engine, size: int) -> int:
    address = call_host(engine.allocate, engine.owner, size)
    ensure(address, Status.MEMORY)
    return address


@fallible
def allocate(engine: Engine, size: int) -> int:
    """Zeros, aligned to 8 bytes."""
    size = round_up(size, 8)
    if size > engine.arena_left:
        engine.arena_left = size + _ARENA_BYTES
        engine.arena = allocate_pages(engine, engine.arena_left)
    address = engine.arena
    engine.arena += size
    engine.arena_left -= size
    return address


@fallible
def shared_bytes(plan: Plan, purpose: int, size: int) -> int:
    """Memory that requests for the same purpose share. Where it has to grow, earlier ones keep the old pages."""
    address_and_size = pointer(plan.buffers + 16 * purpose, np.int64)
    if size > address_and_size[1]:
        address_and_size[0] = allocate_pages(record(plan.engine, Engine), _HEADROOM * size)
        address_and_size[1] = _HEADROOM * size
    return address_and_size[0]


@fallible
def buffer(plan: Plan, purpose: int, width: int) -> int:
    """float32 [tokens, width]"""
    return shared_bytes(plan, purpose, 4 * plan.tokens * stride_of(width))


@fallible
def latent_buffer(plan: Plan, width: int) -> int:
    """float32 [tokens, width], apart from the other latent buffers of the group that is being planned."""
    offset = plan.latent_bytes
    plan.latent_bytes += 4 * plan.tokens * stride_of(width)
    return shared_bytes(plan, Purpose.LATENTS, plan.latent_bytes) + offset


@routine
def reserve_scratch(engine: Engine, work_bytes: int, private_bytes: int) -> None:
    engine.work_bytes = greater(engine.work_bytes, work_bytes)
    engine.private_bytes = greater(engine.private_bytes, private_bytes)
