"""64-bit ARM with the dot product instructions: Cortex-A55, Cortex-A76, Apple's cores and later."""

from llvmlite import ir
from numba import types

from runtime_cpu.kernels.compiler import kernel
from runtime_cpu.kernels.isa import common
from runtime_cpu.kernels.vector import I32, Vec, Vector, call, intrinsic, primitive

WIDTH = 16
FLOAT_SUMS = 5
PANEL = 4, 4
e8p_unpacker = None

_BYTES = Vector(types.uint8, WIDTH)
_signed_dot = intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", _BYTES.as_(types.int32))

small_dot = common.direct(_signed_dot)
look_up = intrinsic("llvm.aarch64.neon.tbl1.v16i8", _BYTES)
widen, narrow = common.widen, common.narrow


@kernel
def dot(total: Vec, weights: Vec, x: Vec) -> Vec:
    """The instruction is signed, so it takes a weight's top bit as -128."""
    return _signed_dot(total, weights & 127, x) - _signed_dot(total & 0, weights & 128, x)


@primitive(types.none)
def pause(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield
