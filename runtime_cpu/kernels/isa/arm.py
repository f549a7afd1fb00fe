"""What all 64-bit ARM processors share. E8P is decoded with their table look-ups of up to 64 bytes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from quant.formats import e8p
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import I8, I32, Vec, Vector, call, intrinsic, primitive, shuffle, view, where
from runtime_cpu.kernels.isa import common

__all__ = ["FLOAT_SUMS", "SHIFTED", "SIGNED", "WIDTH", "e8p_unpacker", "four", "look_up", "narrow", "pause", "widen"]

WIDTH = 16
FLOAT_SUMS = 5
SHIFTED, SIGNED = np.uint8, True
BYTES = Vector(types.uint8, WIDTH)
WORDS = BYTES.as_(types.int32)

look_up = intrinsic("llvm.aarch64.neon.tbl1.v16i8", BYTES)
widen, narrow = common.widen, common.narrow
_load, _load_words = loader(WIDTH), loader(4)
_lane0, _lane1, _lane2, _lane3 = (shuffle([place] * 4) for place in range(4))
_count_bits = intrinsic("llvm.ctpop.v16i8", BYTES)


@primitive(types.none)
def pause(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


@kernel
def four(x: Ptr, index: int) -> Vec:
    """As a lane of a register, which a dot product can take as it is."""
    v, place = _load_words(x + (index & -4)), index & 3
    return view(
        _lane0(v) if place == 0 else _lane1(v) if place == 1 else _lane2(v) if place == 2 else _lane3(v), np.uint8
    )


def _table(entries: Any) -> Any:
    """A primitive of indices, or of defaults and indices. An index past the end gives the default, or 0."""
    registers = np.reshape(np.asarray(entries) % 256, (-1, WIDTH)).tolist()

    @primitive()
    def look(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        *default, indices = values
        name = f"llvm.aarch64.neon.tb{'x' if default else 'l'}{len(registers)}.v16i8"
        table = [indices.type(registers[0])]
        if len(registers) > 1:  # loaded together, or LLVM would share equal registers and copy them about
            stored = ir.Constant.literal_array([indices.type(register) for register in registers])
            kind = ir.LiteralStructType([indices.type] * len(registers))
            address = builder.bitcast(cgutils.global_constant(builder, "table", stored, "private"), I8.as_pointer())
            loaded = call(builder, f"llvm.aarch64.neon.ld1x{len(registers)}.v16i8.p0", kind, address)
            table = [builder.extract_value(loaded, place) for place in range(len(registers))]
        return call(builder, name, indices.type, *default, *table, indices)

    return look


@primitive()
def _over_nibble(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """high << 4 | low & 15"""
    return call(builder, "llvm.aarch64.neon.vsli.v16i8", low.type, low, high, I32(4))


def _signs_table(weights: tuple[int, int], last: bool = False) -> Any:
    """From the inverted shift and four signs to the levels that two of those weights have at size 0, in two nibbles."""
    shift, signs = np.divmod(np.arange(32), 16)
    shift = 1 - shift
    signs = signs ^ (shift << 3) * last
    return _table(
        sum(np.where(signs >> weight & 1, 8, 6) + shift << at for weight, at in zip(weights, (0, 4), strict=True))
    )


_FIELDS = np.array([0, 2, 4, 6])
_high_rank, _run_start, _run_length, _run_base = map(
    _table, (e8p.HIGH_RANK, e8p.RUN_START, e8p.RUN_LENGTH, e8p.RUN_BASE)
)
_mask_sizes = _table(((np.arange(16)[:, None] >> np.arange(4) & 1) << _FIELDS).sum(1))
_front_sizes, _back_sizes = (_table((half << _FIELDS).sum(1)) for half in np.hsplit(e8p.SIZES[e8p.WITH_A_TWO], 2))
_even_signs, _odd_signs, _last_signs = _signs_table((0, 2)), _signs_table((1, 3)), _signs_table((1, 3), last=True)


@kernel
def _unpack_e8p(codes: Ptr, _slices: Ptr, planes: Ptr) -> None:
    number, signs = _load(codes), _load(codes + 64)
    low, high = number & 15, number >> 4
    along = _high_rank(high) - _run_start(low)
    is_mask = where(along < _run_length(low), along & 0, 255)
    place = along + _run_base(low) | is_mask  # among the patterns with a 2
    front, back = _front_sizes(_mask_sizes(low), place), _back_sizes(_mask_sizes(high), place)
    shift = _count_bits(front ^ back ^ signs) + is_mask & 1  # counting bits takes a 2 for odd
    first, second = _over_nibble(signs, shift), _over_nibble(signs >> 4, shift)
    # Sizes count up from a positive level and down from a negative one, which is an XOR in both cases.
    w02, w13 = _even_signs(first) ^ (front + front) & 0x66, _odd_signs(first) ^ front >> 1 & 0x66
    w46, w57 = _even_signs(second) ^ (back + back) & 0x66, _last_signs(second) ^ back >> 1 & 0x66
    planes[0], planes[1], planes[2], planes[3] = w02 & 15, w13 & 15, w02 >> 4, w13 >> 4
    planes[4], planes[5], planes[6], planes[7] = w46 & 15, w57 & 15, w46 >> 4, w57 >> 4


e8p_unpacker = common.nothing, _unpack_e8p
