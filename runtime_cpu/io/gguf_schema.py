"""How a bundle maps to GGUF metadata and tensors, in both directions. docs/format.md is the specification."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant.formats import FORMATS, bfloat16
from quant.formats.ggml import BLOCK_FORMATS
from quant.formats.matrix import Matrix
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.config import BlockConfig, Config
from runtime_cpu.ir.decoder import Block, Decoder, Embedding, InputTransform, Linear, LowRankCache
from runtime_cpu.ir.flat_config import FlatConfig
from runtime_cpu.ir.validation import validate
from runtime_cpu.text.vocabulary import Vocabulary

ARCHITECTURE = "svdllm"
FORMAT_VERSION = 2
"""Each version only adds optional keys and tensors to the one before."""
MAX_TOKENIZER_BYTES = 1 << 28

VERSION_KEY, BLOCKS_KEY, CACHE_HEADS_KEY = "svdllm.format_version", "svdllm.block_count", "svdllm.cache.head_count"
CONFIG_KEYS = {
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
    "amplitude": "svdllm.rope.amplitude",
    "long_frequencies": "svdllm.rope.long_frequencies",
    "long_threshold": "svdllm.rope.long_threshold",
    "local_frequencies": "svdllm.rope.local_frequencies",
    "windows": "svdllm.attention.windows",
    "activation": "svdllm.activation",
    "centred": "svdllm.centred_norms",
    "learned_positions": "svdllm.learned_positions",
    "head_norms": "svdllm.attention.head_norms",
    "head_norm_epsilon": "svdllm.attention.head_norm_epsilon",
    "post_norms": "svdllm.post_norms",
}
_TOKENIZER, _PIECES, _PIECE_ENDS = "tokenizer.json.zlib", "tokenizer.pieces", "tokenizer.piece_ends"

Tensors = Iterator[tuple[str, NDArray]]


def decoder_metadata(decoder: Decoder) -> dict[str, Any]:
    flat = FlatConfig.of(decoder.config)
    metadata = {
        VERSION_KEY: FORMAT_VERSION,
        BLOCKS_KEY: len(decoder.blocks),
        **{key: getattr(flat, name) for name, key in CONFIG_KEYS.items()},
        CACHE_HEADS_KEY: tuple(block.cache_shape.heads for block in decoder.blocks),
    }
    return {key: value for key, value in metadata.items() if value != ()}


def to_metadata(bundle: Bundle) -> dict[str, Any]:
    """Every key but `general.architecture`."""
    vocabulary = bundle.vocabulary
    metadata = {
        "general.name": bundle.name,
        **decoder_metadata(bundle.decoder),
        "svdllm.settings": json.dumps(bundle.settings),
        "svdllm.original_parameters": bundle.original_parameters,
        "tokenizer.stop_token_ids": vocabulary.stop_ids,
        "tokenizer.special_tokens": json.dumps(vocabulary.special_tokens),
        "tokenizer.chat_template": vocabulary.chat_template,
    }
    return {key: value for key, value in metadata.items() if value not in (None, (), "")}


def to_tensors(bundle: Bundle) -> Tensors:
    yield _TOKENIZER, np.frombuffer(bundle.vocabulary.compressed_tokenizer, np.uint8)
    if pieces := bundle.vocabulary.pieces:
        yield _PIECES, np.frombuffer(b"".join(pieces), np.uint8)
        yield _PIECE_ENDS, np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
    yield from decoder_tensors(bundle.decoder)


def decoder_tensors(decoder: Decoder) -> Tensors:
    """In the order in which a token reads them, so that memory is read front to back."""
    yield _inlet("outlet", decoder.embedding_transform)
    if decoder.positions:
        yield from matrix_tensors("positions", decoder.positions)
    for index, block in enumerate(decoder.blocks):
        yield from ((f"blk.{index}.{name}", array) for name, array in block_tensors(block))
    yield _inlet("final", decoder.head_transform)
    if decoder.head_bias is not None:
        yield "head.bias", decoder.head_bias
    for name, table in (("head", decoder.head or ()), ("embedding", decoder.embedding)):
        for index, band in enumerate(table):
            yield from matrix_tensors(f"{name}.{index}", band)


def _inlet(name: str, inlet: InputTransform) -> tuple[str, NDArray]:
    return f"{name}.{'rotated_gain' if inlet.rotated else 'gain'}", inlet.gain


def matrix_tensors(name: str, matrix: Matrix) -> Tensors:
    yield f"{name}.scale", matrix.scales
    yield f"{name}.{matrix.format.name}", matrix.codes


def block_tensors(block: Block) -> Tensors:
    yield from ((f"{name}.norm", weight) for name, weight in block.norms.items())
    for group in block.config.groups:
        inlet, names = group.name, group.layers
        if inlet == "attended" and block.low_rank_cache:
            yield from (("cache.pairs", block.low_rank_cache.pairs), ("cache.mix", block.low_rank_cache.mix))
            if block.low_rank_cache.blend is not None:
                yield "cache.blend", block.low_rank_cache.blend
            yield from matrix_tensors("cache.expansion", block.low_rank_cache.expansion)
        yield _inlet(inlet, block.transforms[inlet])
        for factor in (0, 1):
            for name in names:
                linear = block.linears[name]
                if factor == len(linear.segments[0]) - 1 and linear.bias is not None:
                    yield f"{name}.bias", linear.bias
                for index, segment in enumerate(linear.segments):
                    if factor < len(segment):
                        yield from matrix_tensors(f"{name}.{index}.{factor}", segment[factor])


class Parts:
    """Takes the parts of a model out of a file's tensors, so that any left over can be refused."""

    def __init__(self, tensors: dict[str, NDArray], stock_formats: bool = False) -> None:
        self.left, self._formats = (
            dict(tensors),
            [*FORMATS.values(), *(BLOCK_FORMATS.values() if stock_formats else ())],
        )

    def take(self, name: str) -> NDArray:
        require(name in self.left, f"tensor {name} is missing")
        return self.left.pop(name)

    def numbered(self, prefix: str, suffix: str) -> Iterator[str]:
        return takewhile(lambda name: name + suffix in self.left, (f"{prefix}.{index}" for index in count()))

    def inlet(self, name: str) -> InputTransform:
        rotated = f"{name}.rotated_gain" in self.left
        return InputTransform(self.take(f"{name}.{'rotated_gain' if rotated else 'gain'}"), rotated)

    def matrix(self, name: str) -> Matrix:
        found = [entry for entry in self._formats if f"{name}.{entry.name}" in self.left]
        require(found, f"{name} has no codes in a known number format")
        codes, scales = self.take(f"{name}.{found[0].name}"), self.take(f"{name}.scale")
        require(codes.ndim == 4 and scales.dtype == bfloat16.DTYPE, f"{name} is not a packed matrix")
        return Matrix(found[0], codes, scales)

    def matrices(self, name: str) -> Embedding:
        return tuple(self.matrix(member) for member in self.numbered(name, ".scale"))

    def block(self, prefix: str, config: BlockConfig, cache_heads: int) -> Block:
        linears = {
            layer: Linear(
                tuple(self.matrices(segment) for segment in self.numbered(prefix + layer, ".0.scale")),
                self.left.pop(f"{prefix}{layer}.bias", None),
            )
            for layer in config.shapes()
        }
        latent = None
        if f"{prefix}cache.pairs" in self.left:
            pairs, mix = self.take(f"{prefix}cache.pairs"), self.take(f"{prefix}cache.mix")
            expansion, blend = self.matrix(f"{prefix}cache.expansion"), self.left.pop(f"{prefix}cache.blend", None)
            latent = LowRankCache(cache_heads, pairs.ravel(), mix, expansion, blend)
        norms = {layer: self.take(f"{prefix}{layer}.norm") for layer in config.output_norms}
        return Block.from_names(
            config, {group.name: self.inlet(prefix + group.name) for group in config.groups}, linears, latent, norms
        )

    def decoder(self, config: Config, blocks: Sequence[Block]) -> Decoder:
        embedding, head = self.matrices("embedding"), self.matrices("head") or None
        bias, positions = (
            self.left.pop("head.bias", None),
            self.matrix("positions") if config.learned_positions else None,
        )
        return Decoder(config, embedding, self.inlet("outlet"), blocks, self.inlet("final"), head, bias, positions)


