"""Keep a matrix's codes on disk at their own width, and expand them at load to what MatMulNBits reads.

That is a container of 2, 4 or 8 bits, whose zero is 2^(bits - 1). Every node here has constant inputs, so ONNX Runtime
runs it once, while loading.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant.formats import E8P, Format, grid
from quant.formats.matrix import AnyFormat, Matrix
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
        assert isinstance(number_format, Format)
        bits = next(bits for bits in (2, 4, 8) if bits >= number_format.level_bits)
        spread = 2 ** (bits - number_format.level_bits)
        lift = 2 ** (bits - 1) - number_format.zero * spread
        return cls(bits, 1 / spread, int(lift), lift % 1 > 0)

    @property
    def zero(self) -> int:
        return 2 ** (self.bits - 1)


class Codes:
    """A matrix's codes as tensors of digits [rows, columns / 8]: one of 16 bits for E8P, else one for each byte."""

    def __init__(self, graph: Graph, matrix: Matrix) -> None:
        assert isinstance(matrix.format, Format)
        self._graph, self._format, self.container = graph, matrix.format, Container.of(matrix.format)
        bits, shape = matrix.format.bits, (matrix.rows, matrix.columns // 8)
        self._ready = self.container.bits == bits
        if self._ready:
            self._digits = [graph.weight((*shape, bits), np.uint8, matrix.groups)]
        elif matrix.format is E8P:
            self._digits = [graph.weight(shape, np.uint16, lambda: matrix.groups().view("<u2"))]
        else:
            self._digits = [graph.weight(shape, np.uint8, _byte_of(matrix, byte)) for byte in range(bits)]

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
            if self._format is E8P:
                codes = np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(-1, 2)
            else:
                codes = np.outer(np.arange(256), np.arange(self._format.bits) == place).astype(np.uint8)
            stored = self._format.decode(codes) * round(1 / self.container.unit) + self.container.lift
            return self._graph.array(grid.encode(stored, self.container.bits))

        return self._graph.once(("table", self._format.name, place), make)

    def rows_as_floats(self, rows: Value) -> Value:
        """Level - zero of the given rows [batch, tokens], as [batch, tokens, columns]."""
        graph, container = self._graph, self.container
        stored = np.arange(256)[:, None] >> np.arange(0, 8, container.bits) & 2**container.bits - 1
        table = graph.constant((stored - container.zero + container.halved / 2) * container.unit, np.float32)
        return graph("Reshape", graph("Gather", table, graph.cast(self.expanded(rows), DataType.INT32)), [0, 0, -1])


def _byte_of(matrix: Matrix, byte: int) -> Callable[[], NDArray]:
    return lambda: matrix.groups()[..., byte]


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
