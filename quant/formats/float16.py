"""Unquantized weights. A tile is little-endian float16 [columns, 16 rows]."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quant.formats.base import TILE_ROWS, Bytes, PackableFormat


@dataclass(frozen=True, kw_only=True)
class Float16(PackableFormat):
    bits: int

    is_float = True
    kernel = "float16"

    def pack(self, values: NDArray) -> Bytes:
        rows, columns = values.shape
        tiles = values.reshape(-1, TILE_ROWS, columns).transpose(0, 2, 1)
        return np.ascontiguousarray(tiles, "<f2").view(np.uint8).reshape(self.codes_shape(rows, columns))

    def decode(self, codes: Bytes) -> NDArray[np.float16]:
        tiles = codes.view("<f2").reshape(len(codes), -1, TILE_ROWS)
        return tiles.transpose(0, 2, 1).reshape(len(codes) * TILE_ROWS, -1)


FLOAT16 = Float16(name="f16", bits=16, level_bits=16, step=1, error=0)
