"""The form of a compressed model without its weights: ranks, number formats and the cache's shape."""

from dataclasses import dataclass, replace

from quant.formats import FLOAT16, FORMATS, Format
from quant.formats.matrix import AnyFormat
from runtime_cpu.ir.config import CacheShape, Config
from runtime_cpu.ir.decoder import Decoder, Embedding, Linear

POSITIONS_FORMAT = FORMATS["int8"]
"""Of learned positions, wherever the embedding is quantized."""


@dataclass(frozen=True)
class Form:
    """How one linear layer is stored: as two factors of this rank, or whole if the rank is None."""

    format: AnyFormat
    rank: int | None = None
    leading: Form | None = None
    """The first components of that rank, where they have a format of their own."""

    def segments(self) -> list[Form]:
        if self.leading is None:
            return [self]
        return [self.leading, Form(self.format, (self.rank or 0) - (self.leading.rank or 0))]

    def shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns)] if self.rank is None else [(self.rank, columns), (rows, self.rank)]

    def parameters(self, rows: int, columns: int) -> int:
        return sum(m * n for m, n in self.shapes(rows, columns))

    def bytes(self, rows: int, columns: int) -> int:
        """Codes and scales."""
        return sum(m * part.format.row_bytes(n) for part in self.segments() for m, n in part.shapes(rows, columns))


@dataclass(frozen=True)
class Band:
    rows: int
    format: AnyFormat


@dataclass(frozen=True)
class Layout:
    blocks: tuple[dict[str, Form], ...]
    cache: CacheShape
    embedding: tuple[Band, ...]
    head: tuple[Band, ...] | None
    stock: bool = False
    """Whether it must run in stock llama.cpp."""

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

    def in_floats(self) -> Layout:
        blocks = tuple({name: Form(FLOAT16, form.rank) for name, form in forms.items()} for forms in self.blocks)
        table = (Band(sum(band.rows for band in self.embedding), FLOAT16),)
        return replace(self, blocks=blocks, embedding=table, head=table if self.head else None)


def needs_rotation(formats: list[AnyFormat]) -> bool:
    """Whether an input that matrices of these formats share is rotated."""
    return any(isinstance(entry, Format) and entry is not FLOAT16 for entry in formats)


def layout_of(decoder: Decoder) -> Layout:
    """Where a layer has several segments, the last one's format stands for all."""

    def form(linear: Linear) -> Form:
        rank = sum(segment[0].rows for segment in linear.segments) if linear.factored else None
        return Form(linear.segments[-1][0].format, rank)

    def bands(table: Embedding) -> tuple[Band, ...]:
        return tuple(Band(band.rows, band.format) for band in table)

    blocks = tuple({name: form(linear) for name, linear in block.linears.items()} for block in decoder.blocks)
    cache = decoder.blocks[0].cache_shape
    return Layout(blocks, cache, bands(decoder.embedding), bands(decoder.head) if decoder.head else None)
