"""The table of targets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from runtime_cpu.io.figures import gguf_figures
from runtime_cpu.io.onnx_folder import holds_only_an_export
from runtime_cpu.ir.decoder import Bundle
from targets.gguf import file as gguf
from targets.hf import folder as hf
from targets.llama_cpp import file as llama_cpp
from targets.onnx import folder


@dataclass(frozen=True)
class Target:
    suffix: str
    write: Callable[[Bundle, Path], None]
    predict: Callable[[Bundle], dict[str, Any]]
    """What `inspect` will say of the output. Reads only the shapes of the bundle's arrays."""
    replaces: Callable[[Path], bool]
    """Whether `--overwrite` may replace what is at this path."""
    weights: Literal["packed", "stock", "floats"] = "packed"
    """What it holds: our own formats, whole matrices in llama.cpp's, or float factors. Alike targets share weights."""


TARGETS = {
    "gguf": Target(".gguf", gguf.write, lambda bundle: gguf_figures(bundle, gguf.size(bundle)), Path.is_file),
    "onnx": Target("-onnx", folder.write, folder.predict, holds_only_an_export),
    "llama.cpp": Target("-llama.cpp.gguf", llama_cpp.write, llama_cpp.predict, Path.is_file, "stock"),
    "hf": Target("-hf", hf.write, hf.predict, hf.holds_only_an_export, "floats"),
}
