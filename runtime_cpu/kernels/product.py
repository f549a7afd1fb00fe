"""Multiply prepared activations by a packed matrix.

Integer sums are exact, so one token at a time and many at once give the same bits.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from quant.formats import FLOAT16, FORMATS, Format
from runtime_cpu.kernels.compiler import kernel, switch
from runtime_cpu.kernels.float_product import times_halves
from runtime_cpu.kernels.floats import LANES, floats, load, load_halves, smaller
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.isa.common import SmallDot, direct
from runtime_cpu.kernels.memory import Ptr, Record, pointer, pointer_like, prefetch, registers, store
from runtime_cpu.kernels.unpack import SLICES, Unpacker, byte_vector, unpacker
from runtime_cpu.kernels.vector import Vec, Vector, convert, multiply_add, splat, view
from runtime_cpu.records import HEADER_BYTES, SUMS_BYTES

WIDTH = chosen.WIDTH
PARTS = 64 // WIDTH  # vectors in a line of codes
CHAINS = 4 if PARTS == 1 else 1  # independent sums for each, to hide the dot product's latency
PANEL_VECTORS, PANEL_TOKENS = chosen.PANEL
PANEL_TILES = PANEL_VECTORS // PARTS
LAG, RING = 2, 4  # steps from the beginning of unpacking to its finish, and steps with room in between
AHEAD = 7168  # bytes

_words = splat(Vector(types.int32, WIDTH // 4))
_ANY_LEVELS = direct(chosen.dot)


@kernel
def _four(x: Ptr, index: int) -> Vec:
    """Four activations in every lane."""
    return view(_words(x[index]), np.uint8)


@kernel
def load_scales(product: Record, tile: int) -> Vec:
    return view(convert(load(pointer(product.scales, np.uint16) + tile * LANES), np.int32) << 16, np.float32)


@kernel
def _finish(product: Record, tile: int, token: int, sums: Vec, scale: Vec) -> None:
    out = pointer(product.out, np.float32) + (token * product.out_stride + tile * LANES)
    base = load_halves(pointer(product.bias, np.uint16) + tile * LANES) if product.bias else floats(0)
    store(out, multiply_add(sums, scale, base + load(out) if product.accumulate else base))


@kernel
def _finish_levels(product: Record, tile: int, token: int, sums: Ptr, row: int) -> None:
    """`row` is the token's prepared input, whose header holds half its step and the sum of its int8 values."""
    centred = load(sums) * 2 - product.twice_zero * pointer(row, np.int32)[1]
    _finish(
        product, tile, token, convert(centred, np.float32), load_scales(product, tile) * pointer(row, np.float32)[0]
    )


def _one_token(bits: int, decoding: Unpacker, dots: SmallDot) -> Callable[..., None]:
    (begin_unpacking, finish_unpacking), (begin, add, end) = decoding, dots

    @kernel
    def look_ahead(codes: Ptr, step: int, last: int, slices: Ptr) -> None:
        for part in range(PARTS):
            line = codes + (64 * bits * smaller(step, last) + part * WIDTH)
            begin_unpacking(line, slices + ((step & RING - 1) * PARTS + part) * SLICES)

    @kernel
    def multiply(product: Record, row: int, scratch: int) -> None:
        x, out = pointer(row + HEADER_BYTES, np.int32), pointer(scratch, np.int32)
        codes, steps = pointer(product.codes, np.uint8), product.steps
        planes, sums, partial = registers(byte_vector(0)), registers(_words(0)), registers(begin(_words(0)))
        slices = pointer_like(scratch + 64, byte_vector(0))
        done, last = 0, product.tiles * steps - 1
        for step in range(LAG):
            look_ahead(codes, step, last, slices)
        for tile in range(product.tiles):
            for i in range(PARTS * CHAINS):
                sums[i] = _words(0)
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
                        partial[i % CHAINS] = add(partial[i % CHAINS], planes[i], _four(x, 8 * step + i))
                    for i in range(CHAINS):
                        sums[part * CHAINS + i] = end(sums[part * CHAINS + i], partial[i])
                done += 1
            for part in range(PARTS):
                total = sums[part * CHAINS]
                for i in range(1, CHAINS):
                    total += sums[part * CHAINS + i]
                store(out + part * WIDTH // 4, total)
            _finish_levels(product, tile, 0, out, row)

    return multiply


def _panel(dots: SmallDot, tiles: int) -> Callable[..., None]:
    begin, add, end = dots
    vectors = tiles * PARTS

    def multiply(product: Record, first: int, rows: int, stride: int, tokens: int, scratch: int) -> None:
        """Unpacked tiles times all tokens. The last group of tokens may read spare rows, and drops their sums."""
        planes, out = pointer_like(scratch + SUMS_BYTES, byte_vector(0)), pointer(scratch, np.int32)
        sums, partial, steps = registers(_words(0)), registers(begin(_words(0))), product.steps
        for token in range(0, tokens, PANEL_TOKENS):
            x = pointer(rows + token * stride + HEADER_BYTES, np.int32)
            for i in range(PANEL_TOKENS * vectors):
                sums[i] = _words(0)
            for step in range(steps):
                for i in range(PANEL_TOKENS * vectors):
                    partial[i] = begin(sums[i])
                for plane in range(8):
                    for t in range(PANEL_TOKENS):
                        four = _four(x + t * (stride >> 2), 8 * step + plane)
                        for v in range(vectors):
                            weights = planes[(step * PANEL_VECTORS + v) * 8 + plane]
                            partial[t * vectors + v] = add(partial[t * vectors + v], weights, four)
                for i in range(PANEL_TOKENS * vectors):
                    sums[i] = end(sums[i], partial[i])
            for i in range(PANEL_TOKENS * vectors):
                store(out + i * WIDTH // 4, sums[i])
            for t in range(smaller(PANEL_TOKENS, tokens - token)):
                for tile in range(tiles):
                    row = rows + (token + t) * stride
                    _finish_levels(product, first + tile, token + t, out + (t * tiles + tile) * LANES, row)

    return multiply


@cache
def _panels(dots: SmallDot) -> Callable[..., None]:
    return switch([_panel(dots, tiles + 1) for tiles in range(PANEL_TILES)])


def _levels_product(number_format: Format) -> Callable[..., None]:
    bits, decoding = number_format.bits, unpacker(number_format)
    dots = chosen.small_dot if chosen.small_dot and number_format.level_bits <= 4 else _ANY_LEVELS
    one_token, unpack, panel = _one_token(bits, decoding, dots), decoding.at_once(), _panels(dots)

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
                    _finish(product, first + tile, token + t, load(sums + (4 * t + tile) * LANES), scale)


multiply = switch([_float_product if entry is FLOAT16 else _levels_product(entry) for entry in FORMATS.values()])
"""multiply(format number, product, prepared rows, their stride in bytes, tokens, scratch)"""
