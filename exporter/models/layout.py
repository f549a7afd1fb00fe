"""The form of a compressed model without its weights: ranks, number formats and the cache's shape."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from quant.formats import FLOAT16, FORMATS, Format
from quant.formats.matrix import AnyFormat
from runtime_cpu.ir.config import CacheShape, Config, Shapes
from runtime_cpu.ir.decoder import Block, Decoder, Embedding

POSITIONS_FORMAT = FORMATS["int8"]
"""Of learned positions, wherever the embedding is quantized."""


_INDEX_BYTES = 4


class Side(Enum):
    """Where compact factors have their identity."""

    INPUT = auto()
    """Every layer of the group then has this side and the same rank, and they share one thin factor."""
    OUTPUT = auto()


@dataclass(frozen=True)
class MatrixShape:
    format: AnyFormat
    rows: int
    columns: int

    @property
    def bytes(self) -> int:
        """Codes and scales."""
        return self.rows * self.format.row_bytes(self.columns)


@dataclass(frozen=True)
class Form:
    """How one linear layer is stored: as two factors of this rank, or whole if the rank is None."""

    format: AnyFormat
    rank: int | None = None
    leading: Form | None = None
    """The first components of plain factors, where they have a format of their own."""
    compact: Side | None = None

    def segments(self) -> list[Form]:
        if self.leading is None:
            return [self]
        return [self.leading, Form(self.format, (self.rank or 0) - (self.leading.rank or 0))]

    def matrices(self, rows: int, columns: int) -> list[MatrixShape]:
        """Those of one segment, in the order in which they run, without a thin factor that the group shares."""
        rank = self.rank
        if rank is None:
            shapes = [(rows, columns)]
        elif self.compact is Side.INPUT:
            shapes = [(rows, rank)]
        elif self.compact is Side.OUTPUT:
            shapes = [(rank, columns), (rows - rank, rank)]
        else:
            shapes = [(rank, columns), (rows, rank)]
        return [MatrixShape(self.format, *shape) for shape in shapes]

    def parameters(self, rows: int, columns: int) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.matrices(rows, columns))

    def bytes(self, rows: int, columns: int) -> int:
        total = sum(matrix.bytes for segment in self.segments() for matrix in segment.matrices(rows, columns))
        if self.rank and self.compact is Side.OUTPUT:
            total += _INDEX_BYTES * (rows - self.rank)
        return total


def shared_thin_factor(forms: Collection[Form], columns: int) -> MatrixShape | None:
    """Of a group whose layers have these forms. It takes the finest of their formats."""
    finest = max(forms, key=lambda form: form.format.bits)
    if finest.rank is None or finest.compact is not Side.INPUT:
        return None
    return MatrixShape(finest.format, finest.rank, columns - finest.rank)


def group_parameters(forms: Mapping[str, Form], shapes: Shapes) -> int:
    """Of layers that read one input."""
    thin = shared_thin_factor(forms.values(), shapes[next(iter(forms))][1])
    own = sum(form.parameters(*shapes[name]) for name, form in forms.items())
    return own + thin.rows * thin.columns if thin else own


def group_bytes(forms: Mapping[str, Form], shapes: Shapes) -> int:
    """Of layers that read one input."""
    thin = shared_thin_factor(forms.values(), shapes[next(iter(forms))][1])
    own = sum(form.bytes(*shapes[name]) for name, form in forms.items())
    return own + thin.bytes + _INDEX_BYTES * thin.columns if thin else own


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
        parts: list[Form | Band] = [*self.forms(), *self.bands()]
        return any_quantized(part.format for part in parts)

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
            shapes = block.shapes(self.cache)
            total += sum(group_bytes({name: forms[name] for name in group.layers}, shapes) for group in block.groups)
        return total

    def matrix_bytes(self, config: Config) -> int:
        """Those of the embedding and the head too."""
        embedding = sum(band.rows * band.format.row_bytes(config.hidden) for band in self.bands())
        return embedding + self.layer_bytes(config)

    def expansion_bytes(self, config: Config) -> int:
        """Of a low-rank cache's matrices."""
        mixers = (block.mixer for block in config.blocks if block.mixer.full_cache != self.cache)
        return sum(MatrixShape(self.expansion, *mixer.expansion_shape(self.cache)).bytes for mixer in mixers)

    def in_floats(self) -> Layout:
        blocks = tuple(
            {name: Form(FLOAT16, form.rank, compact=form.compact) for name, form in forms.items()}
            for forms in self.blocks
        )
        embedding = (Band(sum(band.rows for band in self.embedding), FLOAT16),)
        return replace(self, blocks=blocks, embedding=embedding, head=embedding if self.head else None)


def any_quantized(formats: Iterable[AnyFormat]) -> bool:
    """An input that such matrices share is rotated, where the target allows it."""
    return not all(number_format.is_float for number_format in formats)


def _forms_of(block: Block) -> dict[str, Form]:
    forms = {}
    for group in block.groups.values():
        for name, linear in group.linears.items():
            side = Side.INPUT if group.transform.thin else Side.OUTPUT if linear.thin else None
            forms[name] = Form(linear.segments[-1][0].format, group.rank_of(name), compact=side)
    return forms


def _bands_of(embedding: Embedding) -> tuple[Band, ...]:
    return tuple(Band(band.rows, band.format) for band in embedding)


def layout_of(decoder: Decoder) -> Layout:
    """Where a layer has several segments, the last one's format stands for all."""
    blocks = tuple(map(_forms_of, decoder.blocks))
    head = _bands_of(decoder.head) if decoder.head else None
    return Layout(blocks, decoder.blocks[0].cache_shape, _bands_of(decoder.embedding), head)
