"""How a bundle maps to GGUF metadata and tensors, in both directions. docs/format.md is the specification."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import fields
from itertools import count, takewhile
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from quant.formats import FORMATS
from quant.matrix import Matrix
from runtime_cpu.description import READERS, Block, Bundle, Config, Decoder, Inlet, Latent, Linear, Table
from runtime_cpu.errors import require
from runtime_cpu.validation import validate
from runtime_cpu.vocabulary import Vocabulary

ARCHITECTURE = "svdllm"
FORMAT_VERSION = 1
MAX_TOKENIZER_BYTES = 1 << 28

_CONFIG_KEYS = {
    "hidden": "svdllm.embedding_length",
    "intermediate": "svdllm.feed_forward_length",
    "heads": "svdllm.attention.head_count",
    "kv_heads": "svdllm.attention.head_count_kv",
    "head_dim": "svdllm.attention.key_length",
    "vocab": "svdllm.vocab_size",
    "max_positions": "svdllm.context_length",
    "norm_epsilon": "svdllm.attention.layer_norm_rms_epsilon",
    "attention_scale": "svdllm.attention.scale",
    "frequencies": "svdllm.rope.frequencies",
}
_TOKENIZER = "tokenizer.json.zlib"

Tensors = Iterator[tuple[str, NDArray]]


def to_metadata(bundle: Bundle) -> dict[str, Any]:
    """Every key but `general.architecture`."""
    decoder, vocabulary = bundle.decoder, bundle.vocabulary
    metadata = {
        "general.name": bundle.name,
        "svdllm.format_version": FORMAT_VERSION,
        "svdllm.settings": json.dumps(bundle.settings),
        "svdllm.original_parameters": bundle.original_parameters,
        "svdllm.block_count": len(decoder.blocks),
        **{key: getattr(decoder.config, name) for name, key in _CONFIG_KEYS.items()},
        "svdllm.cache.head_count": tuple(block.cache_shape(decoder.config).heads for block in decoder.blocks),
        "tokenizer.stop_token_ids": vocabulary.stop_ids,
        "tokenizer.special_tokens": json.dumps(vocabulary.special_tokens),
        "tokenizer.chat_template": vocabulary.chat_template,
    }
    return {key: value for key, value in metadata.items() if value not in (None, (), "")}


def to_tensors(bundle: Bundle) -> Tensors:
    """In the order in which a token reads them, so that memory is read front to back."""
    decoder = bundle.decoder
    yield _TOKENIZER, np.frombuffer(bundle.vocabulary.compressed_tokenizer, np.uint8)
    yield _inlet("outlet", decoder.outlet)
    for index, block in enumerate(decoder.blocks):
        yield from ((f"blk.{index}.{name}", array) for name, array in _block(block))
    yield _inlet("final", decoder.final)
    for name, table in (("head", decoder.head or ()), ("embedding", decoder.embedding)):
        for index, band in enumerate(table):
            yield from _matrix(f"{name}.{index}", band)


def _inlet(name: str, inlet: Inlet) -> tuple[str, NDArray]:
    return f"{name}.{'rotated_gain' if inlet.rotated else 'gain'}", inlet.gain


def _matrix(name: str, matrix: Matrix) -> Tensors:
    yield f"{name}.scale", matrix.scales
    yield f"{name}.{matrix.format.name}", matrix.codes


def _block(block: Block) -> Tensors:
    for inlet, names in READERS.items():
        if inlet == "attended" and block.latent:
            yield from (("cache.pairs", block.latent.pairs), ("cache.mix", block.latent.mix))
            yield from _matrix("cache.expansion", block.latent.expansion)
        yield _inlet(inlet, block.inlets[inlet])
        for factor in (0, 1):
            for name in names:
                linear = block.linears[name]
                if factor == len(linear.segments[0]) - 1 and linear.bias is not None:
                    yield f"{name}.bias", linear.bias
                for index, segment in enumerate(linear.segments):
                    if factor < len(segment):
                        yield from _matrix(f"{name}.{index}.{factor}", segment[factor])


class _Parts:
    """Takes the parts of a model out of a file's tensors, so that any left over can be refused."""

    def __init__(self, tensors: dict[str, NDArray]) -> None:
        self.left = dict(tensors)

    def take(self, name: str) -> NDArray:
        require(name in self.left, f"tensor {name} is missing")
        return self.left.pop(name)

    def numbered(self, prefix: str, suffix: str) -> Iterator[str]:
        return takewhile(lambda name: name + suffix in self.left, (f"{prefix}.{index}" for index in count()))

    def inlet(self, name: str) -> Inlet:
        rotated = f"{name}.rotated_gain" in self.left
        return Inlet(self.take(f"{name}.{'rotated_gain' if rotated else 'gain'}"), rotated)

    def matrix(self, name: str) -> Matrix:
        found = [entry for entry in FORMATS.values() if f"{name}.{entry.name}" in self.left]
        require(found, f"{name} has no codes in a known number format")
        codes, scales = self.take(f"{name}.{found[0].name}"), self.take(f"{name}.scale")
        require(codes.ndim == 4 and scales.dtype == bfloat16, f"{name} is not a packed matrix")
        return Matrix(found[0], codes, scales)

    def matrices(self, name: str) -> Table:
        return tuple(self.matrix(member) for member in self.numbered(name, ".scale"))

    def block(self, name: str, cache_heads: int) -> Block:
        linears = {
            layer: Linear(
                tuple(self.matrices(segment) for segment in self.numbered(f"{name}.{layer}", ".0.scale")),
                self.left.pop(f"{name}.{layer}.bias", None),
            )
            for layers in READERS.values()
            for layer in layers
        }
        latent = None
        if f"{name}.cache.pairs" in self.left:
            pairs, mix = self.take(f"{name}.cache.pairs"), self.take(f"{name}.cache.mix")
            latent = Latent(cache_heads, pairs.ravel(), mix, self.matrix(f"{name}.cache.expansion"))
        return Block({inlet: self.inlet(f"{name}.{inlet}") for inlet in READERS}, linears, latent)


