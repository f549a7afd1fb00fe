"""Pick the instruction set, compile the kernels once for it, and load the cached object file.

Compiling happens in another process, so that running a model never imports Numba.
"""

import ctypes
import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from llvmlite import binding
from platformdirs import user_cache_path

from runtime_cpu.errors import require
from runtime_cpu.files import put_in_place, scratch_beside
from runtime_cpu.processes import run_module

# Fastest first: the base processor, and the features that the host must have.
_INSTRUCTION_SETS = {
    "avx512": ("x86-64-v4", ["avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi", "avx512vnni", "gfni"]),
    "avx2": ("x86-64-v3", ["avx2", "bmi2", "f16c", "fma"]),
    "dotprod": ("generic", ["neon", "dotprod", "lse"]),
    "portable": ("", []),
}
_ROOT = Path(__file__).parent.parent


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    host = binding.get_host_cpu_features()
    return [name for name, (_, needs) in _INSTRUCTION_SETS.items() if all(host.get(feature) for feature in needs)]


def _object_code(isa: str) -> bytes:
    cpu, needs = _INSTRUCTION_SETS[isa]
    features = ",".join(f"+{feature}" for feature in needs) or binding.get_host_cpu_features().flatten()
    target = [binding.get_process_triple(), cpu, features]
    sources = [*_ROOT.glob("runtime_cpu/kernels/**/*.py"), _ROOT / "runtime_cpu/records.py", *_ROOT.glob("quant/*.py")]
    key = hashlib.sha256(repr((target, binding.llvm_version_info)).encode())
    for source in sorted(sources):
        key.update(source.read_bytes())
    path = user_cache_path("svdllm") / f"kernels-{isa}-{key.hexdigest()[:16]}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:  # a damaged object would crash the process
            return stored[:-32]
    print(f"Compiling the {isa} kernels. This happens once and takes under a minute.", file=sys.stderr)
    code = run_module("runtime_cpu.kernels", *target, SVDLLM_ISA=isa, NUMBA_OPT="0")
    with suppress(OSError), scratch_beside(path) as draft:  # without a writable cache, every start compiles
        draft.write_bytes(code + hashlib.sha256(code).digest())
        put_in_place(draft, path)
    return code


class Kernels:
    """The entry points of `runtime_cpu.kernels.schedule`. They release the GIL."""

    def __init__(self, isa: str) -> None:
        self.isa = isa
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        builder = binding.JITLibraryBuilder().add_object_img(_object_code(isa)).add_current_process()
        self._linker = binding.create_lljit_compiler(use_jit_link=True)
        self._library = builder.export_symbol("svdllm_run").export_symbol("svdllm_assist").link(self._linker, isa)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self._library["svdllm_run"])
        self.assist = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(self._library["svdllm_assist"])


_load = cache(Kernels)


def kernels(isa: str | None = None) -> Kernels:
    """The kernels for an instruction set: by default the one in SVDLLM_ISA, or else the fastest."""
    available = instruction_sets()
    isa = isa or os.environ.get("SVDLLM_ISA") or available[0]
    require(isa in available, f"this processor runs {', '.join(available)} kernels, not {isa}")
    return _load(isa)
