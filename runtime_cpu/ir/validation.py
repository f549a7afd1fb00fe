"""Check that a decoder's arrays fit its config. The kernels use raw pointers and check nothing themselves."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quant.formats import STEP_COLUMNS, TILE_ROWS, bfloat16
from quant.formats.matrix import Matrix
from runtime_cpu.errors import InputError, require
from runtime_cpu.ir.config import ACTIVATIONS, AttentionConfig, Config, Shapes
from runtime_cpu.ir.decoder import Block, Decoder, Embedding, Linear, LinearGroup, LowRankCache, ThinFactor

MAX_WIDTH = 65536  # int32 sums of int8 products stay exact up to here
MAX_HEAD_DIM = 1024
MAX_BLOCKS = 1024
MAX_SEGMENTS = 8
MAX_BANDS = 64
MAX_VOCAB = 1 << 22
MAX_CONTEXT = 1 << 24
MAX_CONSTANT = 1e9


def validate_config(config: Config) -> None:
    require(0 < len(config.blocks) <= MAX_BLOCKS, f"the number of blocks is not between 1 and {MAX_BLOCKS}")
    _check_count("hidden width", config.hidden, STEP_COLUMNS, MAX_WIDTH)
    _check_count("vocabulary size", config.vocab, 1, MAX_VOCAB)
    _check_count("context length", config.max_positions, 1, MAX_CONTEXT)
    _check_constants(config.norm_epsilon)
    for block in config.blocks:
        _check_count("intermediate width", block.feed_forward.width, STEP_COLUMNS, MAX_WIDTH)
        activation = block.feed_forward.activation
        require(activation in ACTIVATIONS, f"the activation {activation!r} is not supported")
        _check_attention(block.mixer)


def validate(decoder: Decoder) -> None:
    config = decoder.config
    validate_config(config)
    require(len(decoder.blocks) == len(config.blocks), "the number of blocks is inconsistent")
    require((decoder.positions is not None) == config.learned_positions, "the position embedding is missing or stray")
    if decoder.positions is not None:
        _check_matrix("the position embedding", decoder.positions, config.position_rows, config.hidden)
    if decoder.head_bias is not None:
        _check_array("the head's bias", decoder.head_bias, np.float16, config.embedding_rows)
    _check_embedding("the embedding", decoder.embedding, config)
    if decoder.head is not None:
        _check_embedding("the head", decoder.head, config)
    _check_array("the embedding's gain", decoder.embedding_transform.gain, np.float16, config.hidden)
    _check_array("the final gain", decoder.head_transform.gain, np.float16, config.hidden)
    for index, block in enumerate(decoder.blocks):
        require(block.config == config.blocks[index], f"block {index} was made for another config")
        _check_block(f"block {index}", block)


def _check_count(name: str, value: int, unit: int, limit: int) -> None:
    require(0 < value <= limit and value % unit == 0, f"the {name}, {value}, is not a multiple of {unit} ≤ {limit}")


def _check_constants(*values: float) -> None:
    require(all(0 <= value <= MAX_CONSTANT for value in values), "a norm or attention constant is out of range")


def _check_attention(attention: AttentionConfig) -> None:
    _check_count("head width", attention.head_dim, TILE_ROWS, MAX_HEAD_DIM)
    _check_count("number of KV heads", attention.kv_heads, 1, MAX_WIDTH)
    _check_count("number of heads", attention.heads, attention.kv_heads, MAX_WIDTH)
    _check_count("width of all heads", attention.heads * attention.head_dim, STEP_COLUMNS, MAX_WIDTH)
    rope = attention.rope
    for frequencies in (rope.frequencies, rope.frequencies_at(rope.long_threshold + 1)):
        require(2 * len(frequencies) == attention.head_dim, "the RoPE frequencies do not fit the head width")
        _check_constants(*frequencies)
    _check_constants(attention.scale, attention.window, attention.qk_norm_epsilon, rope.amplitude)


def _check_array(name: str, array: NDArray, dtype: DTypeLike, *shape: int) -> None:
    if array.dtype != dtype or array.shape != shape or not array.size or not array.flags.c_contiguous:
        raise InputError(f"{name} is {array.dtype}{list(array.shape)}, not {np.dtype(dtype)}{list(shape)}")


def _check_matrix(name: str, matrix: Matrix, rows: int, columns: int) -> None:
    require(rows % TILE_ROWS == 0 and columns % STEP_COLUMNS == 0 and columns <= MAX_WIDTH, f"{name} has a bad shape")
    _check_array(name, matrix.codes, np.uint8, *matrix.format.codes_shape(rows, columns))
    _check_array(f"the scale of {name}", matrix.scales, bfloat16.DTYPE, rows)


def _check_embedding(name: str, bands: Embedding, config: Config) -> None:
    require(sum(band.rows for band in bands) == config.embedding_rows, f"{name} does not have one row for each token")
    require(len(bands) <= MAX_BANDS, f"{name} has more than {MAX_BANDS} bands")
    for band in bands:
        _check_matrix(name, band, band.rows, config.hidden)


def _check_thin(name: str, thin: ThinFactor, width: int, on_input: bool) -> None:
    name = f"the thin factor of {name}"
    _check_array(f"the permutation of {name}", thin.rest, np.int32, len(thin.rest))
    in_order = thin.rest[0] >= 0 and thin.rest[-1] < width and (thin.rest[:-1] < thin.rest[1:]).all()
    require(in_order, f"the permutation of {name} is damaged")
    rank = width - len(thin.rest)
    _check_matrix(name, thin.matrix, *((rank, len(thin.rest)) if on_input else (len(thin.rest), rank)))
    if thin.gain is not None:
        require(not on_input, f"{name} is on an input, and cannot have a gain")
        _check_array(f"the gain of {name}", thin.gain, np.float16, rank)


def _check_group(name: str, group_name: str, group: LinearGroup, shapes: Shapes) -> None:
    width = shapes[next(iter(group.linears))][1]
    _check_array(f"{name}'s {group_name} gain", group.transform.gain, np.float16, width)
    thin = group.transform.thin
    if thin:
        _check_thin(f"{name}'s {group_name}", thin, width, on_input=True)
    for layer, linear in group.linears.items():
        if thin or linear.thin:
            is_one_matrix = [len(segment) for segment in linear.segments] == [1]
            require(is_one_matrix and not (thin and linear.thin), f"{name}'s {layer} has more than two factors")
        _check_linear(f"{name}'s {layer}", linear, shapes[layer][0], thin.rank if thin else width)


def _check_linear(name: str, linear: Linear, rows: int, columns: int) -> None:
    if linear.bias is not None:
        _check_array(f"the bias of {name}", linear.bias, np.float16, rows)
    if linear.thin:
        _check_thin(name, linear.thin, rows, on_input=False)
        rows = linear.thin.rank
    require(0 < len(linear.segments) <= MAX_SEGMENTS, f"{name} does not have 1 to {MAX_SEGMENTS} segments")
    for segment in linear.segments:
        require(len(segment) in (1, 2), f"{name} has {len(segment)} factors")
        ranks = [factor.rows for factor in segment[:-1]]
        for matrix, outputs, inputs in zip(segment, [*ranks, rows], [columns, *ranks], strict=True):
            _check_matrix(name, matrix, outputs, inputs)


def _check_low_rank_cache(name: str, cache: LowRankCache, attention: AttentionConfig) -> None:
    width = cache.shape.width
    require(cache.heads > 0 and attention.kv_heads % cache.heads == 0, f"{name} groups its KV heads unevenly")
    full_width = attention.kv_heads // cache.heads * attention.head_dim
    require(width % TILE_ROWS == 0 and width <= full_width, f"{name} has a bad cache width")
    _check_array(f"{name}'s list of pairs", cache.pairs, np.int32, width // 2)
    require(cache.pairs.min() >= 0 and cache.pairs.max() < attention.head_dim // 2, f"{name} names a missing pair")
    _check_array(f"{name}'s query mix", cache.mix, np.float32, attention.kv_heads, width)
    require((cache.blend is not None) == attention.qk_norm, f"{name}'s key blend is missing or stray")
    if cache.blend is not None:
        _check_array(f"{name}'s key blend", cache.blend, np.float32, attention.kv_heads, width)
    _check_matrix(f"{name}'s value expansion", cache.expansion, *attention.expansion_shape(cache.shape))


def _check_block(name: str, block: Block) -> None:
    config = block.config
    shapes = config.shapes(block.cache_shape)
    is_complete = block.linears.keys() == shapes.keys() and block.norms.keys() == config.output_norms.keys()
    require(is_complete, f"{name} is incomplete")
    if block.low_rank_cache:
        _check_low_rank_cache(name, block.low_rank_cache, config.mixer)
    for layer, width in config.output_norms.items():
        _check_array(f"{name}'s {layer} norm", block.norms[layer], np.float16, width)
    for group_name, group in block.groups.items():
        _check_group(name, group_name, group, shapes)