def to_bundle(metadata: dict[str, Any], tensors: dict[str, NDArray]) -> Bundle:
    """Rebuild and validate a bundle. Its arrays are those of `tensors`, not copies."""

    def value(key: str, kind: Any, default: Any = None) -> Any:
        found = metadata.get(key, default)
        if kind in (int, float, str):
            require(type(found) is kind, f"metadata {key} is missing or of the wrong type")
            return found
        element = kind.__args__[0]
        require(type(found) is list and all(type(item) is element for item in found), f"metadata {key} is no list")
        return tuple(found)

    def mapping(key: str) -> dict[str, Any]:
        found = json.loads(value(key, str))
        require(isinstance(found, dict), f"metadata {key} is no JSON object")
        return found

    version = value("svdllm.format_version", int)
    require(version == FORMAT_VERSION, f"its format version is {version}; this release reads {FORMAT_VERSION}")
    parts = _Parts(tensors)
    config = Config(**{entry.name: value(_CONFIG_KEYS[entry.name], entry.type) for entry in fields(Config)})
    cache_heads = value("svdllm.cache.head_count", tuple[int, ...])
    require(len(cache_heads) == value("svdllm.block_count", int), "the number of blocks is inconsistent")
    blocks = [parts.block(f"blk.{index}", heads) for index, heads in enumerate(cache_heads)]
    embedding, head = parts.matrices("embedding"), parts.matrices("head") or None
    decoder = Decoder(config, embedding, parts.inlet("outlet"), blocks, parts.inlet("final"), head)
    validate(decoder)

    inflater = zlib.decompressobj()
    tokenizer = inflater.decompress(parts.take(_TOKENIZER).data, MAX_TOKENIZER_BYTES)
    require(inflater.eof, f"the tokenizer is cut short or over {MAX_TOKENIZER_BYTES} bytes")
    require(not parts.left, f"tensor {next(iter(parts.left), '')} is unknown to this release")
    vocabulary = Vocabulary(
        tokenizer.decode(),
        value("tokenizer.stop_token_ids", tuple[int, ...], []),
        value("tokenizer.chat_template", str, "") or None,
        mapping("tokenizer.special_tokens"),
    )
    name, parameters = value("general.name", str, ""), value("svdllm.original_parameters", int)
    require(parameters > 0, "the count of original parameters is not positive")
    return Bundle(name, decoder, vocabulary, parameters, mapping("svdllm.settings"))
