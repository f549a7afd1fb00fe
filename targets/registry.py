"""The table of targets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime_cpu.description import Bundle
from runtime_cpu.figures import gguf_figures
from runtime_cpu.onnx_folder import holds_only_an_export
from targets import gguf
from targets.onnx import folder


@dataclass(frozen=True)
class Target:
    suffix: str
    write: Callable[[Bundle, Path], None]
    predict: Callable[[Bundle], dict[str, Any]]
    """What `inspect` will say of the output. Reads only the shapes of the bundle's arrays."""
    replaces: Callable[[Path], bool]
    """Whether `--overwrite` may replace what is at this path."""
    stock: bool = False
    """Whether it holds only whole matrices in llama.cpp's formats."""


TARGETS = {
    "gguf": Target(".gguf", gguf.write, lambda bundle: gguf_figures(bundle, gguf.size(bundle)), Path.is_file),
    "onnx": Target("-onnx", folder.write, folder.predict, holds_only_an_export),
}
