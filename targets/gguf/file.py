"""Write a bundle as one GGUF file."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import gguf_figures
from runtime_cpu.io.gguf_file import TENSOR_TYPES
from runtime_cpu.io.gguf_schema import ARCHITECTURE, to_metadata, to_tensors
from targets.gguf import container as gguf_container
from targets.target import Target

ALIGNMENT = 64
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT64,
    float: GGUFValueType.FLOAT64,
    str: GGUFValueType.STRING,
}
_TENSOR_TYPES = {dtype: kind for kind, dtype in TENSOR_TYPES.items()}


def _add(writer: GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, tuple):
        writer.add_key_value(key, value, GGUFValueType.ARRAY, _VALUE_TYPES[type(value[0])])
    else:
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])


def _header(bundle: Bundle) -> GGUFWriter:
    writer = GGUFWriter(None, ARCHITECTURE)
    writer.add_custom_alignment(ALIGNMENT)
    for key, value in to_metadata(bundle).items():
        _add(writer, key, value)
    for name, array in to_tensors(bundle):
        writer.add_tensor_info(name, array.shape, np.dtype(np.int8), array.nbytes, _TENSOR_TYPES[array.dtype])
    return writer


def write(bundle: Bundle, path: Path) -> None:
    gguf_container.write(_header(bundle), ([array] for _, array in to_tensors(bundle)), ALIGNMENT, path)


def size(bundle: Bundle) -> int:
    """The bytes that `write` would take. Only the arrays' shapes are read."""
    return gguf_container.size(_header(bundle), ALIGNMENT)


def predict(bundle: Bundle) -> dict[str, Any]:
    return gguf_figures(bundle, size(bundle))


TARGET = Target(".gguf", write, predict, Path.is_file)
