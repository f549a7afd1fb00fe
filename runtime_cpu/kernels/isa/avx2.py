"""AVX2 with FMA and F16C: Haswell, Zen and later."""

from collections.abc import Callable

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import Vec, Vector, constant, intrinsic, shuffle, splat, where
from runtime_cpu.kernels.isa import common

WIDTH = 32
FLOAT_SUMS = 6
PANEL = 2, 4
SUMS_IN_MEMORY = True
SHIFT_TYPE = np.uint16
SIGNED_WEIGHTS = False

broadcast_word = common.word_broadcaster(WIDTH)
widen = common.widen
narrow = common.narrow
pause = common.x86_pause

_BYTES = Vector(types.uint8, WIDTH)
_nibbles = constant(types.uint8, np.arange(WIDTH) % 16)
_bytes = splat(_BYTES)
_shorts = splat(_BYTES.as_(types.int16))
_pmaddubsw = intrinsic("llvm.x86.avx2.pmadd.ub.sw", _BYTES.as_(types.int16))  # sums of two byte products, saturated
_pmaddwd = intrinsic("llvm.x86.avx2.pmadd.wd", _BYTES.as_(types.int32))  # sums of two 16-bit products
_pshufb = intrinsic("llvm.x86.avx2.pshuf.b", _BYTES)

_HALF = WIDTH // 2
_lddqu = intrinsic("llvm.x86.avx.ldu.dq.256", _BYTES)  # a load that LLVM does not merge with others
_load_half = loader(_HALF)
_repeat_half = shuffle([lane % _HALF for lane in range(WIDTH)])
_blend_halves = shuffle([lane if lane < _HALF else WIDTH + lane for lane in range(WIDTH)])
# In each half, the last bytes of the first vector and then those of the second.
_align_one, _align_two = (
    shuffle([lane - count + (_HALF if lane % _HALF < count else WIDTH) for lane in range(WIDTH)]) for count in (1, 2)
)


@kernel
def load_behind(start: Ptr, end: Ptr) -> tuple[Vec, Vec, Vec]:
    """A shuffle across a vector's halves is slow, but a load fills both halves for nothing."""
    last_half = common.opaque(_repeat_half(_load_half(end + -_HALF)))
    first_half = common.opaque(_repeat_half(_load_half(start)))
    half_behind = common.opaque(_blend_halves(last_half, first_half))
    v = _lddqu(start)
    return v, _align_one(half_behind, v), _align_two(half_behind, v)


def nibble_table(entries: ArrayLike) -> Callable[[Vec], Vec]:
    table = constant(types.uint8, np.resize(entries, WIDTH))
    return kernel(lambda indices: _pshufb(table(), indices & 15))


@kernel
def test_bit(v: Vec, bit: int, ones: int) -> Vec:
    """By a look-up, since the bits of a nibble then share its shift and mask."""
    table = where((_nibbles() & 1 << bit % 4) > 0, _bytes(ones), 0)
    return _pshufb(table, v >> (bit & 4) & 15)


@kernel
def _begin_shorts(_total: Vec) -> Vec:
    return _shorts(np.int16(0))


@kernel
def _add_to_shorts(partial: Vec, weights: Vec, x: Vec) -> Vec:
    """LLVM would regroup a run's additions into a tree, whose branches do not fit the registers."""
    return common.opaque(partial + _pmaddubsw(weights, x))


@kernel
def _end_shorts(total: Vec, partial: Vec) -> Vec:
    return total + _pmaddwd(partial, _shorts(1))


@kernel
def _add_by_nibbles(total: Vec, weights: Vec, x: Vec) -> Vec:
    low = _pmaddubsw(weights & 15, x)
    high = _pmaddubsw(weights >> 4, x)
    return total + _pmaddwd(low, _shorts(1)) + _pmaddwd(high, _shorts(16))


def dot_product(largest: int) -> common.DotProduct:
    run = common.longest_run(2 * largest * 127)
    return common.DotProduct(_begin_shorts, _add_to_shorts, _end_shorts, run) if run else common.direct(_add_by_nibbles)
