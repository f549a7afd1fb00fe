"""How a bundle maps to GGUF metadata and tensors, in both directions. docs/format.md is the specification."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from itertools import count, takewhile
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from quant.formats import FORMATS, bfloat16
from quant.formats.base import AnyFormat
from quant.formats.matrix import Matrix
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.gguf_reader import Scalar, Value
from runtime_cpu.ir.config import BlockConfig, Config
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear, LowRankCache, ThinFactor
from runtime_cpu.ir.flat_config import FlatConfig
from runtime_cpu.ir.validation import validate
from runtime_cpu.text.vocabulary import Vocabulary

ARCHITECTURE = "svdllm"
FORMAT_VERSION = 3
"""Each version only adds keys and tensors to the one before."""
MAX_TOKENIZER_BYTES = 1 << 28

VERSION_KEY = "svdllm.format_version"
BLOCKS_KEY = "svdllm.block_count"
CACHE_HEADS_KEY = "svdllm.cache.head_count"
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
_NAME_KEY = "general.name"
_SETTINGS_KEY = "svdllm.settings"
_PARAMETERS_KEY = "svdllm.original_parameters"
_STOP_IDS_KEY = "tokenizer.stop_token_ids"
_SPECIAL_TOKENS_KEY = "tokenizer.special_tokens"
_TEMPLATE_KEY = "tokenizer.chat_template"

_TOKENIZER = "tokenizer.json.zlib"
_PIECES = "tokenizer.pieces"
_PIECE_ENDS = "tokenizer.piece_ends"

type Metadata = dict[str, Scalar | tuple[Scalar, ...]]
type Tensors = Iterator[tuple[str, NDArray]]


def decoder_metadata(decoder: Decoder) -> Metadata:
    flat = FlatConfig.of(decoder.config)
    metadata: Metadata = {
        VERSION_KEY: FORMAT_VERSION,
        BLOCKS_KEY: len(decoder.blocks),
        **{key: getattr(flat, name) for name, key in CONFIG_KEYS.items()},
        CACHE_HEADS_KEY: tuple(block.cache_shape.heads for block in decoder.blocks),
    }
    return {key: value for key, value in metadata.items() if value != ()}


def to_metadata(bundle: Bundle) -> Metadata:
    """Every key but the container's own: the architecture, the alignment and the checksum."""
    vocabulary = bundle.vocabulary
    metadata: Metadata = {
        _NAME_KEY: bundle.name,
        **decoder_metadata(bundle.decoder),
        _SETTINGS_KEY: json.dumps(bundle.settings),
        _PARAMETERS_KEY: bundle.original_parameters,
        _STOP_IDS_KEY: vocabulary.stop_ids,
        _SPECIAL_TOKENS_KEY: json.dumps(vocabulary.special_tokens),
        _TEMPLATE_KEY: vocabulary.chat_template or "",
    }
    return {key: value for key, value in metadata.items() if value not in ((), "")}


def to_tensors(bundle: Bundle) -> Tensors:
    yield _TOKENIZER, np.frombuffer(bundle.vocabulary.compressed_tokenizer, np.uint8)
    pieces = bundle.vocabulary.pieces
    if pieces:
        yield _PIECES, np.frombuffer(b"".join(pieces), np.uint8)
        yield _PIECE_ENDS, np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
    yield from decoder_tensors(bundle.decoder)


def decoder_tensors(decoder: Decoder) -> Tensors:
    """In the order in which a token reads them, so that memory is read front to back."""
    yield _gain_tensor("outlet", decoder.embedding_transform)
    if decoder.positions:
        yield from matrix_tensors("positions", decoder.positions)
    for index, block in enumerate(decoder.blocks):
        for name, array in block_tensors(block):
            yield f"blk.{index}.{name}", array
    yield _gain_tensor("final", decoder.head_transform)
    if decoder.head_bias is not None:
        yield "head.bias", decoder.head_bias
    for index, band in enumerate(decoder.head or ()):
        yield from matrix_tensors(f"head.{index}", band)
    for index, band in enumerate(decoder.embedding):
        yield from matrix_tensors(f"embedding.{index}", band)


def _gain_name(name: str, rotated: bool) -> str:
    return f"{name}.rotated_gain" if rotated else f"{name}.gain"


def _gain_tensor(name: str, transform: InputTransform) -> tuple[str, NDArray]:
    return _gain_name(name, transform.rotated), transform.gain


