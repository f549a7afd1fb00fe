"""Compile the kernels once for an instruction set, and load the cached object file.

Compiling happens in another process, so that running a model never imports Numba.
"""

import ctypes
import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from llvmlite import binding
from platformdirs import user_cache_path

from runtime_cpu.errors import require
from runtime_cpu.io.files import put_in_place, scratch_beside
from runtime_cpu.native.instruction_sets import INSTRUCTION_SETS, host_architecture, instruction_sets
from runtime_cpu.processes import run_module

_ROOT = Path(__file__).parents[2]
_SOURCES = ["runtime_cpu/kernels/**/*.py", "quant/formats/*.py", "runtime_cpu/ir/*.py", "runtime_cpu/io/gguf_schema.py"]
_DIGEST_BYTES = hashlib.sha256().digest_size
_ARITIES = {"load": 1, "begin": 6, "advance": 1, "assist": 2, "sample": 2, "run": 1, "read": 2}

type EntryPoint = Callable[..., int]


def _cache_path(isa: str, target: list[str]) -> Path:
    """Named after everything that the object code depends on."""
    key = hashlib.sha256(repr((target, binding.llvm_version_info)).encode())
    for source in sorted(path for pattern in _SOURCES for path in _ROOT.glob(pattern)):
        key.update(source.read_bytes())
    return user_cache_path("svdllm") / f"kernels-{isa}-{key.hexdigest()[:16]}.o"


def object_code(isa: str, triple: str, cpu: str | None = None) -> bytes:
    """The kernels as an object file, whose entry points are named svdllm_ISA_…"""
    entry = INSTRUCTION_SETS[isa]
    features = list(entry.needs)
    if entry.architecture == "aarch64":
        features += ["neon", "reserve-x18"]  # Android keeps x18
    target = [f"svdllm_{isa}_", triple, entry.cpu if cpu is None else cpu, ",".join(f"+{name}" for name in features)]
    path = _cache_path(isa, target)
    with suppress(OSError):
        stored = path.read_bytes()
        code, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:  # a damaged object would crash the process
            return code
    print(f"Compiling the {isa} kernels. This happens once and takes about a minute.", file=sys.stderr)
    code = run_module("runtime_cpu.kernels", *target, SVDLLM_ISA=isa, NUMBA_OPT="0")
    with suppress(OSError), scratch_beside(path) as draft:  # without a writable cache, every start compiles
        draft.write_bytes(code + hashlib.sha256(code).digest())
        put_in_place(draft, path)
    return code


def linux_triple(architecture: str) -> str:
    return f"{architecture}-unknown-linux-gnu"


class Kernels:
    """The entry points that `runtime_cpu.kernels` emits. They return a `Status`, and release the GIL."""

    load: EntryPoint
    begin: EntryPoint
    advance: EntryPoint
    assist: EntryPoint
    sample: EntryPoint
    run: EntryPoint
    read: EntryPoint

    def __init__(self, isa: str) -> None:
        self.isa = isa
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        triple = linux_triple(host_architecture()) if sys.platform == "linux" else binding.get_process_triple()
        native = INSTRUCTION_SETS[isa].architecture == host_architecture()
        builder = binding.JITLibraryBuilder().add_object_img(object_code(isa, triple, None if native else ""))
        for name in _ARITIES:
            builder.export_symbol(f"svdllm_{isa}_{name}")
        self._linker = binding.create_lljit_compiler(use_jit_link=True)
        self._library = builder.add_current_process().link(self._linker, isa)
        for name, arity in _ARITIES.items():
            prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * arity)
            setattr(self, name, prototype(self._library[f"svdllm_{isa}_{name}"]))


_load = cache(Kernels)


def kernels(isa: str | None = None) -> Kernels:
    """The kernels for an instruction set: by default the one in SVDLLM_ISA, or else the fastest."""
    available = instruction_sets()
    isa = isa or os.environ.get("SVDLLM_ISA") or available[0]
    require(isa in available, f"this processor runs {', '.join(available)} kernels, not {isa}")
    return _load(isa)
