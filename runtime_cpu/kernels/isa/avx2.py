"""AVX2 with FMA and F16C: Haswell, Zen and later."""

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import Vec, Vector, intrinsic, splat
from runtime_cpu.kernels.isa import common

WIDTH = 32
FLOAT_SUMS = 6
PANEL = 2, 4
SHIFTED, SIGNED, SMALL_BITS = np.uint16, False, 4
e8p_unpacker = matrix_dot = None
four = common.broadcast(WIDTH)

_BYTES = Vector(types.uint8, WIDTH)
_shorts = splat(_BYTES.as_(types.int16))
_byte_pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", _BYTES.as_(types.int16))
_short_pairs = intrinsic("llvm.x86.avx2.pmadd.wd", _BYTES.as_(types.int32))

look_up = intrinsic("llvm.x86.avx2.pshuf.b", _BYTES)
widen, narrow, pause = common.widen, common.narrow, common.x86_pause


@kernel
def dot(total: Vec, weights: Vec, x: Vec) -> Vec:
    """A nibble at a time, because two full products can saturate 16 bits."""
    low, high = _byte_pairs(weights & 15, x), _byte_pairs(weights >> 4, x)
    return total + _short_pairs(low, _shorts(1)) + _short_pairs(high, _shorts(16))


@kernel
def _begin(_total: Vec) -> Vec:
    return _shorts(np.int16(0))


@kernel
def _add(partial: Vec, weights: Vec, x: Vec) -> Vec:
    """Eight of these reach at most 16 × 15 × 127, which fits 16 bits."""
    return partial + _byte_pairs(weights, x)


@kernel
def _end(total: Vec, partial: Vec) -> Vec:
    return total + _short_pairs(partial, _shorts(1))


small_dot = common.SmallDot(_begin, _add, _end)
