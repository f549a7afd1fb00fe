"""What every product of packed levels shares: its choice of dot product, and the way from sums to outputs."""

from typing import NamedTuple

import numpy as np
from numba import types

from quant.formats import Format
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, Record, pointer, store
from runtime_cpu.kernels.dsl.vector import Vec, Vector, convert, multiply_add, splat, view
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.isa.common import SmallDot, direct
from runtime_cpu.kernels.ops.floats import LANES, floats, load, load_halves

WIDTH = chosen.WIDTH
PARTS = 64 // WIDTH  # vectors in a line of codes

words = splat(Vector(types.int32, WIDTH // 4))
_ANY_LEVELS = direct(chosen.dot)


class Arithmetic(NamedTuple):
    dots: SmallDot
    lowered: int
    """Taken off each level, where the dot product is signed and a level would not fit."""


def arithmetic(number_format: Format) -> Arithmetic:
    small = number_format.level_bits <= chosen.SMALL_BITS
    return Arithmetic(
        chosen.small_dot if small else _ANY_LEVELS, 128 * (chosen.SIGNED and number_format.level_bits == 8)
    )


@kernel
def load_scales(product: Record, tile: int) -> Vec:
    return view(convert(load(pointer(product.scales, np.uint16) + tile * LANES), np.int32) << 16, np.float32)


@kernel
def finish(product: Record, tile: int, token: int, sums: Vec, scale: Vec) -> None:
    out = pointer(product.out, np.float32) + (token * product.out_stride + tile * LANES)
    base = load_halves(pointer(product.bias, np.uint16) + tile * LANES) if product.bias else floats(0)
    store(out, multiply_add(sums, scale, base + load(out) if product.accumulate else base))


@kernel
def finish_levels(product: Record, tile: int, token: int, sums: Ptr, row: int, lowered: int) -> None:
    """`row` is the token's prepared input, whose header holds half its step and the sum of its int8 values."""
    centred = load(sums) * 2 - (product.twice_zero - 2 * lowered) * pointer(row, np.int32)[1]
    finish(product, tile, token, convert(centred, np.float32), load_scales(product, tile) * pointer(row, np.float32)[0])
