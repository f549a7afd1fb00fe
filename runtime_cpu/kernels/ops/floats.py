"""Float arithmetic on 16 lanes. The width is the same on every instruction set, and so is the order of every sum."""

import math
from typing import Any

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import Vec, Vector, constant, multiply_add, shuffle, splat, square_root, view, where

LANES = 16
ROUNDER = 1.5 * 2**23
"""Adding this to a small float leaves the nearest integer in its low bits."""

load = loader(LANES)
floats = splat(Vector(types.float32, LANES))
lane_numbers = constant(types.int32, range(LANES))
swap1, swap2, swap4, swap8 = (shuffle([lane ^ distance for lane in range(LANES)]) for distance in (1, 2, 4, 8))


@kernel
def smaller(a: int, b: int) -> int:
    return a if a < b else b


@kernel
def greater(a: int, b: int) -> int:
    return a if a > b else b


@kernel
def maximum(a: Vec, b: Any) -> Vec:
    return where(a > b, a, b)


@kernel
def absolute(v: Vec) -> Vec:
    return view(view(v, np.int32) & 0x7FFFFFFF, np.float32)


@kernel
def sum_of_lanes(v: Vec) -> Vec:
    """In every lane."""
    v += swap8(v)
    v += swap4(v)
    v += swap2(v)
    return v + swap1(v)


@kernel
def largest_lane(v: Vec) -> Vec:
    """In every lane."""
    v = maximum(v, swap8(v))
    v = maximum(v, swap4(v))
    v = maximum(v, swap2(v))
    return maximum(v, swap1(v))


_QUARTER_HIGH = float(np.float32(math.pi / 2))
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH
_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


@kernel
def exp(x: Vec) -> Vec:
    """eˣ = 2ⁿ eʳ, with a Taylor series for |r| ≤ ½ ln 2. The clamp keeps results and their products out of the
    subnormal range, where some processors are very slow."""
    x = where(x < -60.0, -60.0, where(x > 60.0, 60.0, x))
    shifted = multiply_add(x, 1 / _LN2, ROUNDER)
    n = shifted - ROUNDER
    r = multiply_add(n, _LN2_HIGH - _LN2, multiply_add(n, -_LN2_HIGH, x))
    series = multiply_add(multiply_add(multiply_add(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, r, 0.5), r, 1.0), r, 1.0)
    return series * view((view(shifted, np.int32) + 127) << 23, np.float32)


@routine
def cosine_and_sine(angle: float) -> tuple[float, float]:
    """Of a float64 angle ≥ 0: a Taylor series for the part within an eighth of a turn of the nearest quarter."""
    quarters = np.int64(angle * (2 / math.pi) + 0.5)
    r = angle - quarters * _QUARTER_HIGH - quarters * _QUARTER_LOW
    cosine = sine = 1.0
    for n in range(14, 0, -2):
        cosine = 1 - cosine * r * r * (1 / (n * (n - 1)))
        sine = 1 - sine * r * r * (1 / (n * (n + 1)))
    sine *= r
    if quarters & 1:
        cosine, sine = -sine, cosine
    return (-cosine, -sine) if quarters & 2 else (cosine, sine)


@kernel
def inverse_rms(x: Ptr, width: int, centre: Vec, epsilon: float) -> Vec:
    """1 / √(mean((x - centre)²) + epsilon), in every lane."""
    squares = floats(0)
    for i in range(0, width, LANES):
        deviation = load(x + i) - centre
        squares = multiply_add(deviation, deviation, squares)
    return 1.0 / square_root(sum_of_lanes(squares) / width + epsilon)
