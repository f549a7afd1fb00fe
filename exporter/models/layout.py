"""The form of a compressed model without its weights: ranks, number formats and the cache's shape."""

from collections.abc import Iterable, Iterator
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
        """Of its matrices, in the order in which they run."""
        return [(rows, columns)] if self.rank is None else [(self.rank, columns), (rows, self.rank)]

    def parameters(self, rows: int, columns: int) -> int:
        return sum(height * width for height, width in self.shapes(rows, columns))

    def bytes(self, rows: int, columns: int) -> int:
        """Codes and scales."""
        total = 0
        for segment in self.segments():
            for height, width in segment.shapes(rows, columns):
                total += height * segment.format.row_bytes(width)
        return total


@dataclass(frozen=True)
class Band:
    """Consecutive rows of the embedding or the head that share a format."""

    rows: int
    format: AnyFormat


@dataclass(frozen=True)
class Layout:
    blocks: tuple[dict[str, Form], ...]
    cache: CacheShape
    embedding: tuple[Band, ...]
    head: tuple[Band, ...] | None
    """None where the head is the embedding."""

    def forms(self) -> Iterator[Form]:
        for forms in self.blocks:
            yield from forms.values()

    def bands(self) -> tuple[Band, ...]:
        return *self.embedding, *(self.head or ())

    @property
    def factored(self) -> bool:
        return any(form.rank for form in self.forms())

    @property
    def quantized(self) -> bool:
        return any_quantized(part.format for part in (*self.forms(), *self.bands()))

    @property
    def expansion(self) -> Format:
        """The format of a low-rank cache's value expansion."""
        return FORMATS["int8"] if self.quantized else FLOAT16

    def unchanged(self, config: Config) -> bool:
        """Whether this is the original's own layout."""
        return not self.quantized and not self.factored and self.cache == config.attention.full_cache

    def layer_bytes(self, config: Config) -> int:
        """Codes and scales of the linear layers."""
        total = 0
        for block, forms in zip(config.blocks, self.blocks, strict=True):
            total += sum(forms[name].bytes(*shape) for name, shape in block.shapes(self.cache).items())
        return total

    def matrix_bytes(self, config: Config) -> int:
        """Those of the embedding and the head too."""
        embedding = sum(band.rows * band.format.row_bytes(config.hidden) for band in self.bands())
        return embedding + self.layer_bytes(config)

    def in_floats(self) -> Layout:
        blocks = tuple({name: Form(FLOAT16, form.rank) for name, form in forms.items()} for forms in self.blocks)
        embedding = (Band(sum(band.rows for band in self.embedding), FLOAT16),)
        return replace(self, blocks=blocks, embedding=embedding, head=embedding if self.head else None)


def any_quantized(formats: Iterable[AnyFormat]) -> bool:
    """An input that such matrices share is rotated, where the target allows it."""
    return not all(number_format.is_float for number_format in formats)


def _form_of(linear: Linear) -> Form:
    rank = sum(segment[0].rows for segment in linear.segments) if linear.factored else None
    return Form(linear.segments[-1][0].format, rank)


def _bands_of(embedding: Embedding) -> tuple[Band, ...]:
    return tuple(Band(band.rows, band.format) for band in embedding)


def layout_of(decoder: Decoder) -> Layout:
    """Where a layer has several segments, the last one's format stands for all."""
    blocks = tuple({name: _form_of(linear) for name, linear in block.linears.items()} for block in decoder.blocks)
    head = _bands_of(decoder.head) if decoder.head else None
    return Layout(blocks, decoder.blocks[0].cache_shape, _bands_of(decoder.embedding), head)
