"""Decode a trellis format with stock operators. `quant.formats.trellis` defines the code.

On disk, the nibbles of up to four streams at one lane make a 16-bit word, so that one XOR gives four indices and one
look-up in a table of 65,536 entries gives all their levels. A tile's words are in the order [16 rows, groups, words].
"""

from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant.formats import grid
from quant.formats.base import GROUP, LANES, STEP_COLUMNS, TILE_ROWS, Bytes, lines_to_groups
from quant.formats.matrix import Matrix
from quant.formats.trellis import Trellis
from targets.onnx.container import Container
from targets.onnx.graph import Graph, Value
from targets.onnx.stages import staged

_WORD_STREAMS = 4


class TrellisCodes:
    def __init__(self, graph: Graph, matrix: Matrix, number_format: Trellis) -> None:
        self._graph = graph
        self._matrix = matrix
        self._format = number_format
        self._container = Container.of(number_format)
        self._groups = matrix.columns // GROUP
        self._word_planes = number_format.stream_planes[:_WORD_STREAMS]
        self._group_words = len(number_format.stream_planes) // len(self._word_planes)
        tiles = matrix.rows // TILE_ROWS
        length = TILE_ROWS * self._groups * self._group_words
        if len(self._word_planes) == _WORD_STREAMS:
            self._stored = [graph.weight((tiles, length), np.uint16, self._disk_words)]
        else:
            self._stored = [
                graph.weight((tiles, length), np.uint8, lambda: self._disk_words() & 255),
                graph.weight((tiles, length // 2), np.uint8, self._disk_third_stream),
            ]
        self._signs = []
        if number_format.signed:
            self._signs.append(graph.weight((matrix.rows, self._groups), np.uint8, self._disk_signs))

    def _disk_words(self) -> NDArray[np.uint16]:
        nibbles = lines_to_groups(self._format.streams(self._matrix.codes)).reshape(-1, len(self._word_planes))
        shifts = 4 * np.arange(len(self._word_planes), dtype=np.uint16)
        return np.bitwise_or.reduce(nibbles << shifts, 1, np.uint16)

    def _disk_third_stream(self) -> NDArray[np.integer]:
        """Two groups to a byte."""
        nibbles = self._disk_words() >> 8
        return nibbles[0::2] | nibbles[1::2] << 4

    def _disk_signs(self) -> Bytes:
        return lines_to_groups(self._format.signs(self._matrix.codes)[:, :, None])

    def expanded(self, rows: Value | None = None) -> Value:
        """Container bytes [rows, columns / 8, bits], of all rows or of the given ones [batch, tokens]."""
        graph = self._graph
        group_shape = [self._groups, self._container.bits]
        if rows is None:
            parts = staged(graph, self._stored + self._signs)
            signs = parts[len(self._stored) :]
            new = self._words(parts[: len(self._stored)], [0, -1])
            last, older = (graph("Gather", new, self._flat_places(lag), axis=1) for lag in (1, 2))
            shape = [-1, *group_shape]
        else:
            signs = [graph("Gather", part, rows) for part in self._signs]
            tiles = graph("Div", rows, TILE_ROWS)
            words = self._words([graph("Gather", part, tiles) for part in self._stored], [0, 0, -1])
            within = graph("Mod", rows, TILE_ROWS)
            places = (graph("Gather", self._places(lag), within) for lag in range(3))
            new, last, older = (graph("GatherElements", words, own, axis=2) for own in places)
            shape = [0, 0, *group_shape]
        a = graph("BitwiseXor", new, older)
        b = graph("BitwiseXor", a, last)
        indices = (a, b, last)[: len(self._format.tables)]  # a ^ b is the last nibble
        parts = [self._look_up(self._table(number), index) for number, index in enumerate(indices)]
        result = graph("Reshape", reduce(partial(graph, "Add"), parts), shape)
        return graph("BitwiseXor", result, self._look_up(self._sign_table(), *signs)) if signs else result

    def _look_up(self, table: Value, index: Value) -> Value:
        return self._graph("Gather", table, self._graph.cast(index, DataType.INT32))

    def _words(self, stored: list[Value], shape: list[int]) -> Value:
        """The words of whole tiles, from what the file holds of them."""
        graph = self._graph
        if len(stored) == 1:
            return stored[0]
        first_two, third = stored
        unpacking = graph.constant((np.arange(256)[:, None] >> [0, 4] & 15) << 8, np.uint16)
        third = graph("Reshape", self._look_up(unpacking, third), shape)
        return graph("BitwiseOr", graph.cast(first_two, DataType.UINT16), third)

    def _places(self, lag: int) -> Value:
        """For each word of a tile [16 rows, words], the place in the tile of the word `lag` lanes before it."""
        graph = self._graph
        row_words = self._groups * self._group_words
        step_words = STEP_COLUMNS // GROUP * self._group_words

        def make() -> Value:
            row, word = divmod((np.arange(LANES * self._group_words) - lag * self._group_words), step_words)
            shape = TILE_ROWS, 1, step_words
            starts = graph("Mul", graph.constant(row.reshape(shape) % TILE_ROWS), row_words)
            in_first_step = graph("Add", starts, graph.constant(word.reshape(shape)))
            steps = graph("Unsqueeze", graph("Range", 0, row_words, step_words), [1])
            return graph("Reshape", graph("Add", in_first_step, steps), [TILE_ROWS, -1])

        return graph.once(("trellis places", row_words, step_words, lag), make)

    def _flat_places(self, lag: int) -> Value:
        places = self._places(lag)
        return self._graph.once(("flat", places), lambda: self._graph("Reshape", places, [-1]))

    def _table(self, number: int) -> Value:
        """What each word of indices into one of the format's tables adds to the container's bytes.

        It is a sum over the word's nibbles, so the file holds 16 entries for each, and the rest is made at load.
        """
        graph = self._graph
        container = self._container
        word_bytes = container.bits // self._group_words

        def make() -> Value:
            levels = np.array(self._format.tables[number], np.uint8)
            terms = []
            for stream, planes in enumerate(self._word_planes):
                stored = np.zeros((16, GROUP), np.uint8)
                if planes == 1:  # a sum of two entries, of which only the first is lifted
                    stored[:, stream] = container.stored(levels) - (container.lift if number else 0)
                elif number < planes:
                    stored[:, sum(self._word_planes[:stream]) + number] = container.stored(levels)
                entries = grid.encode(stored, container.bits)[:, :word_bytes]
                terms.append(graph.constant(entries.reshape(16, *[1] * stream, word_bytes), np.uint8))
            return graph("Reshape", reduce(partial(graph, "Add"), terms), [-1, word_bytes])

        return graph.once(("trellis table", self._format.name, number), make)

    def _sign_table(self) -> Value:
        """The mask that each byte of signs XORs into a group's container bytes."""

        def make() -> Value:
            negative = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
            mask = self._format.sign_mask * round(1 / self._container.unit)
            return self._graph.array(grid.encode(negative * mask, self._container.bits))

        return self._graph.once(("trellis signs", self._format.level_bits), make)
