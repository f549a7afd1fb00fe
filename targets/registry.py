"""The table of targets. Each module defines `TARGET`, and is imported only when it is used."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from targets.target import Target

TARGETS = {
    "gguf": "targets.gguf.file",
    "onnx": "targets.onnx.folder",
    "llama.cpp": "targets.llama_cpp.file",
    "hf": "targets.hf.folder",
}


def get_target(name: str) -> Target:
    """One that has no reader in `runtime_cpu.loading` has no runtime."""
    from runtime_cpu.loading import READERS  # keeps `--help` from importing NumPy and LLVM

    target = import_module(TARGETS[name]).TARGET
    return target if name in READERS else replace(target, has_runtime=lambda: False)
