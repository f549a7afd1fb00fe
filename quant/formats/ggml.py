"""llama.cpp's block formats, as far as sizing and decoding go. `quant.solvers.blockwise` rounds to them."""

from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from quant.formats.base import TILE_ROWS, AnyFormat, Bytes


@dataclass(frozen=True, kw_only=True)
class BlockFormat(AnyFormat):
    """Blocks of weights along a row, each with its own scales. Codes are [rows / 16, blocks, 16 rows, bytes]."""

    kind: GGMLQuantizationType
    block_bytes: int
    scale_bytes: range
    """Where a block keeps the float16 numbers that multiply all of it."""

    rounder = "quant.solvers.blockwise:BlockRounder"

    def row_bytes(self, columns: int) -> int:
        return columns // self.step_columns * self.block_bytes

    def codes_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows // TILE_ROWS, columns // self.step_columns, TILE_ROWS, self.block_bytes

    def decode(self, codes: Bytes) -> NDArray[np.float32]:
        blocks = np.ascontiguousarray(untiled(codes))
        return quants.dequantize(blocks, self.kind).reshape(len(blocks), -1)

    def scaled(self, blocks: Bytes, factors: NDArray) -> Bytes:
        """Blocks [rows, blocks, bytes] with each row multiplied by its factor."""
        result = blocks.copy()
        scales = result[..., self.scale_bytes.start : self.scale_bytes.stop].view("<f2")
        scales *= factors.astype(np.float32)[:, None, None]
        return result


def untiled(codes: Bytes) -> Bytes:
    """The blocks in llama.cpp's order: [rows, blocks, bytes]."""
    return codes.transpose(0, 2, 1, 3).reshape(len(codes) * TILE_ROWS, -1, codes.shape[3])


def _format(name: str, error: float, scale_bytes: range) -> BlockFormat:
    kind = GGMLQuantizationType[name]
    columns, block_bytes = GGML_QUANT_SIZES[kind]
    return BlockFormat(
        name=name,
        bits=8 * block_bytes / columns,
        error=error,
        step_columns=columns,
        kind=kind,
        block_bytes=block_bytes,
        scale_bytes=scale_bytes,
    )


BLOCK_FORMATS = {
    entry.name: entry
    for entry in (
        _format("Q2_K", 0.075, range(80, 84)),
        _format("Q3_K", 0.0206, range(108, 110)),
        _format("IQ4_XS", 0.0055, range(2)),
        _format("IQ4_NL", 0.0054, range(2)),
        _format("Q5_0", 0.0016, range(2)),
        _format("Q6_K", 0.00029, range(208, 210)),
        _format("Q8_0", 0.000025, range(2)),
    )
}
