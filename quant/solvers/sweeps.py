"""The orders in which LDLQ visits a matrix's blocks, each 16 rows × `width` columns.

Let E = W - Ŵ, and let U and V be the feedback of the input and output Hessians. A block is rounded from its part of

    one-sided    W + E U
    two-sided    W + E U + Vᵀ E (I + U)

U and V are strictly upper in blocks, so that needs only the errors above the block and to its left.
"""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from quant.formats.base import TILE_ROWS
from quant.solvers.products import times

type Rounding = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`Rounder.round`"""

_SQUARE = 1024  # rows and columns whose errors fit in the cache
_STRIP = 128  # columns that take the errors of all earlier strips in one product


def one_sided(targets: Tensor, rounding: Rounding, width: int, across: Tensor) -> Tensor:
    """Ŵ for W = targets [m, n] and U = across, a column of blocks at a time."""
    rows = torch.arange(len(targets)).view(-1, TILE_ROWS)
    blocks = torch.arange(targets.shape[1] // width).expand(len(rows), -1)
    targets = targets.T.contiguous()
    values = torch.empty_like(targets)
    errors = torch.empty_like(targets)
    strip_width = _STRIP // width * width
    for first in range(0, len(targets), strip_width):
        strip = slice(first, first + strip_width)
        fed = targets[strip] + times(across[:first, strip].T, errors[:first])
        for start in range(first, first + len(fed), width):
            columns = slice(start, start + width)
            wanted = fed[start - first :][:width] + across[first:start, columns].T @ errors[first:start]
            rounded = rounding(wanted.T.unflatten(0, rows.shape), rows, blocks[:, start // width, None])
            values[columns] = rounded.flatten(0, 1).T
            errors[columns] = targets[columns] - values[columns]
    return values.T


def two_sided(targets: Tensor, rounding: Rounding, width: int, across: Tensor, down: Tensor) -> Tensor:
    """Ŵ for W = targets [m, n], U = across and V = down. A square takes all earlier errors in a few large products."""
    values = torch.empty_like(targets)
    errors = torch.empty_like(targets)
    carried = torch.empty_like(targets)  # E (I + U)
    row_numbers = torch.arange(len(targets))
    block_numbers = torch.arange(targets.shape[1] // width)
    square_width = _SQUARE // width * width
    for top, left in product(range(0, len(targets), _SQUARE), range(0, targets.shape[1], square_width)):
        rows = slice(top, top + _SQUARE)
        columns = slice(left, left + square_width)
        own_across = across[columns, columns]
        own_down = down[rows, rows]
        from_left = times(errors[rows, :left], across[:left, columns])
        fed = from_left + times(own_down.T, from_left) + times(down[:top, rows].T, carried[:top, columns])
        blocks = block_numbers[left // width : columns.stop // width]
        values[rows, columns] = _square(
            targets[rows, columns], fed, rounding, row_numbers[rows], blocks, own_across, own_down
        )
        own_errors = targets[rows, columns] - values[rows, columns]
        errors[rows, columns] = own_errors
        carried[rows, columns] = own_errors + from_left + times(own_errors, own_across)
    return values


def _square(
    targets: Tensor, fed: Tensor, rounding: Rounding, rows: Tensor, blocks: Tensor, across: Tensor, down: Tensor
) -> Tensor:
    """Round a square that is fed the errors from outside it. The blocks of an antidiagonal do not depend on each other.

    The loop is bound by the number of PyTorch calls, so every operand is a strided view and none is gathered.
    """
    height, columns = targets.shape
    tiles = height // TILE_ROWS
    count = len(blocks)
    width = columns // count
    targets = targets.contiguous()
    wanted = (targets + fed).contiguous()
    values = torch.empty_like(wanted)
    errors = torch.zeros_like(wanted)
    tile_errors = errors.view(tiles, TILE_ROWS, columns)
    rows = rows.view(tiles, TILE_ROWS)
    down = down.T.reshape(tiles, TILE_ROWS, height).contiguous()
    # These three count blocks from the last one, so that an antidiagonal is a slice of them.
    blocks = blocks.flip(0)[:, None]
    across = across.T.reshape(count, width, columns).flip(0).contiguous()
    carried = targets.new_zeros(count, width, height)  # E (I + U), transposed

    def antidiagonal(matrix: Tensor, first: int, last: int, diagonal: int) -> Tensor:
        """The blocks (tile, diagonal - tile) for first ≤ tile < last."""
        offset = matrix.storage_offset() + first * TILE_ROWS * columns + (diagonal - first) * width
        return matrix.as_strided((last - first, TILE_ROWS, width), (TILE_ROWS * columns - width, columns, 1), offset)

    for diagonal in range(tiles + count - 1):
        first = max(0, diagonal - count + 1)
        last = min(tiles, diagonal + 1)
        place = first, last, diagonal
        reverse = slice(count - 1 - diagonal + first, count - 1 - diagonal + last)
        left = (diagonal - first) * width
        above = (last - 1) * TILE_ROWS
        from_left = torch.bmm(tile_errors[first:last, :, :left], across[reverse, :, :left].mT)
        from_above = torch.bmm(down[first:last, :, :above], carried[reverse, :, :above].mT)
        rounded = rounding(antidiagonal(wanted, *place) + from_left + from_above, rows[first:last], blocks[reverse])
        antidiagonal(values, *place).copy_(rounded)
        error = torch.sub(antidiagonal(targets, *place), rounded, out=antidiagonal(errors, *place))
        offset = reverse.start * width * height + first * TILE_ROWS
        torch.add(
            error, from_left, out=carried.as_strided(error.shape, (width * height + TILE_ROWS, 1, height), offset)
        )
    return values
