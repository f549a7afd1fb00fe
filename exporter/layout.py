"""The form of a compressed model without its weights: ranks, number formats and the cache's shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from quant.formats import FLOAT16, FORMATS, Format
from quant.matrix import STEP_COLUMNS, TILE_ROWS, Matrix
from runtime_cpu.description import READERS, Block, CacheShape, Config, Decoder, Inlet, Latent, Linear
from runtime_cpu.team import pages


@dataclass(frozen=True)
class Form:
    """How one linear layer is stored: as two factors of this rank, or whole if the rank is None."""

    format: Format
    rank: int | None = None

    def shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns)] if self.rank is None else [(self.rank, columns), (rows, self.rank)]

    def parameters(self, rows: int, columns: int) -> int:
        return sum(m * n for m, n in self.shapes(rows, columns))

    def bytes(self, rows: int, columns: int) -> int:
        """Codes and scales."""
        return sum(m * (n * self.format.bits // 8 + 2) for m, n in self.shapes(rows, columns))


@dataclass(frozen=True)
class Band:
    rows: int
    format: Format


@dataclass(frozen=True)
class Layout:
    blocks: tuple[dict[str, Form], ...]
    cache: CacheShape
    embedding: tuple[Band, ...]
    head: tuple[Band, ...] | None

    @property
    def factored(self) -> bool:
        return any(form.rank for forms in self.blocks for form in forms.values())

    @property
    def quantized(self) -> bool:
        return self != self.in_floats()

    @property
    def expansion(self) -> Format:
        return FORMATS["int8"] if self.quantized else FLOAT16

    def unchanged(self, config: Config) -> bool:
        """Whether this is the original's own layout."""
        return not self.quantized and not self.factored and self.cache == config.full_cache

    def matrix_bytes(self, config: Config) -> int:
        shapes = config.shapes(self.cache)
        tables = sum(
            Form(band.format).bytes(band.rows, config.hidden) for band in (*self.embedding, *(self.head or ()))
        )
        return tables + sum(form.bytes(*shapes[name]) for forms in self.blocks for name, form in forms.items())

    def in_floats(self) -> "Layout":
        blocks = tuple({name: Form(FLOAT16, form.rank) for name, form in forms.items()} for forms in self.blocks)
        table = (Band(sum(band.rows for band in self.embedding), FLOAT16),)
        return Layout(blocks, self.cache, table, table if self.head else None)


MatrixMaker = Callable[[Format, int, int], Matrix]


def _codes_shape(number_format: Format, rows: int, columns: int) -> tuple[int, ...]:
    return rows // TILE_ROWS, columns // STEP_COLUMNS, number_format.bits, 64


def hollow_matrix(number_format: Format, rows: int, columns: int) -> Matrix:
    """Has a size but takes no memory."""
    codes = np.broadcast_to(np.uint8(0), _codes_shape(number_format, rows, columns))
    return Matrix(number_format, codes, np.broadcast_to(bfloat16(0), rows))


def random_matrices(seed: int) -> MatrixMaker:
    """Random codes, scaled to keep activations about the same size from layer to layer."""
    random = np.random.default_rng(seed)

    def make(number_format: Format, rows: int, columns: int) -> Matrix:
        if number_format is FLOAT16:
            return Matrix.from_floats(random.standard_normal((rows, columns), np.float32) / columns**0.5)
        shape = _codes_shape(number_format, rows, columns)
        codes = pages(math.prod(shape)).reshape(shape)  # aligned, as in a file
        for tile in codes:
            tile[:] = random.bit_generator.random_raw(tile.size // 8).view(np.uint8).reshape(tile.shape)
        spread = Matrix(number_format, codes[:1], np.ones(TILE_ROWS)).dense().std()
        scales = random.uniform(0.5, 1, rows) / (spread * columns**0.5)
        return Matrix(number_format, codes, scales.astype(bfloat16))

    return make


def stand_in(config: Config, layout: Layout, make: MatrixMaker, biased: bool = True) -> Decoder:
    """A decoder of this layout with made-up weights, to size a file or time a shape."""
    shapes, cache = config.shapes(layout.cache), layout.cache

    def inlet(width: int, formats: list[Format]) -> Inlet:
        return Inlet(np.ones(width, np.float16), rotated=needs_rotation(formats))

    def block(forms: dict[str, Form]) -> Block:
        linears = {
            name: Linear(
                (tuple(make(form.format, *shape) for shape in form.shapes(*shapes[name])),),
                np.zeros(shapes[name][0], np.float16) if biased else None,
            )
            for name, form in forms.items()
        }
        inlets = {
            key: inlet(shapes[names[0]][1], [forms[name].format for name in names]) for key, names in READERS.items()
        }
        if cache == config.full_cache:
            return Block(inlets, linears)
        pairs = np.arange(cache.width // 2, dtype=np.int32) % (config.head_dim // 2)
        mix = np.full((config.kv_heads, cache.width), 0.5, np.float32)
        latent = Latent(cache.heads, pairs, mix, make(layout.expansion, *config.expansion_shape(cache)))
        return Block(inlets, linears, latent)

    def table(bands: tuple[Band, ...]) -> tuple[Matrix, ...]:
        return tuple(make(band.format, band.rows, config.hidden) for band in bands)

    outlet, final = (
        inlet(config.hidden, [band.format for band in bands])
        for bands in (layout.embedding, layout.head or layout.embedding)
    )
    head = table(layout.head) if layout.head else None
    return Decoder(config, table(layout.embedding), outlet, [block(forms) for forms in layout.blocks], final, head)


def needs_rotation(formats: list[Format]) -> bool:
    """Whether an input that matrices of these formats share is rotated."""
    return any(number_format is not FLOAT16 for number_format in formats)
