"""Multiply prepared activations by a packed matrix.

Integer sums are exact, so one token at a time and many at once give the same bits.
"""

from collections.abc import Callable

import numpy as np

from quant.formats import E8P, FLOAT16, FORMATS, Format
from runtime_cpu.kernels.dsl.compiler import kernel, routine, switch
from runtime_cpu.kernels.dsl.memory import Ptr, Record, pointer, pointer_like, prefetch, registers, store
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.ops.float_product import times_halves
from runtime_cpu.kernels.ops.floats import LANES, load, smaller
from runtime_cpu.kernels.ops.panel import PANEL_TILES, PANEL_VECTORS, panels
from runtime_cpu.kernels.ops.sums import PARTS, WIDTH, Arithmetic, arithmetic, finish, finish_levels, load_scales, words
from runtime_cpu.kernels.ops.unpack import SLICES, Unpacker, byte_vector, unpacker
from runtime_cpu.kernels.records import HEADER_BYTES, SUMS_BYTES

CHAINS = 4 if PARTS == 1 else 1  # independent sums for each part, to hide the dot product's latency
LAG, RING = 2, 4  # steps from the beginning of unpacking to its finish, and steps with room in between
AHEAD = 7168  # bytes

_four = chosen.four


def _one_token(number_format: Format, decoding: Unpacker, chosen_arithmetic: Arithmetic) -> Callable[..., None]:
    bits, (begin_unpacking, finish_unpacking) = number_format.bits, decoding
    (begin, add, end), lowered = chosen_arithmetic

    @kernel
    def look_ahead(codes: Ptr, step: int, last: int, slices: Ptr) -> None:
        for part in range(PARTS):
            line = codes + (64 * bits * smaller(step, last) + part * WIDTH)
            begin_unpacking(line, slices + ((step & RING - 1) * PARTS + part) * SLICES)

    def multiply(product: Record, row: int, scratch: int) -> None:
        x, out = pointer(row + HEADER_BYTES, np.int32), pointer(scratch, np.int32)
        codes, steps = pointer(product.codes, np.uint8), product.steps
        planes, sums, partial = registers(byte_vector(0)), registers(words(0)), registers(begin(words(0)))
        slices = pointer_like(scratch + 64, byte_vector(0))
        done, last = 0, product.tiles * steps - 1
        for step in range(LAG):
            look_ahead(codes, step, last, slices)
        for tile in range(product.tiles):
            for i in range(PARTS * CHAINS):
                sums[i] = words(0)
            for step in range(steps):
                for line in range(bits):
                    prefetch(codes + 64 * bits * done, AHEAD + 64 * line)
                look_ahead(codes, done + LAG, last, slices)
                for part in range(PARTS):
                    at = codes + (64 * bits * done + part * WIDTH)
                    finish_unpacking(at, slices + ((done & RING - 1) * PARTS + part) * SLICES, planes)
                    for i in range(CHAINS):
                        partial[i] = begin(sums[part * CHAINS + i])
                    for i in range(8):
                        partial[i % CHAINS] = add(partial[i % CHAINS], planes[i], _four(x + 8 * step, i))
                    for i in range(CHAINS):
                        sums[part * CHAINS + i] = end(sums[part * CHAINS + i], partial[i])
                done += 1
            for part in range(PARTS):
                total = sums[part * CHAINS]
                for i in range(1, CHAINS):
                    total += sums[part * CHAINS + i]
                store(out + part * WIDTH // 4, total)
            finish_levels(product, tile, 0, out, row, lowered)

    return multiply


def _one_token_by_parts(
    number_format: Format, decoding: Unpacker, chosen_arithmetic: Arithmetic
) -> Callable[..., None]:
    """A pass over the tile for each vector of its lines, for a decoder whose tables fill the registers."""
    step_bytes, unpack, ((begin, add, end), lowered) = 64 * number_format.bits, decoding.at_once(), chosen_arithmetic

    def multiply(product: Record, row: int, scratch: int) -> None:
        x, out, planes = pointer(row + HEADER_BYTES, np.int32), pointer(scratch, np.int32), registers(byte_vector(0))
        steps, tile_bytes = product.steps, product.steps * step_bytes
        for tile in range(product.tiles):
            for part in range(PARTS):
                codes, total = pointer(product.codes + tile * tile_bytes + part * WIDTH, np.uint8), words(0)
                for step in range(steps):
                    prefetch(codes + step * step_bytes, tile_bytes + 64 * (part & 1))
                    unpack(codes + step * step_bytes, planes)
                    partial = begin(total)
                    for i in range(8):
                        partial = add(partial, planes[i], _four(x + 8 * step, i))
                    total = end(total, partial)
                store(out + part * WIDTH // 4, total)
            finish_levels(product, tile, 0, out, row, lowered)

    return multiply


def _levels_product(number_format: Format) -> Callable[..., None]:
    bits, sums = number_format.bits, arithmetic(number_format)
    decoding = unpacker(number_format, sums.lowered)
    decode = (_one_token_by_parts if PARTS == 4 and number_format is E8P else _one_token)(number_format, decoding, sums)
    decode.__qualname__ = f"decode_{number_format.name}"  # benchmarks/loops.py finds it by this name
    one_token, unpack, panel = routine(decode), decoding.at_once(), panels(sums)

    def multiply(product: Record, rows: int, stride: int, tokens: int, scratch: int) -> None:
        if tokens == 1:
            one_token(product, rows, scratch)
            return
        planes, codes = pointer_like(scratch + SUMS_BYTES, byte_vector(0)), pointer(product.codes, np.uint8)
        for first in range(0, product.tiles, PANEL_TILES):
            tiles = smaller(PANEL_TILES, product.tiles - first)
            for tile in range(tiles):
                for step in range(product.steps):
                    for line in range(bits):
                        prefetch(codes, AHEAD + 64 * line)
                    for part in range(PARTS):
                        unpack(codes + part * WIDTH, planes + (step * PANEL_VECTORS + tile * PARTS + part) * 8)
                    codes = codes + 64 * bits
            panel(tiles - 1, product, first, rows, stride, tokens, scratch)

    return multiply


def _float_product(product: Record, rows: int, stride: int, tokens: int, scratch: int) -> None:
    columns, sums = 32 * product.steps, pointer(scratch, np.float32)
    strides = stride >> 2, LANES, LANES * columns, 4 * LANES
    for first in range(0, product.tiles, 4):
        tiles, weights = smaller(4, product.tiles - first), pointer(product.codes, np.uint16) + first * LANES * columns
        for token in range(0, tokens, 6):
            count, x = smaller(6, tokens - token), pointer(rows + token * stride + HEADER_BYTES, np.float32)
            times_halves(x, weights, sums, (count, columns, tiles), strides, AHEAD // 4)
            for t in range(count):
                for tile in range(tiles):
                    scale = load_scales(product, first + tile)
                    finish(product, first + tile, token + t, load(sums + (4 * t + tile) * LANES), scale)


multiply = switch([_float_product if entry is FLOAT16 else _levels_product(entry) for entry in FORMATS.values()])
"""multiply(format number, product, prepared rows, their stride in bytes, tokens, scratch)"""
