"""BlockLDLQ: round a block at a time, and feed its error into the weights still to come.

With E = W - Ŵ it lowers tr(E H Eᵀ), or tr(G E H Eᵀ) when the outputs are weighted too.
"""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from quant.formats import TILE_ROWS
from quant.formats.ggml import BlockFormat
from quant.formats.ggml_packing import PACKINGS
from quant.formats.matrix import AnyFormat, Matrix
from quant.solvers.blockwise import BlockRounder
from quant.solvers.nearest import nearest
from quant.solvers.products import times

Rounding = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From groups of values, their rows and their places along the row, to the values that are stored."""

GROUP = 8
DAMPING = 0.01
_SQUARE = 1024  # rows and columns whose errors fit in the cache
_STRIP = 128  # columns that take the errors of all earlier strips in one product


def damp(hessian: Tensor, share: float = DAMPING) -> Tensor:
    """Add a share of the mean diagonal to the diagonal, which makes a second moment positive definite."""
    result = hessian.clone()
    result.diagonal().add_(share * result.diagonal().mean() + 1e-30)
    return result


def feedback(hessian: Tensor, block: int) -> tuple[Tensor, float, Tensor]:
    """For H = (I + U) D (I + U)ᵀ: U, strictly upper in blocks, the variance that it adds per unit of error, and the
    diagonal of D."""
    size = len(hessian)
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).contiguous()
    diagonal = upper.view(-1, block, size // block, block).diagonal(0, 0, 2).permute(2, 0, 1).clone()
    inverse = torch.linalg.solve_triangular(diagonal, torch.eye(block, dtype=upper.dtype), upper=True)
    for rows in upper.unflatten(1, (-1, block)).split(_STRIP):  # in place, since these are the largest tensors of all
        rows.copy_((rows.transpose(0, 1) @ inverse).transpose(0, 1))
    upper.diagonal().zero_()
    gain = torch.linalg.vector_norm(upper, dim=1).square().sum().item() / size
    return upper.float(), gain, diagonal.square().sum(2).flatten().float()


def quantize(
    weights: Tensor, number_format: AnyFormat, inputs: Tensor, outputs: Tensor | None = None, damping: float = DAMPING
) -> Matrix:
    """Round weights [m, n] against the damped Hessian of their inputs [n, n].

    The Hessian of the outputs [m, m], if given, is damped here, once each row has its own scale.
    """
    weights = weights.float()
    if number_format.is_float:
        return Matrix.from_floats(weights.cpu().numpy())
    spread, width = weights.square().mean(1).sqrt(), GROUP
    if isinstance(number_format, BlockFormat):
        width = PACKINGS[number_format.name].run
    elif number_format.bits > 4:  # fine grids lose more to one clipped weight than to a wider step
        spread = torch.maximum(spread, weights.abs().amax(1) / (number_format.step * number_format.zero * 1.25))
    (across, gain, importance), order, down = feedback(inputs, width), torch.arange(len(weights)), None
    if outputs is not None:
        order = (outputs.diagonal() * spread.square()).argsort(descending=True, stable=True)  # later rows make amends
        outputs = damp(outputs[order[:, None], order].mul_(spread[order]).mul_(spread[order, None]), damping)
        down, down_gain, _ = feedback(outputs, TILE_ROWS)
        gain = (1 + gain) * (1 + down_gain) - 1
        del outputs

    def sweep(scales: Tensor, rounding: Rounding) -> Tensor:
        targets = (weights / scales.clamp(min=1e-30)[:, None])[order]
        if down is None:
            return _sweep_columns(targets, rounding, width, across)
        return _sweep_squares(targets, rounding, width, across, down)[order.argsort()]

    if isinstance(number_format, BlockFormat):
        rounder, sizes = BlockRounder(weights, number_format, importance), spread.clamp(min=1e-30)[order, None]
        sweep(spread, lambda values, rows, runs: rounder(values * sizes[rows], order[rows], runs) / sizes[rows])
        return rounder.matrix()
    # Fed-back error widens the distribution that the grid must cover.
    widening = (1 - min(gain * number_format.error, 0.4)) ** -0.5
    scales = (spread * number_format.step * widening).bfloat16().float()
    values = sweep(scales, lambda values, _rows, _groups: nearest(values, number_format))
    return Matrix.pack(number_format, values.cpu().numpy(), scales.cpu().numpy())


def _sweep_columns(targets: Tensor, rounding: Rounding, width: int, across: Tensor) -> Tensor:
    targets, rows = targets.T.contiguous(), torch.arange(len(targets))
    values, errors = torch.empty_like(targets), torch.empty_like(targets)
    for first in range(0, len(targets), _STRIP):
        strip = slice(first, first + _STRIP)
        fed = targets[strip] + times(across[:first, strip].T, errors[:first])
        for start in range(first, first + len(fed), width):
            group = slice(start, start + width)
            wanted = fed[start - first :][:width] + across[first:start, group].T @ errors[first:start]
            values[group] = rounding(wanted.T, rows, torch.tensor(start // width)).T
            errors[group] = targets[group] - values[group]
    return values.T


def _sweep_squares(targets: Tensor, rounding: Rounding, width: int, across: Tensor, down: Tensor) -> Tensor:
    """Each square takes the errors above it and to its left in two large products."""
    errors, carried = torch.empty_like(targets), torch.empty_like(targets)  # E, and E (I + U)
    values = torch.empty_like(targets)
    for top, left in product(range(0, len(targets), _SQUARE), range(0, targets.shape[1], _SQUARE)):
        rows, columns = slice(top, top + _SQUARE), slice(left, left + _SQUARE)
        own_across, own_down = across[columns, columns], down[rows, rows]
        from_left = times(errors[rows, :left], across[:left, columns])
        fed = from_left + times(own_down.T, from_left) + times(down[:top, rows].T, carried[:top, columns])
        values[rows, columns] = _sweep_diagonals(
            targets[rows, columns],
            fed,
            lambda x, row, group, top=top, left=left: rounding(x, row + top, group + left // width),  # type: ignore[misc]
            width,
            own_across,
            own_down,
        )
        errors[rows, columns] = missed = targets[rows, columns] - values[rows, columns]
        carried[rows, columns] = missed + from_left + times(missed, own_across)
    return values


def _sweep_diagonals(
    targets: Tensor, fed: Tensor, rounding: Rounding, width: int, across: Tensor, down: Tensor
) -> Tensor:
    """A block needs the errors above it and to its left, so the blocks of one antidiagonal are rounded together."""
    rows, columns = targets.shape
    tiles, groups = rows // TILE_ROWS, columns // width
    blocks, fed = (part.reshape(tiles, TILE_ROWS, groups, width) for part in (targets, fed))
    values, errors, row_numbers = torch.empty_like(fed), torch.zeros_like(fed), torch.arange(rows).view(tiles, -1)
    # Indexed by group from the last one, so that an antidiagonal is a slice of each of these.
    across = across.T.reshape(groups, width, columns).flip(0).contiguous()
    carried = targets.new_zeros(groups, width, tiles, TILE_ROWS)  # E (I + U), transposed
    down = down.T.reshape(tiles, TILE_ROWS, rows).contiguous()
    for diagonal in range(tiles + groups - 1):
        first, last = max(0, diagonal - groups + 1), min(tiles, diagonal + 1)
        tile = torch.arange(first, last)
        group = diagonal - tile
        reverse = slice(groups - 1 - diagonal + first, groups - 1 - diagonal + last)
        left, above = (diagonal - first) * width, (last - 1) * TILE_ROWS
        from_left = errors[first:last].flatten(2)[..., :left] @ across[reverse, :, :left].mT
        from_above = down[first:last, :, :above] @ carried[reverse].flatten(2)[..., :above].mT
        block = blocks[tile, :, group]
        rounded = rounding(
            block + fed[tile, :, group] + from_left + from_above, row_numbers[first:last], group[:, None]
        )
        values[tile, :, group] = rounded
        errors[tile, :, group] = block - rounded
        carried[groups - 1 - group, :, tile] = (block - rounded + from_left).mT
    return values.reshape(rows, columns)
