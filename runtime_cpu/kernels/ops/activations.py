"""Prepare a token's activations as the input of a matrix product.

The result is a *row*: a header, and then the values. Quantized values are int8, and each 32 are in the order of a
step's planes. Their header holds half the quantization step (float32) and their sum (int32).
"""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, copy, pointer, record, store
from runtime_cpu.kernels.dsl.vector import Vec, convert, lane, multiply_add, shuffle, view
from runtime_cpu.kernels.formats.float16 import load_halves
from runtime_cpu.kernels.ops.floats import (
    LANES,
    ROUNDER,
    absolute,
    exp,
    floats,
    inverse_rms,
    largest_lane,
    load,
    maximum,
    sum_of_lanes,
)
from runtime_cpu.kernels.ops.permutation import split
from runtime_cpu.kernels.ops.rotation import rotate
from runtime_cpu.kernels.records import Activation, Input, Permutation, PostNorm

HEADER_BYTES = 64

_GELU_LINEAR = 2 * (2 / np.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_to_plane_order = shuffle([8 * group + plane for plane in range(8) for group in range(4)])


@kernel
def _mean(x: Ptr, width: int) -> Vec:
    total = floats(0)
    for i in range(0, width, LANES):
        total += load(x + i)
    return sum_of_lanes(total) / width


@routine
def transform(spec: Input, token: int, out: int, scratch: int) -> int:
    """Everything before quantization. Returns where the floats are: at `out`, or with nothing to do at the source."""
    source = spec.source + 4 * token * spec.stride
    if not spec.gain:
        return source
    width = spec.width
    activation = spec.activation
    x = pointer(source, np.float32)
    gain = pointer(spec.gain, np.uint16)
    centre = _mean(x, width) if spec.centred else floats(0)
    scale = inverse_rms(x, width, centre, spec.epsilon) if spec.normed else floats(1)
    scaled = pointer(scratch if spec.rotation else out, np.float32)
    for i in range(0, width, LANES):
        v = load(x + i) - centre
        if activation == Activation.RELU:
            v = maximum(v, 0.0)
        elif activation != Activation.NONE:  # SiLU and GELU's tanh form are both the gate times a sigmoid
            logit = v if activation == Activation.SILU else v * multiply_add(v * v, _GELU_CUBIC, _GELU_LINEAR)
            v = v / (1.0 + exp(0.0 - logit)) * load(x + (width + i))
        store(scaled + i, v * scale * load_halves(gain + i))
    if spec.rotation:
        rotate(scaled, pointer(out, np.float32), width, spec.rotation)
    return out


@kernel
def _quantize(x: Ptr, width: int, row: int) -> None:
    """round(127 x / max |x|)"""
    even_peak = odd_peak = floats(1e-30)  # two chains, to hide the latency
    for i in range(0, width, 2 * LANES):
        even_peak = maximum(absolute(load(x + i)), even_peak)
        odd_peak = maximum(absolute(load(x + (i + LANES))), odd_peak)
    peak = largest_lane(maximum(even_peak, odd_peak))
    inverse_step = 127.0 / peak
    total = view(floats(0), np.int32)
    for i in range(0, width, 2 * LANES):
        first = view(multiply_add(load(x + i), inverse_step, ROUNDER), np.int32)
        second = view(multiply_add(load(x + (i + LANES)), inverse_step, ROUNDER), np.int32)
        total += (first + second) << 16 >> 16
        store(pointer(row + HEADER_BYTES + i, np.int8), convert(_to_plane_order(first, second), np.int8))
    pointer(row, np.float32)[0] = lane(peak / 254.0, 0)
    pointer(row, np.int32)[1] = lane(sum_of_lanes(total), 0)


@routine
def write_row(spec: Input, token: int, values: int, row: int, scratch: int) -> None:
    """From the floats that `transform` gave."""
    if spec.permutation:
        pivots = pointer(spec.pivots, np.float32) + token * spec.pivots_stride
        split(record(spec.permutation, Permutation), pointer(values, np.float32), pivots, pointer(scratch, np.float32))
        values = scratch
    if spec.is_float:
        copy(row + HEADER_BYTES, values, 4 * spec.columns)
    else:
        _quantize(pointer(values, np.float32), spec.columns, row)


@routine
def add_normed(spec: PostNorm, token: int) -> None:
    update = pointer(spec.update, np.float32) + token * spec.stride
    residual = pointer(spec.residual, np.float32) + token * spec.stride
    gain = pointer(spec.gain, np.uint16)
    scale = inverse_rms(update, spec.width, floats(0), spec.epsilon)
    for i in range(0, spec.width, LANES):
        store(residual + i, multiply_add(load(update + i) * scale, load_halves(gain + i), load(residual + i)))
