"""Write a bundle as one GGUF file."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from quant.matrix import round_up
from runtime_cpu.description import Bundle
from runtime_cpu.gguf_file import TENSOR_TYPES
from runtime_cpu.gguf_schema import ARCHITECTURE, to_metadata, to_tensors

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


def _write_header(bundle: Bundle, path: Path) -> None:
    writer = GGUFWriter(path, ARCHITECTURE)
    writer.add_custom_alignment(ALIGNMENT)
    for key, value in to_metadata(bundle).items():
        _add(writer, key, value)
    for name, array in to_tensors(bundle):
        writer.add_tensor_info(name, array.shape, np.dtype(np.int8), array.nbytes, _TENSOR_TYPES[array.dtype])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def write(bundle: Bundle, path: Path) -> None:
    _write_header(bundle, path)
    with path.open("ab") as file:  # not the library's `tofile`, whose error for a full disk does not say so
        file.write(bytes(-file.tell() % ALIGNMENT))
        for _, array in to_tensors(bundle):
            file.write(array.view(np.uint8).data)
            file.write(bytes(-array.nbytes % ALIGNMENT))


def size(bundle: Bundle) -> int:
    """The bytes that `write` would take. Only the arrays' shapes are read."""
    with tempfile.TemporaryDirectory() as scratch:
        _write_header(bundle, header := Path(scratch, "header"))
        sizes = [header.stat().st_size, *(array.nbytes for _, array in to_tensors(bundle))]
    return sum(round_up(part, ALIGNMENT) for part in sizes)
