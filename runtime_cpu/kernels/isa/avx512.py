"""AVX-512 with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later."""

import numpy as np
from llvmlite import ir
from numba import types

from quant.formats import e8p
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import I8, I32, Vec, Vector, call, constant, intrinsic, primitive, view, where
from runtime_cpu.kernels.isa import common

WIDTH = 64
FLOAT_SUMS = 24
PANEL = 4, 6
SHIFTED, SIGNED, SMALL_BITS = np.uint16, False, 0

_BYTES = Vector(types.uint8, WIDTH)
_load = loader(WIDTH)
_permute = intrinsic("llvm.x86.avx512.vpermi2var.qi.512", _BYTES)

dot = intrinsic("llvm.x86.avx512.vpdpbusd.512", _BYTES.as_(types.int32))
small_dot = matrix_dot = None
four = common.broadcast(WIDTH)
look_up = intrinsic("llvm.x86.avx512.pshuf.b.512", _BYTES)
widen, narrow, pause = common.widen, common.narrow, common.x86_pause


def _bit_map(*outputs: int) -> Vec:
    """A primitive that sets bit i of each byte to the parity of its bits in the mask outputs[i]."""
    matrix = [*outputs, *[0] * (8 - len(outputs))][::-1] * 8

    @primitive()
    def apply(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return call(builder, "llvm.x86.vgf2p8affineqb.512", value.type, value, value.type(matrix), I8(0))

    return apply


def _size_table(weights: list[int]) -> Vec:
    """A kernel from pattern numbers to 3 - m of four weights, at two bits each."""
    table = ((3 - e8p.SIZES[:, weights]) << [0, 2, 4, 6]).sum(1)
    a, b, c, d = (constant(types.uint8, part) for part in table.reshape(4, WIDTH))

    @kernel
    def sizes(number: Vec) -> Vec:
        return where(view(number, np.int8) < 0, _permute(c(), number, d()), _permute(a(), number, b()))

    return sizes


def _level(size: int, sign: int, shift: int) -> Vec:
    """2 (4 + m) for plus and 2 (3 - m) for minus, plus the shift, are linear over GF(2) in the bits at these places."""
    signs = 1 << sign | (1 << shift if sign == 7 else 0)
    return _bit_map(1 << shift, 1 << size ^ signs, 2 << size ^ signs, signs)


_front, _back = _size_table([4, 5, 0, 1]), _size_table([6, 7, 2, 3])
_parity = _bit_map(*[0xFF] * 8)
_w0, _w1, _w2, _w3 = _level(4, 0, 2), _level(6, 1, 2), _level(4, 2, 0), _level(6, 3, 0)
_w4, _w5, _w6, _w7 = _level(0, 4, 6), _level(2, 5, 6), _level(0, 6, 4), _level(2, 7, 4)


@primitive()
def _select_bits(builder: ir.IRBuilder, ones: ir.Value, zeros: ir.Value, mask: ir.Value) -> ir.Value:
    """One instruction. Written with operators, LLVM regroups it into two."""
    words = [builder.bitcast(value, ir.VectorType(I32, 16)) for value in (ones, zeros, mask)]
    return builder.bitcast(call(builder, "llvm.x86.avx512.pternlog.d.512", words[0].type, *words, I32(0xE4)), ones.type)


@kernel
def _blend(mask: int, ones: Vec, zeros: Vec) -> Vec:
    return _select_bits(ones, zeros, ones & 0 | mask)


@kernel
def _pair_up(codes: Ptr, pairs: Ptr) -> None:
    number, signs = _load(codes), _load(codes + 64)
    front, back = _front(number), _back(number)
    shift = _parity(signs ^ ((front ^ back) & 0x55))
    # Gather the two sizes, two signs and the shift that a pair of weights needs into one byte.
    front_signs, back_signs = _blend(0x33, signs, shift), _blend(0xCC, signs, shift)
    pairs[0], pairs[1] = _blend(0xF0, front, front_signs), _blend(0xF0, back, back_signs)
    pairs[2], pairs[3] = _blend(0x0F, front, front_signs), _blend(0x0F, back, back_signs)


@kernel
def _levels(_codes: Ptr, pairs: Ptr, planes: Ptr) -> None:
    planes[0], planes[1], planes[2], planes[3] = _w0(pairs[0]), _w1(pairs[0]), _w2(pairs[1]), _w3(pairs[1])
    planes[4], planes[5], planes[6], planes[7] = _w4(pairs[2]), _w5(pairs[2]), _w6(pairs[3]), _w7(pairs[3])


e8p_unpacker = _pair_up, _levels
