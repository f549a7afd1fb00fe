"""Plan how buffers become the inputs of matrices."""

import math

import numpy as np

from runtime_cpu.kernels.dsl.compiler import fallible
from runtime_cpu.kernels.dsl.memory import pointer, record, size_of
from runtime_cpu.kernels.ops.floats import cosine_and_sine
from runtime_cpu.kernels.plan.directory import optional, required
from runtime_cpu.kernels.plan.memory import allocate, stride_of
from runtime_cpu.kernels.plan.names import child
from runtime_cpu.kernels.records import Engine, Input, Plan, Rotation


@fallible
def _hartley(engine: Engine, width: int) -> int:
    """The dense factor of the rotation at this width, which is computed once."""
    address = engine.rotations
    while address:
        known = record(address, Rotation)
        if known.width == width:
            return known.hartley
        address = known.following

    address = allocate(engine, size_of(Rotation))
    rotation = record(address, Rotation)
    rotation.following = engine.rotations
    engine.rotations = address
    odd = width // (width & -width)
    rotation.width = width
    rotation.hartley = allocate(engine, 4 * odd * odd)
    matrix = pointer(rotation.hartley, np.float32)
    for row in range(odd):
        for column in range(odd):
            cosine, sine = cosine_and_sine(2 * math.pi / odd * (row * column % odd))
            matrix[row * odd + column] = (cosine + sine) / np.sqrt(np.float64(width))
    return rotation.hartley


@fallible
def read_transform(engine: Engine, name: int, width: int) -> tuple[int, int]:
    """An `InputTransform`'s gain, and its rotation or 0."""
    rotated_gain = optional(engine, child(name, "rotated_gain"), 2 * width)
    if rotated_gain:
        return rotated_gain, _hartley(engine, width)
    return required(engine, child(name, "gain"), 2 * width), 0


@fallible
def plain_input(plan: Plan, source: int, stride: int, width: int) -> Input:
    """A buffer as it is."""
    spec = record(allocate(record(plan.engine, Engine), size_of(Input)), Input)
    spec.source = source
    spec.stride = stride
    spec.width = width
    spec.columns = width
    return spec


@fallible
def transformed_input(plan: Plan, name: int, source: int, stride: int, width: int) -> Input:
    """A buffer after the named gain and rotation."""
    spec = plain_input(plan, source, stride, width)
    spec.gain, spec.rotation = read_transform(record(plan.engine, Engine), name, width)
    return spec


@fallible
def residual_input(plan: Plan, name: int) -> Input:
    """The residual after a norm, and the named gain and rotation."""
    engine = record(plan.engine, Engine)
    spec = transformed_input(plan, name, plan.hidden, stride_of(engine.hidden), engine.hidden)
    spec.normed = True
    spec.centred = engine.centred
    spec.epsilon = engine.norm_epsilon
    return spec
