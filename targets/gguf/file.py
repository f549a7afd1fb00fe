"""Write a bundle as one GGUF file."""

from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import Figures, gguf_figures
from runtime_cpu.io.gguf_file import TENSOR_TYPES
from runtime_cpu.io.gguf_reader import Scalar
from runtime_cpu.io.gguf_schema import ARCHITECTURE, to_metadata, to_tensors
from targets.gguf import container
from targets.replacing import is_untouched_file
from targets.target import Target

ALIGNMENT = 64
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT64,
    float: GGUFValueType.FLOAT64,
    str: GGUFValueType.STRING,
}
_TENSOR_TYPES = {dtype: GGMLQuantizationType(kind) for kind, dtype in TENSOR_TYPES.items()}


def _add(writer: GGUFWriter, key: str, value: Scalar | tuple[Scalar, ...]) -> None:
    if isinstance(value, tuple):
        writer.add_key_value(key, value, GGUFValueType.ARRAY, _VALUE_TYPES[type(value[0])])
    else:
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])


def _header(bundle: Bundle) -> GGUFWriter:
    writer = GGUFWriter(None, ARCHITECTURE)
    writer.add_custom_alignment(ALIGNMENT)
    container.reserve_checksum(writer)
    for key, value in to_metadata(bundle).items():
        _add(writer, key, value)
    for name, array in to_tensors(bundle):
        writer.add_tensor_info(name, array.shape, np.dtype(np.int8), array.nbytes, _TENSOR_TYPES[array.dtype])
    return writer


def write(bundle: Bundle, path: Path) -> None:
    tensors = ([array] for _, array in to_tensors(bundle))
    container.write(_header(bundle), tensors, ALIGNMENT, path)


def size(bundle: Bundle) -> int:
    """The bytes that `write` would take. Only the arrays' shapes are read."""
    return container.size(_header(bundle), ALIGNMENT)


def predict(bundle: Bundle) -> Figures:
    return gguf_figures(bundle, size(bundle))


TARGET = Target(".gguf", write, predict, is_untouched_file)
