"""A quantized matrix times many tokens, as in prefill. A panel is unpacked once, and multiplied by all of them."""

from collections.abc import Callable
from functools import cache

import numpy as np

from quant.formats import TILE_ROWS
from runtime_cpu.kernels.dsl.compiler import kernel, switch
from runtime_cpu.kernels.dsl.memory import Ptr, forget_memory, loader, pointer, pointer_like, registers, store
from runtime_cpu.kernels.dsl.vector import shuffle, view
from runtime_cpu.kernels.formats.base import PARTS, PLANES, WIDTH, byte_vector
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.isa.common import DotProduct
from runtime_cpu.kernels.ops.activations import HEADER_BYTES
from runtime_cpu.kernels.ops.epilogue import dequantize_outputs
from runtime_cpu.kernels.ops.floats import smaller
from runtime_cpu.kernels.ops.tiles import (
    PANEL_AT,
    PANEL_TILES,
    PANEL_TOKENS,
    PANEL_VECTORS,
    int32_vector,
    unpack_tile,
)
from runtime_cpu.kernels.records import Matmul

SPARE_ROWS = 8
"""Rows past the last token that a product may read. It drops their sums."""
_SUMS_IN_MEMORY = getattr(isa, "SUMS_IN_MEMORY", False)


def _by_dot_products(dot_product: DotProduct, tiles: int) -> Callable[..., None]:
    begin, add, end, run = dot_product
    vectors = tiles * PARTS

    @kernel
    def add_planes(sums: Ptr, planes: Ptr, x: Ptr, x_stride: int, first_plane: int) -> None:
        """Add a run of one step's planes times their activations to sums[PANEL_TOKENS, vectors]."""
        partials = registers(begin(int32_vector(0)))
        for i in range(PANEL_TOKENS * vectors):
            partials[i] = begin(sums[i])
        for later in range(run):
            plane = first_plane + later
            for token in range(PANEL_TOKENS):
                activations = isa.broadcast_word(x + token * x_stride, plane)
                for vector in range(vectors):
                    i = token * vectors + vector
                    partials[i] = add(partials[i], planes[vector * PLANES + plane], activations)
        for i in range(PANEL_TOKENS * vectors):
            sums[i] = end(sums[i], partials[i])
        if _SUMS_IN_MEMORY:
            forget_memory()

    def multiply_panel(matmul: Matmul, first_tile: int, rows: int, stride: int, tokens: int, scratch: int) -> None:
        panel = pointer_like(scratch + PANEL_AT, byte_vector(0))
        tile_sums = pointer(scratch, np.int32)  # [PANEL_TOKENS, tiles, 16]
        # [PANEL_TOKENS, vectors]
        sums = pointer_like(scratch, int32_vector(0)) if _SUMS_IN_MEMORY else registers(int32_vector(0))
        steps = matmul.steps
        for first_token in range(0, tokens, PANEL_TOKENS):
            x = pointer(rows + first_token * stride + HEADER_BYTES, np.int32)
            for i in range(PANEL_TOKENS * vectors):
                sums[i] = int32_vector(0)
            for step in range(steps):
                for first_plane in range(0, PLANES, run):
                    add_planes(sums, panel + step * PANEL_VECTORS * PLANES, x + step * PLANES, stride >> 2, first_plane)
            for i in range(PANEL_TOKENS * vectors):
                store(tile_sums + i * WIDTH // 4, sums[i])
            for token in range(smaller(PANEL_TOKENS, tokens - first_token)):
                row = rows + (first_token + token) * stride
                for tile in range(tiles):
                    own_sums = tile_sums + (token * tiles + tile) * TILE_ROWS
                    dequantize_outputs(matmul, first_tile + tile, first_token + token, own_sums, row)

    return multiply_panel


_TOKEN_PAIRS = PANEL_TOKENS // 2
_ROW_PAIRS = TILE_ROWS // 2
_load_two_words = loader(2)
_concatenate = shuffle([0, 1, 2, 3])
_zip_low = shuffle([0, 4, 1, 5])
_zip_high = shuffle([2, 6, 3, 7])
_low_halves = shuffle([0, 1, 4, 5])
_high_halves = shuffle([2, 3, 6, 7])


def _by_matrix_dots(matmul: Matmul, tile: int, rows: int, stride: int, tokens: int, scratch: int) -> None:
    """For an instruction that multiplies 2 tokens × 8 activations by 2 rows × 8 levels. The panel is one tile."""
    panel = pointer_like(scratch + PANEL_AT, int32_vector(0))
    tile_sums = pointer(scratch, np.int32)  # [PANEL_TOKENS, 16]
    sums = registers(int32_vector(0))  # [_TOKEN_PAIRS, _ROW_PAIRS]
    activations = registers(byte_vector(0))  # [_TOKEN_PAIRS]
    for i in range(0, matmul.steps * PARTS * PLANES, 2):  # from 4 rows of one plane to 2 rows of two
        panel[i], panel[i + 1] = _zip_low(panel[i], panel[i + 1]), _zip_high(panel[i], panel[i + 1])
    for first_token in range(0, tokens, PANEL_TOKENS):
        x = pointer(rows + first_token * stride + HEADER_BYTES, np.int32)
        for i in range(_TOKEN_PAIRS * _ROW_PAIRS):
            sums[i] = int32_vector(0)
        for word in range(0, matmul.steps * PLANES, 2):
            for pair in range(_TOKEN_PAIRS):
                first = x + (2 * pair * (stride >> 2) + word)
                both = _concatenate(_load_two_words(first), _load_two_words(first + (stride >> 2)))
                activations[pair] = view(both, np.uint8)
            two_planes = panel + ((word >> 3) * PARTS * PLANES + (word & 7))
            for row_pair in range(_ROW_PAIRS):
                weights = view(two_planes[row_pair // 2 * PLANES + row_pair % 2], np.uint8)
                for pair in range(_TOKEN_PAIRS):
                    i = pair * _ROW_PAIRS + row_pair
                    sums[i] = isa.matrix_dot(sums[i], activations[pair], weights)
        for pair in range(_TOKEN_PAIRS):
            for row_pair in range(0, _ROW_PAIRS, 2):  # a sum is [2 tokens, 2 rows]
                i = pair * _ROW_PAIRS + row_pair
                four_rows = tile_sums + 2 * (pair * TILE_ROWS + row_pair)
                store(four_rows, _low_halves(sums[i], sums[i + 1]))
                store(four_rows + TILE_ROWS, _high_halves(sums[i], sums[i + 1]))
        for token in range(smaller(PANEL_TOKENS, tokens - first_token)):
            row = rows + (first_token + token) * stride
            dequantize_outputs(matmul, tile, first_token + token, tile_sums + token * TILE_ROWS, row)


@cache
def quantized_matmul(dot_product: DotProduct) -> Callable[..., None]:
    """A routine of (matmul, the tokens' rows, their stride, tokens, scratch), for all formats with this dot product."""
    if hasattr(isa, "matrix_dot"):
        multiply_panel = switch([_by_matrix_dots])
    else:
        multiply_panel = switch([_by_dot_products(dot_product, tiles) for tiles in range(1, PANEL_TILES + 1)])

    def multiply(matmul: Matmul, rows: int, stride: int, tokens: int, scratch: int) -> None:
        for first_tile in range(0, matmul.tiles, PANEL_TILES):
            tiles = smaller(PANEL_TILES, matmul.tiles - first_tile)
            for slot in range(tiles):
                unpack_tile(matmul.format, matmul, first_tile + slot, scratch, slot)
            multiply_panel(tiles - 1, matmul, first_tile, rows, stride, tokens, scratch)

    return multiply
