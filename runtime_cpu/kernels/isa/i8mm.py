"""64-bit ARM with the int8 matrix instructions, for prefill: Cortex-A510, Cortex-A710, Apple's A15 and later."""

from runtime_cpu.kernels.dsl.vector import intrinsic
from runtime_cpu.kernels.isa import dotprod
from runtime_cpu.kernels.isa.arm import *  # noqa: F403
from runtime_cpu.kernels.isa.arm import WORDS

PANEL = 4, 6

dot_product = dotprod.dot_product
matrix_dot = intrinsic("llvm.aarch64.neon.smmla.v4i32.v16i8", WORDS)
