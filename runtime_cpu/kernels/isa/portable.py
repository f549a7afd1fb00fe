"""Plain LLVM vector operations, which compile for any processor."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import ArrayLike

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import I16, I32, Vec, Vector, convert, primitive, splat, view, where
from runtime_cpu.kernels.isa import common

WIDTH = 16
FLOAT_SUMS = 4
PANEL = 4, 2
SHIFT_TYPE = np.uint16
SIGNED_WEIGHTS = False

broadcast_word = common.word_broadcaster(WIDTH)
_bytes = splat(Vector(types.uint8, WIDTH))


@kernel
def _pair_sums(shorts: Vec) -> Vec:
    pairs = view(shorts, np.int32)
    return (pairs << 16 >> 16) + (pairs >> 16)


@kernel
def _add_products(total: Vec, weights: Vec, x: Vec) -> Vec:
    """One product of an unsigned and a signed byte fits 16 bits."""
    weight_pairs = view(weights, np.int16)
    x_pairs = view(x, np.int16)
    even = (weight_pairs & 255) * (x_pairs << 8 >> 8)
    odd = (weight_pairs >> 8 & 255) * (x_pairs >> 8)
    return total + _pair_sums(even) + _pair_sums(odd)


def dot_product(_largest: int) -> common.DotProduct:
    return common.direct(_add_products)


def nibble_table(entries: ArrayLike) -> Callable[[Vec], Vec]:
    """Without a byte shuffle, each scalar load fetches the entries of two neighbouring bytes."""
    single = np.asarray(entries) % 256
    both = (single[:, None] << 8 | single).ravel().tolist()

    @primitive()
    def load_pairs(builder: ir.IRBuilder, indices: ir.Value) -> ir.Value:
        table = cgutils.global_constant(builder, "table", ir.ArrayType(I16, len(both))(both), "private")
        result = indices.type(None)
        for place in map(I32, range(indices.type.count)):
            entry = builder.gep(table, [I32(0), builder.extract_element(indices, place)])
            result = builder.insert_element(result, builder.load(entry), place)
        return result

    @kernel
    def look_up(indices: Vec) -> Vec:
        pairs = view(indices, np.uint16)
        return view(load_pairs(pairs & 15 | pairs >> 4 & 0xF0), np.uint8)

    return look_up


@kernel
def test_bit(v: Vec, bit: int, ones: int) -> Vec:
    return where((v & 1 << bit) > 0, _bytes(ones), 0)


@kernel
def widen(halves: Vec) -> Vec:
    """By bit arithmetic, since a processor without the instruction would call a library."""
    bits = convert(halves, np.int32)
    size = (bits & 0x7FFF) << 13
    scaled = where(size < 0x0F800000, view(view(size, np.float32) * 2.0**112, np.int32), size | 0x7F800000)
    return view(scaled | (bits & 0x8000) << 16, np.float32)


@kernel
def narrow(values: Vec) -> Vec:
    """Rounds to nearest, ties to even."""
    bits = view(values, np.int32)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = view(view(size, np.float32) + 0.5, np.int32) - 0x3F000000
    halves = where(size < 113 << 23, subnormal, where(normal < 0x7C00, normal, 0x7C00))
    return convert(halves | bits >> 16 & 0x8000, np.uint16)


@kernel
def pause() -> None:
    pass
