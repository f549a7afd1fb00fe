"""Open a GGUF file of `--target gguf` as a bundle whose weights stay in the memory map."""

from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quant.formats import bfloat16
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.checksums import verify_file
from runtime_cpu.io.failures import opening
from runtime_cpu.io.gguf_reader import LEAST_ALIGNMENT, MAX_ENTRIES, GgufReader, Value
from runtime_cpu.io.gguf_schema import ARCHITECTURE, format_version, to_bundle

__all__ = ["MAX_ENTRIES", "TENSOR_TYPES", "read_gguf", "verify_gguf"]

_ARCHITECTURE_KEY = "general.architecture"
_FIRST_VERSION_WITH_CHECKSUM = 3


class TensorType(IntEnum):
    """Those of GGML's types that our files use."""

    F32 = 0
    F16 = 1
    I8 = 24
    I32 = 26
    BF16 = 30


TENSOR_TYPES: dict[TensorType, np.dtype] = {
    TensorType.I8: np.dtype(np.uint8),  # GGUF has no unsigned tensors
    TensorType.I32: np.dtype(np.int32),
    TensorType.F16: np.dtype(np.float16),
    TensorType.BF16: bfloat16.DTYPE,
    TensorType.F32: np.dtype(np.float32),
}


def _read_metadata(reader: GgufReader) -> dict[str, Value]:
    metadata: dict[str, Value] = {}
    for entry in reader.entries():
        if entry.key == _ARCHITECTURE_KEY and entry.value != ARCHITECTURE:  # before another model's vocabulary is read
            raise InputError(f"its architecture is {entry.value!r:.80}, so svdllm-export did not write it")
        require(entry.key not in metadata, f"metadata {entry.key:.80} comes twice")
        metadata[entry.key] = entry.value
    require(_ARCHITECTURE_KEY in metadata, "it names no architecture")
    return metadata


def _is_finite(array: NDArray) -> bool:
    if array.dtype == bfloat16.DTYPE:
        array = bfloat16.decode(array)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _read_tensors(reader: GgufReader, alignment: Value) -> dict[str, NDArray]:
    """Only the float tensors are touched: scales, gains and biases. Codes, the bulk of a file, are integers."""
    if not isinstance(alignment, int) or alignment <= 0 or alignment % LEAST_ALIGNMENT:
        raise InputError(f"its alignment is no multiple of {LEAST_ALIGNMENT}")
    tensors: dict[str, NDArray] = {}
    for info in reader.tensor_infos():
        require(info.ggml_type in TensorType, f"tensor {info.name} is of GGML type {info.ggml_type}")
        require(info.name not in tensors, f"tensor {info.name} comes twice")
        tensors[info.name] = reader.tensor(info, TENSOR_TYPES[TensorType(info.ggml_type)], alignment)
        # Activations are rounded to integers, which would turn a NaN into finite, wrong logits.
        require(_is_finite(tensors[info.name]), f"tensor {info.name} holds values that are not finite")
    return tensors


def read_gguf(path: Path) -> Bundle:
    with opening(path):
        reader = GgufReader(path)
        metadata = _read_metadata(reader)
        format_version(metadata)  # a later version is named as such, rather than by a tensor that it adds
        tensors = _read_tensors(reader, metadata.get("general.alignment", LEAST_ALIGNMENT))
        return to_bundle(metadata, tensors)


def verify_gguf(path: Path) -> str:
    with opening(path):
        version = format_version(_read_metadata(GgufReader(path)))
        return verify_file(path, expects_checksum=version >= _FIRST_VERSION_WITH_CHECKSUM)