def matrix_tensors(name: str, matrix: Matrix) -> Tensors:
    yield f"{name}.scale", matrix.scales
    yield f"{name}.{matrix.format.name}", matrix.codes


def thin_tensors(name: str, thin: ThinFactor | None) -> Tensors:
    if thin:
        yield f"{name}.thin.rest", thin.rest
        if thin.gain is not None:
            yield f"{name}.thin.gain", thin.gain
        yield from matrix_tensors(f"{name}.thin", thin.matrix)


def _cache_tensors(cache: LowRankCache) -> Tensors:
    yield "cache.pairs", cache.pairs
    yield "cache.mix", cache.mix
    if cache.blend is not None:
        yield "cache.blend", cache.blend
    yield from matrix_tensors("cache.expansion", cache.expansion)


def linear_tensors(linears: Mapping[str, Linear]) -> Tensors:
    """A group's first factors all run before its second ones. A bias goes with the last factor."""
    for factor in (0, 1):
        for name, linear in linears.items():
            if linear.bias is not None and factor == len(linear.segments[0]) - 1:
                yield f"{name}.bias", linear.bias
            for index, segment in enumerate(linear.segments):
                if factor < len(segment):
                    yield from matrix_tensors(f"{name}.{index}.{factor}", segment[factor])
            if factor == 1:
                yield from thin_tensors(name, linear.thin)


def block_tensors(block: Block) -> Tensors:
    for name, weight in block.norms.items():
        yield f"{name}.norm", weight
    mixer_output = block.config.mixer.groups[-1].name
    for name, group in block.groups.items():
        if name == mixer_output and block.low_rank_cache:
            yield from _cache_tensors(block.low_rank_cache)
        yield _gain_tensor(name, group.transform)
        yield from thin_tensors(name, group.transform.thin)
        yield from linear_tensors(group.linears)


class Parts:
    """Takes the parts of a model out of a file's tensors, so that any left over can be refused."""

    def __init__(self, tensors: Mapping[str, NDArray], stock_formats: bool = False) -> None:
        self.left = dict(tensors)
        self._formats: list[AnyFormat] = [*FORMATS.values()]
        if stock_formats:
            from quant.formats.ggml import BLOCK_FORMATS  # it imports `gguf`, which running a model can do without

            self._formats += BLOCK_FORMATS.values()

    def take(self, name: str) -> NDArray:
        require(name in self.left, f"tensor {name} is missing")
        return self.left.pop(name)

    def _numbered(self, prefix: str, suffix: str) -> Iterator[str]:
        """PREFIX.0, PREFIX.1 and so on, for as long as there is a tensor of that name plus the suffix."""
        names = (f"{prefix}.{index}" for index in count())
        return takewhile(lambda name: name + suffix in self.left, names)

    def _transform(self, name: str) -> InputTransform:
        rotated = _gain_name(name, rotated=True) in self.left
        return InputTransform(self.take(_gain_name(name, rotated)), rotated)

    def thin(self, name: str) -> ThinFactor | None:
        if f"{name}.thin.rest" not in self.left:
            return None
        rest = self.take(f"{name}.thin.rest").ravel()
        return ThinFactor(self.matrix(f"{name}.thin"), rest, self.left.pop(f"{name}.thin.gain", None))

    def _group_transform(self, name: str) -> InputTransform:
        return replace(self._transform(name), thin=self.thin(name))

    def matrix(self, name: str) -> Matrix:
        for number_format in self._formats:
            if f"{name}.{number_format.name}" in self.left:
                codes = self.take(f"{name}.{number_format.name}")
                scales = self.take(f"{name}.scale")
                require(codes.ndim == 4 and scales.dtype == bfloat16.DTYPE, f"{name} is not a packed matrix")
                return Matrix(number_format, codes, scales)
        raise InputError(f"{name} has no codes in a known number format")

    def matrices(self, name: str) -> tuple[Matrix, ...]:
        return tuple(self.matrix(member) for member in self._numbered(name, ".scale"))

    def linear(self, name: str) -> Linear:
        segments = tuple(self.matrices(segment) for segment in self._numbered(name, ".0.scale"))
        return Linear(segments, self.left.pop(f"{name}.bias", None), self.thin(name))

    def _low_rank_cache(self, name: str, heads: int) -> LowRankCache | None:
        if f"{name}.pairs" not in self.left:
            return None
        return LowRankCache(
            heads,
            pairs=self.take(f"{name}.pairs").ravel(),
            mix=self.take(f"{name}.mix"),
            expansion=self.matrix(f"{name}.expansion"),
            blend=self.left.pop(f"{name}.blend", None),
        )

    def block(self, prefix: str, config: BlockConfig, cache_heads: int) -> Block:
        return Block.from_names(
            config,
            transforms={group.name: self._group_transform(prefix + group.name) for group in config.groups},
            linears={name: self.linear(prefix + name) for name in config.shapes()},
            low_rank_cache=self._low_rank_cache(f"{prefix}cache", cache_heads),
            norms={name: self.take(f"{prefix}{name}.norm") for name in config.output_norms},
        )

    def decoder(self, config: Config, blocks: Sequence[Block]) -> Decoder:
        return Decoder(
            config,
            embedding=self.matrices("embedding"),
            embedding_transform=self._transform("outlet"),
            blocks=blocks,
            head_transform=self._transform("final"),
            head=self.matrices("head") or None,
            head_bias=self.left.pop("head.bias", None),
            positions=self.matrix("positions") if config.learned_positions else None,
        )


