"""Write the file."""

import json
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter, LlamaFileType

from quant.formats import FLOAT16
from quant.formats.ggml import BLOCK_FORMATS
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import cached_numbers, describe
from runtime_cpu.io.llama_cpp_file import MANIFEST_KEY, llama_cpp_figures
from targets.gguf import container as gguf_container
from targets.llama_cpp.architecture import describe_for_llama_cpp
from targets.llama_cpp.tensors import entries
from targets.llama_cpp.tokenizer import general_name, text_differences, tokenizer_metadata
from targets.target import Capabilities, Target

_ALIGNMENT = 32
_VALUE_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}


def _manifest(bundle: Bundle) -> dict[str, Any]:
    return {
        "model": describe(bundle) | {"max_context": describe_for_llama_cpp(bundle).metadata["context_length"]},
        "kv_bytes_per_token": 2 * cached_numbers(bundle.decoder),
        "stop_ids": bundle.vocabulary.stop_ids,
        "special_tokens": bundle.vocabulary.special_tokens,
    }


def _header(bundle: Bundle) -> GGUFWriter:
    stock = describe_for_llama_cpp(bundle)
    writer, sizes = GGUFWriter(None, stock.architecture), Counter[str]()
    for entry in entries(bundle.decoder, stock):
        shape, kind, size = entry.layout()
        writer.add_tensor_info(entry.name, shape, np.dtype(np.float32), size, kind)
        sizes[kind.name] += size
    commonest = sizes.most_common(1)[0][0]
    metadata = {
        MANIFEST_KEY: json.dumps(_manifest(bundle)),
        "general.name": general_name(bundle),
        "general.quantization_version": GGML_QUANT_VERSION,
        "general.file_type": int(LlamaFileType[f"MOSTLY_{commonest.replace('Q3_K', 'Q3_K_M').replace('F32', 'F16')}"]),
        **{f"{stock.architecture}.{key}": value for key, value in stock.metadata.items()},
        **tokenizer_metadata(bundle.vocabulary, bundle.decoder.config.vocab),
    }
    for key, value in metadata.items():
        writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value))
    return writer


def write(bundle: Bundle, path: Path) -> None:
    tensors = (entry.pieces() for entry in entries(bundle.decoder, describe_for_llama_cpp(bundle)))
    gguf_container.write(_header(bundle), tensors, _ALIGNMENT, path)


def predict(bundle: Bundle) -> dict[str, Any]:
    return llama_cpp_figures(_manifest(bundle), gguf_container.size(_header(bundle), _ALIGNMENT))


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
    Path.is_file,
    CAPABILITIES,
    has_runtime=lambda: find_spec("llama_cpp") is not None,
    text_differences=text_differences,
)
