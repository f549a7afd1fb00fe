"""Unpack whole tiles into a *panel*: the levels of as many tiles as prefill multiplies at once.

A panel is vectors [steps, PANEL_VECTORS, 8 planes], in which each tile takes PARTS of the PANEL_VECTORS.
"""

from collections.abc import Callable

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import switch
from runtime_cpu.kernels.dsl.memory import pointer, pointer_like, prefetch
from runtime_cpu.kernels.dsl.vector import Vector, splat
from runtime_cpu.kernels.formats import READERS
from runtime_cpu.kernels.formats.base import LINE, PARTS, PLANES, WIDTH, Unpacker, byte_vector
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.records import Matmul

PANEL_VECTORS, PANEL_TOKENS = isa.PANEL
PANEL_TILES = PANEL_VECTORS // PARTS
PANEL_AT = 8192
"""Where a panel begins in a thread's scratch. Sums and half-unpacked steps come before it."""
PANEL_COLUMN_BYTES = PANEL_VECTORS * WIDTH // 4
PREFETCH_BYTES = 7168
"""How far ahead of itself a product fetches codes."""

int32_vector = splat(Vector(types.int32, WIDTH // 4))


def _tile_unpacker(unpacker: Unpacker) -> Callable[..., None]:
    unpack = unpacker.at_once()
    step_bytes = unpacker.format.step_bytes

    def unpack_tile(matrix: Matmul, tile: int, scratch: int, slot: int) -> None:
        codes = pointer(matrix.codes + tile * matrix.tile_bytes, np.uint8)
        planes = pointer_like(scratch + PANEL_AT, byte_vector(0)) + slot * PARTS * PLANES
        for _step in range(matrix.steps):
            for line in range(0, step_bytes, LINE):
                prefetch(codes, PREFETCH_BYTES + line)
            for part in range(PARTS):
                unpack(codes, part, planes + part * PLANES)
            codes = codes + step_bytes
            planes = planes + PANEL_VECTORS * PLANES

    return unpack_tile


unpack_tile = switch([_tile_unpacker(reader) if isinstance(reader, Unpacker) else None for reader in READERS])
"""unpack_tile(matrix.format, matrix, tile, scratch, slot) makes a matrix's tile the panel's tile number `slot`."""
