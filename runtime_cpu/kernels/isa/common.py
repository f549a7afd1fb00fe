"""What several instruction sets share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.vector import F32, I16, Vector, call, primitive, splat, view

_HALVES = ir.VectorType(ir.HalfType(), 16)


class SmallDot(NamedTuple):
    """Eight dot products in a row: `end(total, add(… add(begin(total), w, x) …))` is the new total."""

    begin: Callable[..., Any]
    add: Callable[..., Any]
    end: Callable[..., Any]


def direct(dot: Callable[..., Any]) -> SmallDot:
    """For a dot product that adds straight into the int32 total."""
    return SmallDot(kernel(lambda total: total), dot, kernel(lambda _total, partial: partial))


@primitive(Vector(types.float32, 16))
def widen(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.fpext(builder.bitcast(bits, _HALVES), ir.VectorType(F32, 16))


@primitive(Vector(types.uint16, 16))
def narrow(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return builder.bitcast(builder.fptrunc(values, _HALVES), ir.VectorType(I16, 16))


@primitive(types.none)
def x86_pause(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def broadcast(width: int) -> Callable[..., Any]:
    words = splat(Vector(types.int32, width // 4))
    return kernel(lambda x, index: view(words(x[index]), np.uint8))


@kernel
def nothing(_codes: Any, _slices: Any) -> None:
    """For an unpacker that does all its work in `finish`."""
