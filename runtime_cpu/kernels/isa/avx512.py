"""AVX-512 with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import ArrayLike

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import I8, I32, Vec, Vector, call, constant, intrinsic, primitive, view, where
from runtime_cpu.kernels.isa import common

WIDTH = 64
FLOAT_SUMS = 24
PANEL = 4, 6
SHIFT_TYPE = np.uint16
SIGNED_WEIGHTS = False

broadcast_word = common.word_broadcaster(WIDTH)
widen = common.widen
narrow = common.narrow
pause = common.x86_pause

_BYTES = Vector(types.uint8, WIDTH)
_matrix_rows = constant(types.uint8, 7 - np.arange(WIDTH) % 8)
_vpdpbusd = intrinsic("llvm.x86.avx512.vpdpbusd.512", _BYTES.as_(types.int32))
_vpermb = intrinsic("llvm.x86.avx512.permvar.qi.512", _BYTES)  # reads 6 bits of an index
_vpermi2b = intrinsic("llvm.x86.avx512.vpermi2var.qi.512", _BYTES)  # reads 7


def dot_product(_largest: int) -> common.DotProduct:
    return common.direct(_vpdpbusd)


def nibble_table(entries: ArrayLike) -> Callable[[Vec], Vec]:
    """The table is repeated, so the high nibble needs no mask."""
    table = constant(types.uint8, np.resize(entries, WIDTH))
    return kernel(lambda indices: _vpermb(table(), indices))


def byte_table(entries: ArrayLike) -> Callable[[Vec], Vec]:
    """A kernel that looks up each byte in 256 entries."""
    first, second, third, fourth = (constant(types.uint8, quarter) for quarter in np.reshape(entries, (4, WIDTH)))

    @kernel
    def look_up(indices: Vec) -> Vec:
        lower = _vpermi2b(first(), indices, second())
        upper = _vpermi2b(third(), indices, fourth())
        return where(view(indices, np.int8) < 0, upper, lower)

    return look_up


@primitive()
def _gf2p8affineqb(builder: ir.IRBuilder, value: ir.Value, matrices: ir.Value) -> ir.Value:
    """Byte 7 - i of each eight in `matrices` is the mask whose parity gives bit i."""
    return call(builder, "llvm.x86.vgf2p8affineqb.512", value.type, value, matrices, I8(0))


def bit_matrix(*rows: int) -> Callable[[Vec], Vec]:
    """A kernel that sets bit i of each byte to the parity of its bits in the mask rows[i], or past those to 0."""
    padded = [*rows, *[0] * (8 - len(rows))]
    matrices = constant(types.uint8, padded[::-1] * (WIDTH // 8))
    return kernel(lambda v: _gf2p8affineqb(v, matrices()))


@kernel
def test_bit(v: Vec, bit: int, ones: int) -> Vec:
    return _gf2p8affineqb(v, (ones >> _matrix_rows() & 1) << bit)


@primitive()
def select_bits(builder: ir.IRBuilder, mask: ir.Value, ones: ir.Value, zeros: ir.Value) -> ir.Value:
    """ones & mask | zeros & ~mask, in one instruction. Written with operators, LLVM regroups it into two."""
    words = [builder.bitcast(value, ir.VectorType(I32, 16)) for value in (ones, zeros, mask)]
    return builder.bitcast(call(builder, "llvm.x86.avx512.pternlog.d.512", words[0].type, *words, I32(0xE4)), ones.type)
