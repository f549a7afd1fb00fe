"""64-bit ARM with plain NEON: Cortex-A53, and the Cortex-A72 of the Raspberry Pi 4."""

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import Vec, Vector, convert, intrinsic, shuffle, splat, view
from runtime_cpu.kernels.isa import common
from runtime_cpu.kernels.isa.arm import *  # noqa: F403
from runtime_cpu.kernels.isa.arm import WORDS

PANEL = 4, 2
SMALL_BITS = 5
matrix_dot = None

_shorts = splat(Vector(types.int16, 16))
_low, _high = shuffle(range(8)), shuffle(range(8, 16))
_widening_pairs = intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", WORDS)
_pairs = intrinsic("llvm.aarch64.neon.addp.v4i32", WORDS)


@kernel
def _begin(_total: Vec) -> Vec:
    return _shorts(np.int16(0))


@kernel
def _add(partial: Vec, weights: Vec, x: Vec) -> Vec:
    """Eight of these reach at most 8 × 31 × 127, which fits 16 bits."""
    return partial + convert(view(weights, np.int8), np.int16) * convert(view(x, np.int8), np.int16)


@kernel
def _end(total: Vec, partial: Vec) -> Vec:
    return total + _pairs(_widening_pairs(_low(partial)), _widening_pairs(_high(partial)))


@kernel
def dot(total: Vec, weights: Vec, x: Vec) -> Vec:
    return _end(total, _add(_begin(total), weights, x))


small_dot = common.SmallDot(_begin, _add, _end)
