"""The instruction sets that the kernels are compiled for, and which of them this processor runs."""

import ctypes
import platform
import sys
from dataclasses import dataclass

from llvmlite import binding

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Linux's auxiliary vector entry and bit, and Apple's sysctl. LLVM does not report all of these.
_ARM_FEATURES = {
    "lse": (_AT_HWCAP, 8, "FEAT_LSE"),
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
}


@dataclass(frozen=True)
class InstructionSet:
    architecture: str
    cpu: str
    """The base processor, as LLVM names it."""
    needs: tuple[str, ...] = ()
    """The features that it must have, as LLVM names them."""


INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        "x86_64", "x86-64-v4", ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi", "avx512vnni", "gfni")
    ),
    "avx2": InstructionSet("x86_64", "x86-64-v3", ("avx2", "bmi2", "f16c", "fma")),
    "portable": InstructionSet("x86_64", "x86-64"),
    "i8mm": InstructionSet("aarch64", "generic", ("lse", "dotprod", "i8mm")),
    "dotprod": InstructionSet("aarch64", "generic", ("lse", "dotprod")),
    "neon": InstructionSet("aarch64", "generic"),
}
"""Fastest first."""


def host_architecture() -> str:
    return {"arm64": "aarch64"}.get(platform.machine(), platform.machine())


def _has(feature: str) -> bool:
    if feature not in _ARM_FEATURES:
        return bool(binding.get_host_cpu_features().get(feature))
    entry, bit, name = _ARM_FEATURES[feature]
    if sys.platform != "darwin":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    key = f"hw.optional.arm.{name}".encode()
    ctypes.CDLL(None).sysctlbyname(key, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(value.value)


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    own = {name: entry for name, entry in INSTRUCTION_SETS.items() if entry.architecture == host_architecture()}
    return [name for name, entry in own.items() if all(map(_has, entry.needs))] or ["portable"]
