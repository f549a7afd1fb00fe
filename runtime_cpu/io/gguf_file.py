"""Open a GGUF file as a bundle whose weights stay in the memory map."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, ReaderTensor
from numpy.typing import NDArray

from quant.formats import bfloat16
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.gguf_schema import ARCHITECTURE, to_bundle

TENSOR_TYPES: dict[GGMLQuantizationType, np.dtype] = {
    GGMLQuantizationType.I8: np.dtype(np.uint8),  # GGUF has no unsigned tensors
    GGMLQuantizationType.I32: np.dtype(np.int32),
    GGMLQuantizationType.F16: np.dtype(np.float16),
    GGMLQuantizationType.BF16: bfloat16.DTYPE,
    GGMLQuantizationType.F32: np.dtype(np.float32),
}
MAX_ENTRIES = 1 << 17


class _StrictReader(GGUFReader):
    """The library's reader, made to stop at the end of the file and as soon as it sees another architecture."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray:
        require(0 <= int(offset) <= len(self.data) - int(count) * np.dtype(dtype).itemsize, "it is truncated")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            require(self._get(orig_offs, np.uint32)[0] != GGUFValueType.ARRAY, "it has nested metadata")
            require(self._get(orig_offs + 4, np.uint64)[0] <= MAX_ENTRIES, "it has an overlong metadata list")
        return super()._get_field_parts(orig_offs, raw_type)

    def _push_field(self, field: ReaderField, skip_sum: bool = False) -> int:
        if field.name in ("GGUF.tensor_count", "GGUF.kv_count"):
            require(field.contents() <= MAX_ENTRIES, f"it has more than {MAX_ENTRIES} entries")
        if field.name == "general.architecture" and field.contents() != ARCHITECTURE:
            raise InputError(f"its architecture is {field.contents()!r}, so svdllm-export did not write it")
        return super()._push_field(field, skip_sum)


def _array(tensor: ReaderTensor) -> NDArray:
    require(tensor.tensor_type in TENSOR_TYPES, f"tensor {tensor.name} is of type {tensor.tensor_type.name}")
    require(tensor.data_offset % 32 == 0, f"tensor {tensor.name} is misaligned")
    return tensor.data.view(TENSOR_TYPES[tensor.tensor_type])


def read_contents(path: Path) -> tuple[dict[str, Any], dict[str, NDArray]]:
    """The metadata and the mapped tensors."""
    with path.open("rb") as file:
        require(file.read(4) == b"GGUF", "it is not a GGUF file")
    with np.errstate(over="raise"):
        reader = _StrictReader(path)
    require("general.architecture" in reader.fields, "it names no architecture")
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return metadata, {tensor.name: _array(tensor) for tensor in reader.tensors}


def read_gguf(path: Path) -> Bundle:
    try:
        return to_bundle(*read_contents(path))
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}") from error
    except (ValueError, LookupError, ArithmeticError, RecursionError, zlib.error) as error:
        raise InputError(f"cannot open {path}: {error}") from error
