"""Keep a matrix's codes on disk at their own width, and expand them at load to what MatMulNBits reads.

The nodes that expand a whole matrix have constant inputs, so ONNX Runtime runs them once, while loading.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant.formats import grid
from quant.formats.base import GROUP, Format, GroupFormat, lines_to_groups
from quant.formats.matrix import Matrix
from targets.onnx.container import Container
from targets.onnx.graph import Graph, Value
from targets.onnx.trellis import TrellisCodes


class Expander(Protocol):
    def expanded(self, rows: Value | None = None) -> Value:
        """Container bytes [rows, columns / 8, bits], of all rows or of the given ones [batch, tokens]."""


class GroupCodes:
    """The codes as one tensor [rows, columns / 8] for each digit, which a table expands."""

    def __init__(self, graph: Graph, matrix: Matrix, number_format: GroupFormat) -> None:
        self._graph = graph
        self._matrix = matrix
        self._format = number_format
        self._container = Container.of(number_format)
        self._digit_type = np.dtype(f"<u{number_format.digit_bytes}")
        self._fills_container = self._container.bits == number_format.bits
        shape = matrix.rows, matrix.columns // GROUP
        if self._fills_container:
            self._digits = [
                graph.weight((*shape, number_format.bits), np.uint8, partial(lines_to_groups, matrix.codes))
            ]
        else:
            places = range(number_format.bits // number_format.digit_bytes)
            self._digits = [graph.weight(shape, self._digit_type, partial(self._digit, place)) for place in places]

    def _digit(self, place: int) -> NDArray:
        return lines_to_groups(self._matrix.codes).view(self._digit_type)[..., place]

    def expanded(self, rows: Value | None = None) -> Value:
        graph = self._graph
        digits = [digit if rows is None else graph("Gather", digit, rows) for digit in self._digits]
        if self._fills_container:
            return digits[0]
        parts = [
            graph("Gather", self._table(place), graph.cast(digit, DataType.INT32)) for place, digit in enumerate(digits)
        ]
        return reduce(partial(graph, "BitwiseOr"), parts)

    def _table(self, place: int) -> Value:
        """What each value of one digit adds to a group's container bytes."""

        def make() -> Value:
            count = 256**self._format.digit_bytes
            digits = np.zeros((count, len(self._digits)), self._digit_type)
            digits[:, place] = np.arange(count)
            stored = self._container.stored(self._format.decode_groups(digits.view(np.uint8)))
            return self._graph.array(grid.encode(stored, self._container.bits))

        return self._graph.once(("table", self._format.name, place), make)


_EXPANDERS: dict[str, Callable[[Graph, Matrix, Any], Expander]] = {"trellis": TrellisCodes}
"""By the name of a format's kernel. A format whose groups decode alone needs no entry."""


class Codes:
    """A quantized matrix in the graph."""

    def __init__(self, graph: Graph, matrix: Matrix) -> None:
        number_format = cast(Format, matrix.format)
        self._graph = graph
        self.container = Container.of(number_format)
        self.expanded = _EXPANDERS.get(number_format.kernel, GroupCodes)(graph, matrix, number_format).expanded

    def _byte_values(self) -> NDArray:
        """Level - zero of the weights that each container byte holds: [256, 8 / bits]."""
        container = self.container
        stored = np.arange(256)[:, None] >> np.arange(0, 8, container.bits) & 2**container.bits - 1
        return (stored - container.zero + container.halved / 2) * container.unit

    def expanded_into(self, container: Container) -> Value:
        """All rows as `expanded` gives them, in their own container or in its `widened()`."""
        graph = self._graph
        if container == self.container:
            return self.expanded()
        table = graph.constant(self._byte_values() / container.unit + container.zero, np.uint8)
        widened = graph("Gather", table, graph.cast(self.expanded(), DataType.INT32))
        return graph("Reshape", widened, [0, 0, GROUP])

    def rows_as_floats(self, rows: Value) -> Value:
        """Level - zero of the given rows [batch, tokens], as [batch, tokens, columns]."""
        graph = self._graph
        table = graph.constant(self._byte_values(), np.float32)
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