def to_bundle(metadata: dict[str, Any], tensors: dict[str, NDArray]) -> Bundle:
    """Rebuild and validate a bundle. Its arrays are those of `tensors`, not copies."""

    def value(key: str, kind: Any, default: Any = MISSING) -> Any:
        if key not in metadata and default is not MISSING:
            return default
        found: Any = metadata.get(key)
        if kind in (int, float, str, bool):
            require(type(found) is kind, f"metadata {key} is missing or of the wrong type")
            return found
        element = kind.__args__[0]
        require(type(found) is list and all(type(item) is element for item in found), f"metadata {key} is no list")
        return tuple(found)

    def mapping(key: str) -> dict[str, Any]:
        found = json.loads(value(key, str))
        require(isinstance(found, dict), f"metadata {key} is no JSON object")
        return found

    version = value(VERSION_KEY, int)
    require(0 < version <= FORMAT_VERSION, f"its format version is {version}; this release reads 1 to {FORMAT_VERSION}")
    parts = Parts(tensors)
    flat = FlatConfig(
        **{each.name: value(CONFIG_KEYS[each.name], each.type, each.default) for each in fields(FlatConfig)}
    )
    cache_heads = value(CACHE_HEADS_KEY, tuple[int, ...])
    require(len(cache_heads) == value(BLOCKS_KEY, int), "the number of blocks is inconsistent")
    config = flat.with_blocks(len(cache_heads))
    blocks = [parts.block(f"blk.{index}.", config.blocks[index], heads) for index, heads in enumerate(cache_heads)]
    decoder = parts.decoder(config, blocks)
    validate(decoder)

    inflater = zlib.decompressobj()
    tokenizer = inflater.decompress(parts.take(_TOKENIZER).data, MAX_TOKENIZER_BYTES)
    require(inflater.eof, f"the tokenizer is cut short or over {MAX_TOKENIZER_BYTES} bytes")
    unknown = parts.left.keys() - {_PIECES, _PIECE_ENDS}  # those two repeat the tokenizer, for the C library
    require(not unknown, f"tensor {min(unknown, default='')} is unknown to this release")
    vocabulary = Vocabulary(
        tokenizer.decode(),
        value("tokenizer.stop_token_ids", tuple[int, ...], ()),
        value("tokenizer.chat_template", str, "") or None,
        mapping("tokenizer.special_tokens"),
    )
    name, parameters = value("general.name", str, ""), value("svdllm.original_parameters", int)
    require(parameters > 0, "the count of original parameters is not positive")
    return Bundle(name, decoder, vocabulary, parameters, mapping("svdllm.settings"))
