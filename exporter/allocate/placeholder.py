"""Decoders with made-up weights, to size a file or time a shape."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from exporter.allocate.by_bytes import BytePlanner, plan_within_bits
from exporter.allocate.by_ratio import plan_by_ratio
from exporter.allocate.shape import ModelShape
from exporter.allocate.unmeasured import typical_losses
from exporter.job.options import Options
from exporter.models.layout import (
    POSITIONS_FORMAT,
    Band,
    Form,
    Layout,
    MatrixShape,
    Side,
    any_quantized,
    layout_of,
    shared_thin_factor,
)
from quant.formats import FLOAT16, TILE_ROWS, bfloat16
from quant.formats.matrix import AnyFormat, Matrix
from runtime_cpu.ir.config import AttentionConfig, BlockConfig, Config
from runtime_cpu.ir.decoder import Block, Decoder, Embedding, InputTransform, Linear, LowRankCache, ThinFactor
from runtime_cpu.memory import pages
from targets.target import Capabilities

type MatrixMaker = Callable[[AnyFormat, int, int], Matrix]


def empty_matrix(number_format: AnyFormat, rows: int, columns: int) -> Matrix:
    """Has a size but takes no memory."""
    codes = np.broadcast_to(np.uint8(0), number_format.codes_shape(rows, columns))
    return Matrix(number_format, codes, np.broadcast_to(np.zeros((), bfloat16.DTYPE), rows))


def random_matrices(seed: int) -> MatrixMaker:
    """Random codes, scaled to keep activations about the same size from layer to layer."""
    random = np.random.default_rng(seed)

    def make(number_format: AnyFormat, rows: int, columns: int) -> Matrix:
        if number_format.is_float:
            return Matrix.from_floats(random.standard_normal((rows, columns), np.float32) / columns**0.5)
        shape = number_format.codes_shape(rows, columns)
        codes = pages(math.prod(shape)).reshape(shape)  # aligned, as in a file
        for tile in codes:
            tile[:] = random.bit_generator.random_raw(tile.size // 8).view(np.uint8).reshape(tile.shape)
        spread = Matrix(number_format, codes[:1], bfloat16.encode(np.ones(TILE_ROWS))).dense().std()
        scales = random.uniform(0.5, 1, rows) / (spread * columns**0.5)
        return Matrix(number_format, codes, bfloat16.encode(scales))

    return make


def placeholder_decoder(
    config: Config, layout: Layout, make: MatrixMaker, biased_layers: Sequence[Container[str]] | None = None
) -> Decoder:
    """`biased_layers` are by block. None means all layers, and an empty list none."""

    def rows(bands: tuple[Band, ...]) -> Embedding:
        return tuple(make(band.format, band.rows, config.hidden) for band in bands)

    head = rows(layout.head) if layout.head else None
    embedding = rows(layout.embedding)
    blocks = []
    for index, (block, forms) in enumerate(zip(config.blocks, layout.blocks, strict=True)):
        biased = forms if biased_layers is None else biased_layers[index] if biased_layers else ()
        blocks.append(_block(block, forms, layout, make, biased))
    embedding_transform = _transform(config.hidden, (band.format for band in layout.embedding))
    head_transform = _transform(config.hidden, (band.format for band in layout.head or layout.embedding))
    head_bias = np.zeros(config.embedding_rows, np.float16) if config.layer_norm else None
    positions = None
    if config.learned_positions:
        number_format = POSITIONS_FORMAT if embedding_transform.rotated else FLOAT16
        positions = make(number_format, config.position_rows, config.hidden)
    return Decoder(config, embedding, embedding_transform, blocks, head_transform, head, head_bias, positions)


def _transform(width: int, formats: Iterable[AnyFormat]) -> InputTransform:
    return InputTransform(np.ones(width, np.float16), rotated=any_quantized(formats))


def _block(config: BlockConfig, forms: dict[str, Form], layout: Layout, make: MatrixMaker, biased: Container) -> Block:
    shapes = config.shapes(layout.cache)
    linears = {name: _linear(form, *shapes[name], make, name in biased) for name, form in forms.items()}
    transforms = {}
    for group in config.groups:
        width = shapes[group.layers[0]][1]
        group_forms = [forms[name] for name in group.layers]
        thin = shared_thin_factor(group_forms, width)
        transform = _transform(width, (form.format for form in group_forms))
        if thin is not None:
            transform = replace(transform, thin=_thin_factor(thin, thin.columns, make))
        transforms[group.name] = transform
    norms = {name: np.ones(width, np.float16) for name, width in config.output_norms.items()}
    return Block.from_names(config, transforms, linears, _low_rank_cache(config.mixer, layout, make), norms)


def _linear(form: Form, rows: int, columns: int, make: MatrixMaker, biased: bool) -> Linear:
    bias = np.zeros(rows, np.float16) if biased else None
    if form.compact is Side.OUTPUT:
        first, thin = form.matrices(rows, columns)
        matrix = make(first.format, first.rows, first.columns)
        gain = None if form.format.is_float else np.ones(first.rows, np.float16)
        return Linear(((matrix,),), bias, replace(_thin_factor(thin, thin.rows, make), gain=gain))
    segments = [
        tuple(make(shape.format, shape.rows, shape.columns) for shape in segment.matrices(rows, columns))
        for segment in form.segments()
    ]
    return Linear(tuple(segments), bias)


def _thin_factor(shape: MatrixShape, rest_count: int, make: MatrixMaker) -> ThinFactor:
    random = np.random.default_rng([shape.rows, shape.columns])
    rest = np.sort(random.choice(shape.rows + shape.columns, rest_count, replace=False))
    return ThinFactor(make(shape.format, shape.rows, shape.columns), rest.astype(np.int32))


def _low_rank_cache(attention: AttentionConfig, layout: Layout, make: MatrixMaker) -> LowRankCache | None:
    cache = layout.cache
    if cache == attention.full_cache:
        return None
    pairs = np.arange(cache.width // 2, dtype=np.int32) % (attention.head_dim // 2)
    mix = np.full((attention.kv_heads, cache.width), 0.5, np.float32)
    expansion = make(layout.expansion, *attention.expansion_shape(cache))
    return LowRankCache(cache.heads, pairs, mix, expansion, mix if attention.qk_norm else None)


def random_decoder(config: Config, tied: bool, options: Options) -> Decoder:
    """What an export with these options would hold, if every layer mattered equally."""
    shape = ModelShape(config, tied)
    budget = options.budget()
    losses = typical_losses(config, tied)
    if budget.ratio is None:
        layout = plan_within_bits(BytePlanner(shape, budget, Capabilities(), losses), shape, budget)
    else:
        layout = plan_by_ratio(shape, budget, losses.blocks)
    return placeholder_decoder(config, layout, random_matrices(0))


def unfactored_decoder(decoder: Decoder) -> Decoder | None:
    """The same formats with whole matrices and a full cache, on random weights. None if nothing is factored."""
    layout = layout_of(decoder)
    if not layout.factored:
        return None
    blocks = tuple({name: Form(form.format) for name, form in forms.items()} for forms in layout.blocks)
    whole = replace(layout, blocks=blocks, cache=decoder.config.attention.full_cache)
    return placeholder_decoder(decoder.config, whole, random_matrices(0))
