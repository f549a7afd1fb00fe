"""Write a bundle as the GGUF file that stock llama.cpp runs."""

import json
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter, LlamaFileType

from quant.formats import FLOAT16
from quant.formats.ggml import BLOCK_FORMATS
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import Figures, cached_numbers, describe
from runtime_cpu.io.llama_cpp_file import FORMAT_VERSION, MANIFEST_KEY, llama_cpp_figures
from runtime_cpu.io.manifest import Manifest
from targets.gguf import container
from targets.llama_cpp.architecture import check_biases, describe_for_llama_cpp
from targets.llama_cpp.tensors import entries
from targets.llama_cpp.tokenizer import general_name, text_differences, tokenizer_metadata
from targets.replacing import is_untouched_file
from targets.target import Capabilities, Target

_ALIGNMENT = 32
_VALUE_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}


def _manifest(bundle: Bundle) -> Manifest:
    description = describe(bundle)
    description["max_context"] = int(describe_for_llama_cpp(bundle).metadata["context_length"])
    return Manifest(
        format_version=FORMAT_VERSION,
        stop_ids=list(bundle.vocabulary.stop_ids),
        special_tokens=bundle.vocabulary.special_tokens,
        kv_bytes_per_token=2 * cached_numbers(bundle.decoder),
        model=description,
    )


def _file_type(bytes_by_type: Counter[str]) -> int:
    """llama.cpp's label for a file, after the tensor type that fills most of it."""
    commonest = bytes_by_type.most_common(1)[0][0]
    label = {"Q3_K": "Q3_K_M", "F32": "F16"}.get(commonest, commonest)
    return int(LlamaFileType[f"MOSTLY_{label}"])


def _header(bundle: Bundle) -> GGUFWriter:
    model = describe_for_llama_cpp(bundle)
    writer = GGUFWriter(None, model.architecture)
    writer.add_string(MANIFEST_KEY, json.dumps(_manifest(bundle)))
    container.reserve_checksum(writer)
    bytes_by_type = Counter[str]()
    for entry in entries(bundle.decoder, model):
        shape, tensor_type, size = entry.layout()
        writer.add_tensor_info(entry.name, shape, np.dtype(np.float32), size, tensor_type)
        bytes_by_type[tensor_type.name] += size
    metadata = {
        "general.name": general_name(bundle),
        "general.quantization_version": GGML_QUANT_VERSION,
        "general.file_type": _file_type(bytes_by_type),
        **{f"{model.architecture}.{key}": value for key, value in model.metadata.items()},
        **tokenizer_metadata(bundle.vocabulary, bundle.decoder.config.vocab),
    }
    for key, value in metadata.items():
        writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value))
    return writer


def write(bundle: Bundle, path: Path) -> None:
    tensors = (entry.pieces() for entry in entries(bundle.decoder, describe_for_llama_cpp(bundle)))
    container.write(_header(bundle), tensors, _ALIGNMENT, path)


def predict(bundle: Bundle) -> Figures:
    return llama_cpp_figures(_manifest(bundle), container.size(_header(bundle), _ALIGNMENT))


CAPABILITIES = Capabilities(
    formats=(*BLOCK_FORMATS.values(), FLOAT16),
    factors=False,
    rotations=False,
    new_biases=False,
    bands=False,
    separate_layers=False,
)
TARGET = Target(
    "-llama.cpp.gguf",
    write,
    predict,
    is_untouched_file,
    CAPABILITIES,
    has_runtime=lambda: find_spec("llama_cpp") is not None,
    check_biases=check_biases,
    text_differences=text_differences,
)
