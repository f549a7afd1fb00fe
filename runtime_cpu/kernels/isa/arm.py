"""What all 64-bit ARM processors share."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import ArrayLike

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import I8, I32, Vec, Vector, call, intrinsic, primitive, shuffle, splat, view, where
from runtime_cpu.kernels.isa import common

__all__ = [
    "FLOAT_SUMS",
    "SHIFT_TYPE",
    "SIGNED_WEIGHTS",
    "WIDTH",
    "broadcast_word",
    "count_bits",
    "join_nibbles",
    "long_table",
    "narrow",
    "nibble_table",
    "pause",
    "test_bit",
    "widen",
]

WIDTH = 16
FLOAT_SUMS = 5
SHIFT_TYPE = np.uint8
SIGNED_WEIGHTS = True
BYTES = Vector(types.uint8, WIDTH)
WORDS = BYTES.as_(types.int32)

widen = common.widen
narrow = common.narrow
count_bits = intrinsic("llvm.ctpop.v16i8", BYTES)
_bytes = splat(BYTES)
_load_words = loader(4)
_lane0, _lane1, _lane2, _lane3 = (shuffle([place] * 4) for place in range(4))


@primitive(types.none)
def pause(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


@kernel
def broadcast_word(x: Ptr, index: int) -> Vec:
    """From a lane of a register, which a dot product can take as it is."""
    words = _load_words(x + (index & -4))
    if index & 2:
        return view(_lane3(words) if index & 1 else _lane2(words), np.uint8)
    return view(_lane1(words) if index & 1 else _lane0(words), np.uint8)


def long_table(entries: ArrayLike) -> Callable[..., Vec]:
    """A primitive of indices, or of defaults and indices. An index past the end gives the default, or 0."""
    registers = np.reshape(np.asarray(entries) % 256, (-1, WIDTH)).tolist()
    count = len(registers)

    def load_table(builder: ir.IRBuilder, kind: ir.VectorType) -> list[ir.Value]:
        if count == 1:
            return [kind(registers[0])]
        # Loaded together, or LLVM would share equal registers and copy them about.
        stored = ir.Constant.literal_array([kind(register) for register in registers])
        address = builder.bitcast(cgutils.global_constant(builder, "table", stored, "private"), I8.as_pointer())
        loaded = call(builder, f"llvm.aarch64.neon.ld1x{count}.v16i8.p0", ir.LiteralStructType([kind] * count), address)
        return [builder.extract_value(loaded, index) for index in range(count)]

    @primitive()
    def look_up(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        *defaults, indices = values
        table = load_table(builder, indices.type)
        instruction = "tbx" if defaults else "tbl"
        return call(builder, f"llvm.aarch64.neon.{instruction}{count}.v16i8", indices.type, *defaults, *table, indices)

    return look_up


def nibble_table(entries: ArrayLike) -> Callable[[Vec], Vec]:
    look_up = long_table(entries)
    return kernel(lambda indices: look_up(indices & 15))


@kernel
def test_bit(v: Vec, bit: int, ones: int) -> Vec:
    """One `cmtst`, which LLVM turns into two or three instructions if it can see the mask or the result's use."""
    mask = common.opaque(_bytes(1 << bit))
    return common.opaque(where((v & mask) > 0, _bytes(255), 0)) & ones


@primitive()
def join_nibbles(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """high << 4 | low & 15"""
    return call(builder, "llvm.aarch64.neon.vsli.v16i8", low.type, low, high, I32(4))
