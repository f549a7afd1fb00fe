"""The table of targets. Each module defines `TARGET`, and is imported only when it is used."""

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
    return import_module(TARGETS[name]).TARGET
