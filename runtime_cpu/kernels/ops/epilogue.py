"""The end of every matrix product: from a tile's 16 sums for one token to its outputs."""

import numpy as np

from quant.formats import TILE_ROWS
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, store
from runtime_cpu.kernels.dsl.vector import Vec, convert, multiply_add, view
from runtime_cpu.kernels.formats import twice_zero
from runtime_cpu.kernels.formats.float16 import load_halves
from runtime_cpu.kernels.ops.floats import floats, load
from runtime_cpu.kernels.records import Matmul


@kernel
def load_scales(matrix: Matmul, tile: int) -> Vec:
    bfloat16_bits = load(pointer(matrix.scales, np.uint16) + tile * TILE_ROWS)
    return view(convert(bfloat16_bits, np.int32) << 16, np.float32)


@kernel
def write_outputs(matmul: Matmul, tile: int, token: int, sums: Vec, scales: Vec) -> None:
    """out = sums × scales + bias"""
    out = pointer(matmul.out, np.float32) + (token * matmul.out_stride + tile * TILE_ROWS)
    addend = floats(0)
    if matmul.bias:
        addend = load_halves(pointer(matmul.bias, np.uint16) + tile * TILE_ROWS)
    if matmul.accumulate:
        addend += load(out)
    store(out, multiply_add(sums, scales, addend))


@kernel
def dequantize_outputs(matmul: Matmul, tile: int, token: int, sums: Ptr, row: int) -> None:
    """From int32 sums of level × x, where x is the token's quantized `row`. The zero may be half an integer, so:

    Σ (level - zero) x × step = (2 Σ level x - 2 zero Σ x) × step / 2
    """
    half_step = pointer(row, np.float32)[0]
    sum_of_x = pointer(row, np.int32)[1]
    doubled = load(sums) * 2 - twice_zero(matmul.format) * sum_of_x
    write_outputs(matmul, tile, token, convert(doubled, np.float32), load_scales(matmul, tile) * half_step)
