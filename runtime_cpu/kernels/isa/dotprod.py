"""64-bit ARM with the dot product instructions: Cortex-A55, Cortex-A76, Apple's A13 and later."""

from runtime_cpu.kernels.dsl.vector import intrinsic
from runtime_cpu.kernels.isa.arm import *  # noqa: F403
from runtime_cpu.kernels.isa.arm import WORDS

PANEL = 4, 4
SMALL_BITS = 0
small_dot = matrix_dot = None
dot = intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS)
