"""A packed matrix, laid out in tiles as the kernels read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quant.formats import FLOAT16, TILE_ROWS, Format, bfloat16
from quant.formats.ggml import BlockFormat

AnyFormat = Format | BlockFormat


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class Matrix:
    """Codes, and a bfloat16 scale for each row.

    `codes` is [rows / 16, columns / 32, bits, 64] bytes. A line of 64 is one byte of the code of each of 16 rows × 4
    groups of eight columns, so that an int8 dot product leaves one row's sum in each 32-bit lane. In float16 the same
    block is 32 columns × 16 rows of numbers. In one of llama.cpp's formats, `codes` is [rows / 16, blocks, 16, bytes].
    """

    format: AnyFormat
    codes: NDArray[np.uint8]
    scales: NDArray

    @property
    def rows(self) -> int:
        return self.codes.shape[0] * TILE_ROWS

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * self.format.step_columns

    @classmethod
    def pack(cls, number_format: Format, values: NDArray, scales: NDArray) -> Self:
        """Store scales[:, None] × values, where the values already lie on the format's grid."""
        blocks = (len(values) // TILE_ROWS, TILE_ROWS, -1)
        if number_format.is_float:
            codes = number_format.encode(np.ascontiguousarray(values.reshape(blocks).transpose(0, 2, 1)))
        else:
            levels = (values + number_format.zero).astype(np.uint8).reshape(*blocks, 4, 8)
            codes = number_format.encode(levels).transpose(0, 2, 4, 1, 3)
        codes = np.ascontiguousarray(codes).reshape(blocks[0], -1, number_format.bits, 64)
        return cls(number_format, codes, bfloat16.encode(scales))

    @classmethod
    def from_floats(cls, weights: NDArray) -> Self:
        """Store in float16. The scales are powers of two, so no row overflows and bfloat16 weights stay exact."""
        scales = np.ldexp(np.float32(1), np.frexp(np.abs(weights).max(1))[1] - 8)
        return cls.pack(FLOAT16, weights / scales[:, None], scales)

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """The rows of matrices in one format, one after another."""
        codes, scales = np.concatenate([part.codes for part in parts]), np.concatenate([part.scales for part in parts])
        return cls(parts[0].format, codes, scales)

    def groups(self) -> NDArray[np.uint8]:
        """The codes of a quantized matrix without the tiling: [rows, columns / 8, bits]."""
        tiles = self.codes.reshape(*self.codes.shape[:3], TILE_ROWS, 4)
        return np.ascontiguousarray(tiles.transpose(0, 3, 1, 4, 2)).reshape(self.rows, -1, self.codes.shape[2])

    def blocks(self) -> NDArray[np.uint8]:
        """The codes of one of llama.cpp's formats without the tiling: [rows, blocks, bytes]."""
        return self.codes.transpose(0, 2, 1, 3).reshape(self.rows, -1, self.codes.shape[3])

    def levels(self) -> NDArray:
        """[rows, columns], before the zero and the scales."""
        if isinstance(self.format, BlockFormat):
            levels = self.format.decode(self.blocks())
        elif self.format.is_float:
            levels = self.format.decode(self.codes).reshape(len(self.codes), -1, TILE_ROWS).transpose(0, 2, 1)
        else:
            levels = self.format.decode(self.groups())
        return levels.reshape(self.rows, self.columns)

    def row_scales(self) -> NDArray[np.float32]:
        return bfloat16.decode(self.scales)

    def dense(self) -> NDArray[np.float32]:
        """The reference decoding."""
        return (self.levels().astype(np.float32) - np.float32(self.format.zero)) * self.row_scales()[:, None]

    def take(self, rows: NDArray) -> NDArray[np.float32]:
        """Some rows of the reference decoding, at the cost of their tiles alone."""
        tiles, places = np.unique(rows // TILE_ROWS, return_inverse=True)
        few = type(self)(self.format, self.codes[tiles], self.scales.reshape(-1, TILE_ROWS)[tiles].ravel())
        levels = few.levels()[places * TILE_ROWS + rows % TILE_ROWS].astype(np.float32)
        return (levels - np.float32(self.format.zero)) * bfloat16.decode(self.scales[rows])[:, None]

    def cut(self, start: int, stop: int) -> Self:
        """A view of whole tiles of rows."""
        return type(self)(self.format, self.codes[start // TILE_ROWS : stop // TILE_ROWS], self.scales[start:stop])

    def pieces(self, rows: int = 8192) -> list[Self]:
        """Views that are small enough to decode at once."""
        return [self.cut(start, start + rows) for start in range(0, self.rows, rows)]
