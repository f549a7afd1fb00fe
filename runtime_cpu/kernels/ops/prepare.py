"""Prepare a token's activations for a product: gate, norm, gain, rotation, and rounding to int8."""

import numpy as np
from numba import types

from runtime_cpu.ir.config import ACTIVATIONS
from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, Record, pointer, store
from runtime_cpu.kernels.dsl.vector import Vec, constant, convert, lane, multiply_add, shuffle, view
from runtime_cpu.kernels.ops.float_product import times_floats
from runtime_cpu.kernels.ops.floats import (
    LANES,
    ROUNDER,
    exp,
    floats,
    inverse_rms,
    larger,
    largest_lane,
    load,
    load_halves,
    sum_of_lanes,
    swap1,
    swap2,
    swap4,
    swap8,
)
from runtime_cpu.kernels.records import HEADER_BYTES

_SILU, RELU = (ACTIVATIONS.index(name) + 1 for name in ("silu", "relu"))
_GELU_LINEAR = 2 * (2 / np.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_sign1, _sign2, _sign4, _sign8 = (
    constant(types.float32, [-1 if index & distance else 1 for index in range(LANES)]) for distance in (1, 2, 4, 8)
)
_to_planes = shuffle([8 * group + weight for weight in range(8) for group in range(4)])


@kernel
def _hadamard16(v: Vec) -> Vec:
    v = multiply_add(v, _sign1(), swap1(v))
    v = multiply_add(v, _sign2(), swap2(v))
    v = multiply_add(v, _sign4(), swap4(v))
    return multiply_add(v, _sign8(), swap8(v))


@routine
def rotate(x: Ptr, out: Ptr, width: int, hartley: int) -> None:
    """Butterflies over the power of two, in place, then the matrix of the odd part, which also normalizes."""
    power = width & -width
    for i in range(0, width, 2 * LANES):
        a, b = _hadamard16(load(x + i)), _hadamard16(load(x + (i + LANES)))
        store(x + i, a + b)
        store(x + (i + LANES), a - b)
    span = 2 * LANES
    while span < power:
        for pair in range(0, width >> 1, LANES):
            i = pair + (pair & -span)
            a, b = load(x + i), load(x + (i + span))
            store(x + i, a + b)
            store(x + (i + span), a - b)
        span *= 2
    odd = width // power
    times_floats(pointer(hartley, np.float32), x, out, (odd, odd, power // LANES), (odd, power, LANES, power), 0)


@kernel
def _round_to_bytes(x: Ptr, width: int, row: int) -> None:
    peak, other = floats(1e-30), floats(1e-30)
    for i in range(0, width, 2 * LANES):
        peak = larger(view(view(load(x + i), np.int32) & 0x7FFFFFFF, np.float32), peak)
        other = larger(view(view(load(x + (i + LANES)), np.int32) & 0x7FFFFFFF, np.float32), other)
    peak = largest_lane(larger(peak, other))
    inverse, total = 127.0 / peak, view(floats(0), np.int32)
    for i in range(0, width, 2 * LANES):
        a = view(multiply_add(load(x + i), inverse, ROUNDER), np.int32)
        b = view(multiply_add(load(x + (i + LANES)), inverse, ROUNDER), np.int32)
        total += (a + b) << 16 >> 16
        store(pointer(row + HEADER_BYTES + i, np.int8), convert(_to_planes(a, b), np.int8))
    pointer(row, np.float32)[0] = lane(peak / 254.0, 0)
    pointer(row, np.int32)[1] = lane(sum_of_lanes(total), 0)


@routine
def prepare(spec: Record, token: int, row: int, scratch: int) -> None:
    """Write the token's input to `row`: a header, then int8 values in the order of the planes, or floats."""
    width, x = spec.width, pointer(spec.source, np.float32) + token * spec.stride
    work = pointer(scratch, np.float32)
    result = pointer(row + HEADER_BYTES, np.float32) if spec.floats else work + width
    if spec.gain:
        scale, centre = floats(1), floats(0)
        if spec.centred:
            for i in range(0, width, LANES):
                centre += load(x + i)
            centre = sum_of_lanes(centre) / width
        if spec.normed:
            scale = inverse_rms(x, width, centre, spec.epsilon)
        gain, out, activation = pointer(spec.gain, np.uint16), work if spec.hartley else result, spec.activation
        for i in range(0, width, LANES):
            v = load(x + i) - centre
            if activation == RELU:
                v = larger(v, 0.0)
            elif activation:  # SiLU and GELU's tanh form are both the gate times a sigmoid
                slope = v if activation == _SILU else v * multiply_add(v * v, _GELU_CUBIC, _GELU_LINEAR)
                v = v / (1.0 + exp(0.0 - slope)) * load(x + (width + i))
            store(out + i, v * scale * load_halves(gain + i))
        if spec.hartley:
            rotate(work, result, width, spec.hartley)
        x = result
    elif spec.floats:
        for i in range(0, width, LANES):
            store(result + i, load(x + i))
    if not spec.floats:
        _round_to_bytes(x, width, row)


@routine
def add_normed(spec: Record, token: int) -> None:
    """Add the normalized `source` to the residual, which is at `rows` with the same stride."""
    x, gain = pointer(spec.source, np.float32) + token * spec.stride, pointer(spec.gain, np.uint16)
    out, scale = (
        pointer(spec.rows, np.float32) + token * spec.stride,
        inverse_rms(x, spec.width, floats(0), spec.epsilon),
    )
    for i in range(0, spec.width, LANES):
        store(out + i, multiply_add(load(x + i) * scale, load_halves(gain + i), load(out + i)))
