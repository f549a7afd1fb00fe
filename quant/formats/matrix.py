"""A packed matrix, laid out in tiles as the kernels read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quant.formats import bfloat16, ggml
from quant.formats.base import TILE_ROWS, AnyFormat, Bytes, PackableFormat
from quant.formats.float16 import FLOAT16


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class Matrix:
    """Codes [rows / 16, steps, ...] as the format lays them out, and a bfloat16 scale for each row."""

    format: AnyFormat
    codes: Bytes
    scales: NDArray

    @property
    def rows(self) -> int:
        return self.codes.shape[0] * TILE_ROWS

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * self.format.step_columns

    @classmethod
    def pack(cls, number_format: PackableFormat, values: NDArray, scales: NDArray) -> Self:
        """Store scales[:, None] × values, where the values already lie on the format's grid."""
        return cls(number_format, number_format.pack(values), bfloat16.encode(scales))

    @classmethod
    def from_floats(cls, weights: NDArray) -> Self:
        """Store in float16. The scales are powers of two, so no row overflows and bfloat16 weights stay exact."""
        _, exponents = np.frexp(np.abs(weights).max(1))
        scales = np.ldexp(np.float32(1), exponents - 8)
        return cls.pack(FLOAT16, weights / scales[:, None], scales)

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """The rows of matrices in one format, one after another."""
        codes = np.concatenate([part.codes for part in parts])
        scales = np.concatenate([part.scales for part in parts])
        return cls(parts[0].format, codes, scales)

    def blocks(self) -> Bytes:
        """The codes of one of llama.cpp's formats without the tiling: [rows, blocks, bytes]."""
        return ggml.untiled(self.codes)

    def levels(self) -> NDArray:
        """[rows, columns], before the zero and the scales."""
        return self.format.decode(self.codes)

    def row_scales(self) -> NDArray[np.float32]:
        return bfloat16.decode(self.scales)

    def dense(self) -> NDArray[np.float32]:
        """The reference decoding."""
        return (self.levels().astype(np.float32) - np.float32(self.format.zero)) * self.row_scales()[:, None]

    def take(self, rows: NDArray) -> NDArray[np.float32]:
        """Some rows of the reference decoding, at the cost of their tiles alone."""
        tiles, places = np.unique(rows // TILE_ROWS, return_inverse=True)
        levels = self.format.decode(self.codes[tiles])[places * TILE_ROWS + rows % TILE_ROWS].astype(np.float32)
        return (levels - np.float32(self.format.zero)) * bfloat16.decode(self.scales[rows])[:, None]

    def cut(self, start: int, stop: int) -> Self:
        """A view of whole tiles of rows."""
        return type(self)(self.format, self.codes[start // TILE_ROWS : stop // TILE_ROWS], self.scales[start:stop])

    def pieces(self, rows: int = 8192) -> list[Self]:
        """Views that are small enough to decode at once."""
        return [self.cut(start, start + rows) for start in range(0, self.rows, rows)]
