"""The registry of the number formats that our kernels run. docs/number-formats.md specifies them."""

from quant.formats import grid, trellis
from quant.formats.base import STEP_COLUMNS, TILE_ROWS, Format
from quant.formats.e8p import E8P
from quant.formats.float16 import FLOAT16

__all__ = ["E8P", "FLOAT16", "FORMATS", "STEP_COLUMNS", "TILE_ROWS", "Format"]

FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        E8P,
        *grid.GRID_FORMATS,
        FLOAT16,
        *trellis.TRELLIS_FORMATS,
    )
}
