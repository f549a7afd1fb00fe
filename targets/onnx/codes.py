"""Keep a matrix's codes on disk at their own width, and expand them at load to what MatMulNBits reads.

That is a container of 2, 4 or 8 bits, whose zero is 2^(bits - 1). Every node here has constant inputs, so ONNX Runtime
runs it once, while loading.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import numpy as np
from onnx_ir import DataType

from quant.formats import Format, grid
from quant.formats.base import GROUP, AnyFormat, Bytes, GroupFormat, lines_to_groups
from quant.formats.matrix import Matrix
from targets.onnx.graph import Graph, Value


@dataclass(frozen=True)
class Container:
    """A weight is (stored - 2^(bits - 1) + ½ × halved) × unit × scale, with stored = level / unit + lift."""

    bits: int
    unit: float
    lift: int
    halved: bool
    """The grid is symmetric and fills the container, so the product lacks ½ Σx."""

    @classmethod
    def of(cls, number_format: AnyFormat) -> Container:
        level_bits = cast(Format, number_format).level_bits
        bits = next(bits for bits in (2, 4, 8) if bits >= level_bits)
        spread = 2 ** (bits - level_bits)
        lift = 2 ** (bits - 1) - number_format.zero * spread
        return cls(bits, 1 / spread, int(lift), lift % 1 > 0)

    @property
    def zero(self) -> int:
        return 2 ** (self.bits - 1)

    def stored(self, levels: Bytes) -> Bytes:
        return levels * round(1 / self.unit) + self.lift


class Codes:
    """A matrix's codes as one tensor [rows, columns / 8] for each digit, which a table expands."""

    def __init__(self, graph: Graph, matrix: Matrix) -> None:
        self._graph = graph
        self._matrix = matrix
        self._format = cast(GroupFormat, matrix.format)
        self.container = Container.of(matrix.format)
        shape = matrix.rows, matrix.columns // GROUP
        self._ready = self.container.bits == self._format.bits
        if self._ready:
            self._digits = [graph.weight((*shape, self._format.bits), np.uint8, partial(lines_to_groups, matrix.codes))]
        else:
            self._digit_type = np.dtype(f"<u{self._format.digit_bytes}")
            places = range(self._format.bits // self._format.digit_bytes)
            self._digits = [graph.weight(shape, self._digit_type, partial(self._digit, place)) for place in places]

    def _digit(self, place: int) -> Bytes:
        return lines_to_groups(self._matrix.codes).view(self._digit_type)[..., place]

    def expanded(self, rows: Value | None = None) -> Value:
        """Container bytes [rows, columns / 8, bits], of all rows or of the given ones."""
        graph = self._graph
        digits = [digit if rows is None else graph("Gather", digit, rows) for digit in self._digits]
        if self._ready:
            return digits[0]
        parts = [
            graph("Gather", self._table(place), graph.cast(digit, DataType.INT32)) for place, digit in enumerate(digits)
        ]
        return reduce(lambda a, b: graph("BitwiseOr", a, b), parts)

    def _table(self, place: int) -> Value:
        """What each value of one digit adds to a group's container bytes."""

        def make() -> Value:
            count = 256**self._format.digit_bytes
            digits = np.zeros((count, len(self._digits)), self._digit_type)
            digits[:, place] = np.arange(count)
            stored = self.container.stored(self._format.decode_groups(digits.view(np.uint8)))
            return self._graph.array(grid.encode(stored, self.container.bits))

        return self._graph.once(("table", self._format.name, place), make)

    def rows_as_floats(self, rows: Value) -> Value:
        """Level - zero of the given rows [batch, tokens], as [batch, tokens, columns]."""
        graph, container = self._graph, self.container
        stored = np.arange(256)[:, None] >> np.arange(0, 8, container.bits) & 2**container.bits - 1
        table = graph.constant((stored - container.zero + container.halved / 2) * container.unit, np.float32)
        return graph("Reshape", graph("Gather", table, graph.cast(self.expanded(rows), DataType.INT32)), [0, 0, -1])


def stored_codes(graph: Graph, matrix: Matrix) -> Codes:
    """The same matrix is stored once, however often it is used."""
    return graph.once(("codes", id(matrix)), lambda: Codes(graph, matrix))


def stored_scales(graph: Graph, matrix: Matrix) -> Value:
    """[rows, 1], in float32."""
    scales = matrix.scales.view(DataType.BFLOAT16.numpy())[:, None]
    return graph.once(("scales", id(matrix)), lambda: graph.floats(scales))


def stored_halves(graph: Graph, matrix: Matrix) -> Value:
    """The levels of a float16 matrix."""
    shape = matrix.rows, matrix.columns
    return graph.once(("halves", id(matrix)), lambda: graph.weight(shape, np.float16, matrix.levels))
