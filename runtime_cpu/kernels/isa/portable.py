"""Plain LLVM vector operations, which compile for any processor."""

import numpy as np
from llvmlite import ir

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import I32, Vec, convert, primitive, view, where
from runtime_cpu.kernels.isa import common

WIDTH = 16
FLOAT_SUMS = 4
PANEL = 4, 2
SHIFTED, SIGNED, SMALL_BITS = np.uint16, False, 0
e8p_unpacker = small_dot = matrix_dot = None
four = common.broadcast(WIDTH)


@kernel
def _pair_sums(shorts: Vec) -> Vec:
    pairs = view(shorts, np.int32)
    return (pairs << 16 >> 16) + (pairs >> 16)


@kernel
def dot(total: Vec, weights: Vec, x: Vec) -> Vec:
    """One product of an unsigned and a signed byte fits 16 bits."""
    w, a = view(weights, np.int16), view(x, np.int16)
    return total + _pair_sums((w & 255) * (a << 8 >> 8)) + _pair_sums((w >> 8 & 255) * (a >> 8))


@primitive()
def look_up(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    result = table.type(None)
    for place in map(I32, range(WIDTH)):
        entry = builder.extract_element(table, builder.extract_element(indices, place))
        result = builder.insert_element(result, entry, place)
    return result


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
