"""What several instruction sets share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr
from runtime_cpu.kernels.dsl.vector import F32, I16, Vec, Vector, call, primitive, splat, view

_HALVES = ir.VectorType(ir.HalfType(), 16)


class DotProduct(NamedTuple):
    """Adds four weights × four int8 activations to each lane of an int32 total, `run` times in a row:

        partial = begin(total)
        partial = add(partial, weights, x)
        total = end(total, partial)

    Small levels can so stay in 16 bits until the end.
    """

    begin: Callable[[Vec], Vec]
    add: Callable[[Vec, Vec, Vec], Vec]
    end: Callable[[Vec, Vec], Vec]
    run: int = 8
    """It divides 8."""


@kernel
def _begin_with_total(total: Vec) -> Vec:
    return total


@kernel
def _end_with_partial(_total: Vec, partial: Vec) -> Vec:
    return partial


def direct(add: Callable[[Vec, Vec, Vec], Vec]) -> DotProduct:
    """For a kernel that adds straight into the int32 total."""
    return DotProduct(_begin_with_total, add, _end_with_partial)


def longest_run(largest_addend: int) -> int:
    """How many of these fit an int16: 8, 4, 2, 1 or 0."""
    return next((run for run in (8, 4, 2, 1) if run * largest_addend < 2**15), 0)


@primitive(Vector(types.float32, 16))
def widen(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.fpext(builder.bitcast(bits, _HALVES), ir.VectorType(F32, 16))


@primitive(Vector(types.uint16, 16))
def narrow(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return builder.bitcast(builder.fptrunc(values, _HALVES), ir.VectorType(I16, 16))


@primitive(types.none)
def x86_pause(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive()
def opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The same vector, at no cost, but hidden from LLVM's algebra."""
    floats = ir.VectorType(F32, value.type.count * value.type.element.width // 32)
    fenced = call(builder, f"llvm.arithmetic.fence.v{floats.count}f32", floats, builder.bitcast(value, floats))
    return builder.bitcast(fenced, value.type)


def word_broadcaster(width: int) -> Callable[[Ptr, int], Vec]:
    repeat = splat(Vector(types.int32, width // 4))

    @kernel
    def broadcast_word(x: Ptr, index: int) -> Vec:
        return view(repeat(x[index]), np.uint8)

    return broadcast_word
