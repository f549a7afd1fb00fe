"""Multiply prepared rows of activations by a packed matrix, in whichever format it has.

Integer sums are exact, and float sums have one order, so one token at a time and many at once give the same bits.
"""

from collections.abc import Callable

import numpy as np

from quant.formats import STEP_COLUMNS, TILE_ROWS
from runtime_cpu.kernels.dsl.compiler import routine, switch
from runtime_cpu.kernels.dsl.memory import pointer
from runtime_cpu.kernels.formats import READERS
from runtime_cpu.kernels.formats.base import FloatReader, Unpacker
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.ops.activations import HEADER_BYTES
from runtime_cpu.kernels.ops.epilogue import load_scales, write_outputs
from runtime_cpu.kernels.ops.float_matmul import Shape, Strides, float_matmul
from runtime_cpu.kernels.ops.floats import load, smaller
from runtime_cpu.kernels.ops.matvec import quantized_matvec
from runtime_cpu.kernels.ops.panel import quantized_matmul
from runtime_cpu.kernels.ops.tiles import PREFETCH_BYTES
from runtime_cpu.kernels.records import Matmul

# A product of floats takes this many at a time.
_TILES = 4
_TOKENS = 6


def _float_weights_matmul(reader: FloatReader) -> Callable[..., None]:
    multiply_block = float_matmul(reader.load)

    def multiply(matmul: Matmul, rows: int, stride: int, tokens: int, scratch: int) -> None:
        columns = matmul.steps * STEP_COLUMNS
        sums = pointer(scratch, np.float32)  # [_TOKENS, _TILES, 16]
        strides = Strides(stride >> 2, b_depth=TILE_ROWS, b_vector=columns * TILE_ROWS, out_row=_TILES * TILE_ROWS)
        for first_tile in range(0, matmul.tiles, _TILES):
            tiles = smaller(_TILES, matmul.tiles - first_tile)
            weights = pointer(matmul.codes + first_tile * matmul.tile_bytes, np.uint16)
            for first_token in range(0, tokens, _TOKENS):
                shape = Shape(rows=smaller(_TOKENS, tokens - first_token), depth=columns, vectors=tiles)
                x = pointer(rows + first_token * stride + HEADER_BYTES, np.float32)
                multiply_block(x, weights, sums, shape, strides, PREFETCH_BYTES // _TILES)
                for token in range(shape.rows):
                    for tile in range(tiles):
                        own_sums = load(sums + (token * _TILES + tile) * TILE_ROWS)
                        scales = load_scales(matmul, first_tile + tile)
                        write_outputs(matmul, first_tile + tile, first_token + token, own_sums, scales)

    return multiply


def _matmul_for(reader: Unpacker | FloatReader) -> Callable[..., None]:
    if isinstance(reader, FloatReader):
        return _float_weights_matmul(reader)
    return quantized_matmul(isa.dot_product(reader.largest_level))


_matmul = switch([_matmul_for(reader) for reader in READERS])
_matvec = switch([quantized_matvec(reader) if isinstance(reader, Unpacker) else None for reader in READERS])


@routine
def multiply(matmul: Matmul, rows: int, stride: int, tokens: int, scratch: int) -> None:
    if tokens == 1 and not matmul.is_float:
        _matvec(matmul.format, matmul, rows, scratch)
    else:
        _matmul(matmul.format, matmul, rows, stride, tokens, scratch)
