"""Decoders with made-up weights, to size a file or time a shape."""

import math
from collections.abc import Callable

import numpy as np

from exporter.models.layout import POSITIONS_FORMAT, Band, Form, Layout, needs_rotation
from quant.formats import FLOAT16, TILE_ROWS, bfloat16
from quant.formats.matrix import AnyFormat, Matrix
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear, LowRankCache
from runtime_cpu.native.threads import pages

MatrixMaker = Callable[[AnyFormat, int, int], Matrix]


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


def placeholder_decoder(config: Config, layout: Layout, make: MatrixMaker, biased: bool = True) -> Decoder:
    shapes, cache = config.shapes(layout.cache), layout.cache

    def inlet(width: int, formats: list[AnyFormat]) -> InputTransform:
        return InputTransform(np.ones(width, np.float16), rotated=needs_rotation(formats))

    def block(own, forms: dict[str, Form]) -> Block:
        linears = {
            name: Linear(
                tuple(
                    tuple(make(part.format, *shape) for shape in part.shapes(*shapes[name])) for part in form.segments()
                ),
                np.zeros(shapes[name][0], np.float16) if biased else None,
            )
            for name, form in forms.items()
        }
        inlets = {
            key: inlet(shapes[names[0]][1], [forms[name].format for name in names])
            for key, names in config.readers.items()
        }
        norms = {name: np.ones(width, np.float16) for name, width in config.output_norms.items()}
        if cache == config.full_cache:
            return Block.from_names(own, inlets, linears, None, norms)
        pairs = np.arange(cache.width // 2, dtype=np.int32) % (config.head_dim // 2)
        mix = np.full((config.kv_heads, cache.width), 0.5, np.float32)
        expansion = make(layout.expansion, *config.expansion_shape(cache))
        return Block.from_names(
            own,
            inlets,
            linears,
            LowRankCache(cache.heads, pairs, mix, expansion, mix if config.head_norms else None),
            norms,
        )

    def table(bands: tuple[Band, ...]) -> tuple[Matrix, ...]:
        return tuple(make(band.format, band.rows, config.hidden) for band in bands)

    outlet, final = (
        inlet(config.hidden, [band.format for band in bands])
        for bands in (layout.embedding, layout.head or layout.embedding)
    )
    head = table(layout.head) if layout.head else None
    embedding, blocks = (
        table(layout.embedding),
        [block(own, forms) for own, forms in zip(config.blocks, layout.blocks, strict=True)],
    )
    bias, positions = np.zeros(config.embedding_rows, np.float16) if config.centred else None, None
    if config.learned_positions:
        positions = make(POSITIONS_FORMAT if outlet.rotated else FLOAT16, config.position_rows, config.hidden)
    return Decoder(config, embedding, outlet, blocks, final, head, bias, positions)
