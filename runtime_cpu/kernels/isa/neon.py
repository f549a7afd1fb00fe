"""64-bit ARM with plain NEON: Cortex-A53, and the Cortex-A72 of the Raspberry Pi 4."""

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import Vec, Vector, convert, intrinsic, shuffle, splat, view
from runtime_cpu.kernels.isa import common
from runtime_cpu.kernels.isa.arm import *  # noqa: F403
from runtime_cpu.kernels.isa.arm import WORDS

PANEL = 4, 2

_shorts = splat(Vector(types.int16, 16))
_low_half = shuffle(range(8))
_high_half = shuffle(range(8, 16))
_saddlp = intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", WORDS)  # sums of pairs, widened
_addp = intrinsic("llvm.aarch64.neon.addp.v4i32", WORDS)  # sums of pairs


@kernel
def _begin_shorts(_total: Vec) -> Vec:
    return _shorts(np.int16(0))


@kernel
def _add_to_shorts(partial: Vec, weights: Vec, x: Vec) -> Vec:
    return partial + convert(view(weights, np.int8), np.int16) * convert(view(x, np.int8), np.int16)


@kernel
def _end_shorts(total: Vec, partial: Vec) -> Vec:
    return total + _addp(_saddlp(_low_half(partial)), _saddlp(_high_half(partial)))


def dot_product(largest: int) -> common.DotProduct:
    return common.DotProduct(_begin_shorts, _add_to_shorts, _end_shorts, common.longest_run(largest * 127))
