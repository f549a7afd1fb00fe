"""The table of number formats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from quant.formats import e8p, grid

Bytes = NDArray[np.uint8]
TILE_ROWS = 16
STEP_COLUMNS = 32


@dataclass(frozen=True)
class Format:
    """A way to keep eight weights in `bits` bytes. A weight is (level - zero) × its row's scale."""

    name: str
    bits: int
    level_bits: int
    """Levels are below 2 ** level_bits."""
    zero: float
    step: float
    """The scale that suits a unit Gaussian best."""
    error: float
    """The mean squared error on a unit Gaussian at that scale."""
    encode: Callable[[NDArray], Bytes]
    decode: Callable[[Bytes], NDArray]
    step_columns = STEP_COLUMNS

    @property
    def is_float(self) -> bool:
        """Whether weights are kept as they are, so that inputs are neither rotated nor rounded for it."""
        return self.level_bits == 16

    def codes_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows // TILE_ROWS, columns // STEP_COLUMNS, self.bits, 64

    def row_bytes(self, columns: int) -> int:
        """Codes and scale."""
        return columns * self.bits // 8 + 2


def _grid(bits: int, step: float, error: float) -> Format:
    # Stock runtimes want an integer zero. Only the coarsest grids gain enough from symmetry to pay for a correction.
    zero = 2 ** (bits - 1) - (0.5 if bits < 4 else 0)
    return Format(f"int{bits}", bits, bits, zero, step, error, partial(grid.encode, bits=bits), grid.decode)


E8P = Format("e8p", 2, 4, e8p.ZERO, 0.485, 0.091, e8p.encode, e8p.decode)
FLOAT16 = Format(
    "f16", 16, 16, 0, 1, 0, lambda levels: levels.astype("<f2").view(np.uint8), lambda codes: codes.view("<f2")
)
FORMATS = {
    entry.name: entry
    for entry in (
        E8P,
        _grid(2, 0.996, 0.119),
        _grid(3, 0.586, 0.0374),
        _grid(4, 0.339, 0.0118),
        _grid(5, 0.189, 0.00352),
        _grid(6, 0.104, 0.00104),
        _grid(8, 0.031, 0.000088),
        FLOAT16,
    )
}
