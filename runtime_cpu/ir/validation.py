"""Check that a decoder's arrays fit its config. The kernels use raw pointers and check nothing themselves."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quant.formats import STEP_COLUMNS, TILE_ROWS, bfloat16
from quant.formats.matrix import Matrix
from runtime_cpu.errors import require
from runtime_cpu.ir.config import ACTIVATIONS, Config
from runtime_cpu.ir.decoder import INPUT_OF, Block, Decoder, Embedding, Linear

MAX_WIDTH = 65536  # int32 sums of int8 products stay exact up to here
MAX_HEAD_DIM = 1024
MAX_BLOCKS = 1024
MAX_SEGMENTS = 8
MAX_BANDS = 64
MAX_VOCAB, MAX_CONTEXT, MAX_CONSTANT = 1 << 22, 1 << 24, 1e9


def validate_config(config: Config) -> None:
    for name, value, unit, limit in (
        ("hidden width", config.hidden, STEP_COLUMNS, MAX_WIDTH),
        ("intermediate width", config.intermediate, STEP_COLUMNS, MAX_WIDTH),
        ("head width", config.head_dim, TILE_ROWS, MAX_HEAD_DIM),
        ("number of KV heads", config.kv_heads, 1, MAX_WIDTH),
        ("number of heads", config.heads, config.kv_heads, MAX_WIDTH),
        ("width of all heads", config.heads * config.head_dim, STEP_COLUMNS, MAX_WIDTH),
        ("vocabulary size", config.vocab, 1, MAX_VOCAB),
        ("context length", config.max_positions, 1, MAX_CONTEXT),
    ):
        require(0 < value <= limit and value % unit == 0, f"the {name}, {value}, is not a multiple of {unit} ≤ {limit}")
    ropes = [config.frequencies, *filter(None, [config.local_frequencies])]
    ropes += [config.long_frequencies] if config.long_threshold else []
    require(all(2 * len(each) == config.head_dim for each in ropes), "the RoPE frequencies do not fit the head width")
    constants = (config.norm_epsilon, config.head_norm_epsilon, config.attention_scale, config.amplitude)
    require(
        all(0 <= value <= MAX_CONSTANT for values in (constants, config.windows, *ropes) for value in values),
        "a norm or attention constant is out of range",
    )
    require(config.activation in ACTIVATIONS, f"the activation {config.activation!r} is not supported")


def validate(decoder: Decoder) -> None:
    config = decoder.config
    validate_config(config)
    require(0 < len(decoder.blocks) <= MAX_BLOCKS, f"the number of blocks is not between 1 and {MAX_BLOCKS}")
    require(len(config.windows) in (0, len(decoder.blocks)), "the list of windows does not fit the number of blocks")
    require((decoder.positions is not None) == config.learned_positions, "the table of positions is missing or stray")
    if decoder.positions is not None:
        _matrix("the table of positions", decoder.positions, config.position_rows, config.hidden)
    if decoder.head_bias is not None:
        _array("the head's bias", decoder.head_bias, np.float16, config.embedding_rows)
    _table("the embedding", decoder.embedding, config)
    if decoder.head is not None:
        _table("the head", decoder.head, config)
    _array("the embedding's gain", decoder.embedding_transform.gain, np.float16, config.hidden)
    _array("the final gain", decoder.head_transform.gain, np.float16, config.hidden)
    for index, block in enumerate(decoder.blocks):
        _block(f"block {index}", block, config)


def _array(name: str, array: NDArray, dtype: DTypeLike, *shape: int) -> None:
    require(
        array.dtype == dtype and array.shape == shape and array.size and array.flags.c_contiguous,
        f"{name} is {array.dtype}{list(array.shape)}, not {np.dtype(dtype)}{list(shape)}",
    )


def _matrix(name: str, matrix: Matrix, rows: int, columns: int) -> None:
    require(rows % TILE_ROWS == 0 and columns % STEP_COLUMNS == 0 and columns <= MAX_WIDTH, f"{name} has a bad shape")
    _array(name, matrix.codes, np.uint8, *matrix.format.codes_shape(rows, columns))
    _array(f"the scale of {name}", matrix.scales, bfloat16.DTYPE, rows)


def _table(name: str, table: Embedding, config: Config) -> None:
    require(sum(band.rows for band in table) == config.embedding_rows, f"{name} does not have one row for each token")
    require(len(table) <= MAX_BANDS, f"{name} has more than {MAX_BANDS} bands")
    for band in table:
        _matrix(name, band, band.rows, config.hidden)


def _linear(name: str, linear: Linear, rows: int, columns: int) -> None:
    require(0 < len(linear.segments) <= MAX_SEGMENTS, f"{name} does not have 1 to {MAX_SEGMENTS} segments")
    for segment in linear.segments:
        require(len(segment) in (1, 2), f"{name} has {len(segment)} factors")
        widths = (columns, *(first.rows for first in segment[:-1]), rows)
        for index, matrix in enumerate(segment):
            _matrix(name, matrix, widths[index + 1], widths[index])
    if linear.bias is not None:
        _array(f"the bias of {name}", linear.bias, np.float16, rows)


def _block(name: str, block: Block, config: Config) -> None:
    cache = block.cache_shape
    parts = (
        (block.transforms, config.readers),
        (block.linears, config.shapes(cache)),
        (block.norms, config.output_norms),
    )
    require(all(found.keys() == wanted.keys() for found, wanted in parts), f"{name} is incomplete")
    for layer, width in config.output_norms.items():
        _array(f"{name}'s {layer} norm", block.norms[layer], np.float16, width)
    if latent := block.low_rank_cache:
        require(latent.heads > 0 and config.kv_heads % latent.heads == 0, f"{name} groups its KV heads unevenly")
        widest = config.kv_heads // latent.heads * config.head_dim
        require(cache.width % TILE_ROWS == 0 and cache.width <= widest, f"{name} has a bad cache width")
        _array(f"{name}'s list of pairs", latent.pairs, np.int32, cache.width // 2)
        require(latent.pairs.min() >= 0 and latent.pairs.max() < config.head_dim // 2, f"{name} names a missing pair")
        _array(f"{name}'s query mix", latent.mix, np.float32, config.kv_heads, cache.width)
        require((latent.blend is not None) == config.head_norms, f"{name}'s key blend is missing or stray")
        if latent.blend is not None:
            _array(f"{name}'s key blend", latent.blend, np.float32, config.kv_heads, cache.width)
        _matrix(f"{name}'s value expansion", latent.expansion, *config.expansion_shape(cache))
    for layer, (rows, columns) in config.shapes(cache).items():
        _linear(f"{name}'s {layer}", block.linears[layer], rows, columns)
        _array(f"{name}'s {INPUT_OF[layer]} gain", block.transforms[INPUT_OF[layer]].gain, np.float16, columns)
