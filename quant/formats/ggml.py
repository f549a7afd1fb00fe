"""llama.cpp's block formats, as far as sizing and decoding go. `quant.solvers.blockwise` rounds to them."""

from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from quant.formats import TILE_ROWS


@dataclass(frozen=True)
class BlockFormat:
    """Blocks of weights along a row, each with its own scales."""

    name: str
    error: float
    """The mean squared error of our rounding on a unit Gaussian."""
    scale_bytes: slice
    """Where a block keeps the float16 numbers that multiply all of it."""
    zero = 0
    is_float = False

    @property
    def kind(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.name]

    @property
    def step_columns(self) -> int:
        return GGML_QUANT_SIZES[self.kind][0]

    @property
    def bits(self) -> float:
        return 8 * self.row_bytes(self.step_columns) / self.step_columns

    def row_bytes(self, columns: int) -> int:
        return columns // self.step_columns * GGML_QUANT_SIZES[self.kind][1]

    def codes_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows // TILE_ROWS, columns // self.step_columns, TILE_ROWS, self.row_bytes(self.step_columns)

    def decode(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        return quants.dequantize(np.ascontiguousarray(blocks), self.kind)

    def scaled(self, blocks: NDArray[np.uint8], factors: NDArray) -> NDArray[np.uint8]:
        """Blocks [rows, blocks, bytes] with each row multiplied by its factor."""
        result = blocks.copy()
        result[..., self.scale_bytes].view("<f2")[...] *= factors.astype(np.float32)[:, None, None]
        return result


BLOCK_FORMATS = {
    entry.name: entry
    for entry in (
        BlockFormat("Q2_K", 0.075, slice(80, 84)),
        BlockFormat("Q3_K", 0.0206, slice(108, 110)),
        BlockFormat("IQ4_XS", 0.0055, slice(0, 2)),
        BlockFormat("IQ4_NL", 0.0054, slice(0, 2)),
        BlockFormat("Q5_0", 0.0016, slice(0, 2)),
        BlockFormat("Q6_K", 0.00029, slice(208, 210)),
        BlockFormat("Q8_0", 0.000025, slice(0, 2)),
    )
}
