"""Many tokens at once: a panel of rows is unpacked once, and multiplied by all of them."""

from collections.abc import Callable
from functools import cache

import numpy as np

from runtime_cpu.kernels.dsl.compiler import switch
from runtime_cpu.kernels.dsl.memory import Record, loader, pointer, pointer_like, registers, store
from runtime_cpu.kernels.dsl.vector import shuffle, view
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.ops.floats import LANES, smaller
from runtime_cpu.kernels.ops.sums import PARTS, WIDTH, Arithmetic, finish_levels, words
from runtime_cpu.kernels.ops.unpack import byte_vector
from runtime_cpu.kernels.records import HEADER_BYTES, SUMS_BYTES

PANEL_VECTORS, PANEL_TOKENS = chosen.PANEL
PANEL_TILES = PANEL_VECTORS // PARTS

_four = chosen.four
_load_pair, _join = loader(2), shuffle([0, 1, 2, 3])
_zip_low, _zip_high, _first_token, _second_token = map(
    shuffle, ([0, 4, 1, 5], [2, 6, 3, 7], [0, 1, 4, 5], [2, 3, 6, 7])
)


def _panel(chosen_arithmetic: Arithmetic, tiles: int) -> Callable[..., None]:
    (begin, add, end), lowered = chosen_arithmetic
    vectors = tiles * PARTS

    def multiply(product: Record, first: int, rows: int, stride: int, tokens: int, scratch: int) -> None:
        """Unpacked tiles times all tokens. The last group of tokens may read spare rows, and drops their sums."""
        planes, out = pointer_like(scratch + SUMS_BYTES, byte_vector(0)), pointer(scratch, np.int32)
        sums, partial, steps = registers(words(0)), registers(begin(words(0))), product.steps
        for token in range(0, tokens, PANEL_TOKENS):
            x = pointer(rows + token * stride + HEADER_BYTES, np.int32)
            for i in range(PANEL_TOKENS * vectors):
                sums[i] = words(0)
            for step in range(steps):
                for i in range(PANEL_TOKENS * vectors):
                    partial[i] = begin(sums[i])
                for plane in range(8):
                    for t in range(PANEL_TOKENS):
                        four = _four(x + (t * (stride >> 2) + 8 * step), plane)
                        for v in range(vectors):
                            weights = planes[(step * PANEL_VECTORS + v) * 8 + plane]
                            partial[t * vectors + v] = add(partial[t * vectors + v], weights, four)
                for i in range(PANEL_TOKENS * vectors):
                    sums[i] = end(sums[i], partial[i])
            for i in range(PANEL_TOKENS * vectors):
                store(out + i * WIDTH // 4, sums[i])
            for t in range(smaller(PANEL_TOKENS, tokens - token)):
                for tile in range(tiles):
                    row = rows + (token + t) * stride
                    finish_levels(product, first + tile, token + t, out + (t * tiles + tile) * LANES, row, lowered)

    return multiply


def _matrix_panel(lowered: int) -> Callable[..., None]:
    """For an instruction that multiplies 2 tokens × 8 activations by 2 rows × 8 levels. The panel is one tile."""
    matrix_dot, vectors = chosen.matrix_dot, 2 * PARTS

    def multiply(product: Record, first: int, rows: int, stride: int, tokens: int, scratch: int) -> None:
        planes, out = pointer_like(scratch + SUMS_BYTES, words(0)), pointer(scratch, np.int32)
        sums, pairs = registers(words(0)), registers(words(0))
        for i in range(0, product.steps * PARTS * 8, 2):  # from 4 rows of one plane to 2 rows of two
            planes[i], planes[i + 1] = _zip_low(planes[i], planes[i + 1]), _zip_high(planes[i], planes[i + 1])
        for token in range(0, tokens, PANEL_TOKENS):
            x = pointer(rows + token * stride + HEADER_BYTES, np.int32)
            for i in range(PANEL_TOKENS // 2 * vectors):
                sums[i] = words(0)
            for column in range(0, 8 * product.steps, 2):
                for t in range(PANEL_TOKENS // 2):
                    at = x + (2 * t * (stride >> 2) + column)
                    pairs[t] = _join(_load_pair(at), _load_pair(at + (stride >> 2)))
                for v in range(vectors):
                    weights = view(planes[(column >> 3) * PARTS * 8 + (column & 7) + v // 2 * 8 + v % 2], np.uint8)
                    for t in range(PANEL_TOKENS // 2):
                        sums[t * vectors + v] = matrix_dot(sums[t * vectors + v], view(pairs[t], np.uint8), weights)
            for t in range(PANEL_TOKENS // 2):
                for part in range(PARTS):
                    low, high = sums[t * vectors + 2 * part], sums[t * vectors + 2 * part + 1]
                    store(out + (2 * t * LANES + 4 * part), _first_token(low, high))
                    store(out + ((2 * t + 1) * LANES + 4 * part), _second_token(low, high))
            for t in range(smaller(PANEL_TOKENS, tokens - token)):
                finish_levels(product, first, token + t, out + t * LANES, rows + (token + t) * stride, lowered)

    return multiply


@cache
def panels(chosen_arithmetic: Arithmetic) -> Callable[..., None]:
    """A kernel whose first argument is the number of tiles in the panel, less one."""
    if chosen.matrix_dot:
        return switch([_matrix_panel(chosen_arithmetic.lowered)])
    return switch([_panel(chosen_arithmetic, tiles + 1) for tiles in range(PANEL_TILES)])
