"""64-bit ARM with the dot product instructions: Cortex-A55, Cortex-A76, Apple's A13 and later."""

from runtime_cpu.kernels.dsl.vector import intrinsic
from runtime_cpu.kernels.isa import common
from runtime_cpu.kernels.isa.arm import *  # noqa: F403
from runtime_cpu.kernels.isa.arm import WORDS

PANEL = 4, 4

_sdot = intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS)


def dot_product(_largest: int) -> common.DotProduct:
    return common.direct(_sdot)