def _value(metadata: Mapping[str, Value], key: str, kind: Any, default: object = MISSING) -> Any:
    """`kind` is the type of a scalar, or `tuple[scalar, ...]`."""
    if key not in metadata and default is not MISSING:
        return default
    value = metadata.get(key)
    problem = f"metadata {key} is missing or of the wrong type"
    if not get_args(kind):
        require(type(value) is kind, problem)
        return value
    if not isinstance(value, list) or any(type(item) is not get_args(kind)[0] for item in value):
        raise InputError(problem)
    return tuple(value)


def _json_object(metadata: Mapping[str, Value], key: str) -> dict:
    value = json.loads(_value(metadata, key, str))
    require(isinstance(value, dict), f"metadata {key} is no JSON object")
    return value


def format_version(metadata: Mapping[str, Value]) -> int:
    version = _value(metadata, VERSION_KEY, int)
    require(0 < version <= FORMAT_VERSION, f"its format version is {version}; this release reads 1 to {FORMAT_VERSION}")
    return version


def _to_decoder(metadata: Mapping[str, Value], parts: Parts) -> Decoder:
    values = {
        field.name: _value(metadata, CONFIG_KEYS[field.name], field.type, field.default) for field in fields(FlatConfig)
    }
    cache_heads = _value(metadata, CACHE_HEADS_KEY, tuple[int, ...])
    require(len(cache_heads) == _value(metadata, BLOCKS_KEY, int), "the number of blocks is inconsistent")
    config = FlatConfig(**values).with_blocks(len(cache_heads))
    blocks = [parts.block(f"blk.{index}.", config.blocks[index], heads) for index, heads in enumerate(cache_heads)]
    return parts.decoder(config, blocks)


def _to_vocabulary(metadata: Mapping[str, Value], parts: Parts) -> Vocabulary:
    inflater = zlib.decompressobj()
    tokenizer = inflater.decompress(parts.take(_TOKENIZER).data, MAX_TOKENIZER_BYTES)
    require(inflater.eof, f"the tokenizer is cut short or over {MAX_TOKENIZER_BYTES} bytes")
    return Vocabulary(
        tokenizer.decode(),
        _value(metadata, _STOP_IDS_KEY, tuple[int, ...], ()),
        _value(metadata, _TEMPLATE_KEY, str, "") or None,
        _json_object(metadata, _SPECIAL_TOKENS_KEY),
    )


def to_bundle(metadata: Mapping[str, Value], tensors: Mapping[str, NDArray]) -> Bundle:
    """Rebuild and validate a bundle of a known `format_version`. Its arrays are those of `tensors`, not copies."""
    parts = Parts(tensors)
    decoder = _to_decoder(metadata, parts)
    validate(decoder)
    vocabulary = _to_vocabulary(metadata, parts)
    unknown = parts.left.keys() - {_PIECES, _PIECE_ENDS}  # those two repeat the tokenizer, for the C library
    require(not unknown, f"tensor {min(unknown, default='')} is unknown to this release")
    parameters = _value(metadata, _PARAMETERS_KEY, int)
    require(parameters > 0, "the count of original parameters is not positive")
    name = _value(metadata, _NAME_KEY, str, "")
    return Bundle(name, decoder, vocabulary, parameters, _json_object(metadata, _SETTINGS_KEY))
