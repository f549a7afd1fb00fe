"""BlockLDLQ: round a block at a time, and feed its error into the weights still to come.

With E = W - Ŵ it lowers tr(E H Eᵀ), or tr(G E H Eᵀ) when the outputs are weighted too.
"""

import torch
from torch import Tensor

from quant.formats import FLOAT16, TILE_ROWS, Format
from quant.matrix import Matrix
from quant.solvers.nearest import nearest
from quant.solvers.products import times

GROUP = 8
DAMPING = 0.01
_STRIP = 128  # columns that take the errors of all earlier strips in one product


def damp(hessian: Tensor, share: float = DAMPING) -> Tensor:
    """Add a share of the mean diagonal to the diagonal, which makes a second moment positive definite."""
    result = hessian.clone()
    result.diagonal().add_(share * result.diagonal().mean() + 1e-30)
    return result


def feedback(hessian: Tensor, block: int) -> tuple[Tensor, float]:
    """The U of H = (I + U) D (I + U)ᵀ, strictly upper in blocks, and the variance that it adds per unit of error."""
    size = len(hessian)
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).view(size, -1, block).transpose(0, 1)
    diagonal = upper.reshape(-1, size // block, block, block).diagonal().permute(2, 0, 1)
    unit = torch.linalg.solve_triangular(diagonal, upper, upper=True, left=False).transpose(0, 1).reshape(size, size)
    unit.diagonal().zero_()
    return unit.float(), unit.square().sum().item() / size


def quantize(
    weights: Tensor, number_format: Format, inputs: Tensor, outputs: Tensor | None = None, damping: float = DAMPING
) -> Matrix:
    """Round weights [m, n] against the damped Hessian of their inputs [n, n].

    The Hessian of the outputs [m, m], if given, is damped here, once each row has its own scale.
    """
    weights = weights.float()
    if number_format is FLOAT16:
        return Matrix.from_floats(weights.cpu().numpy())
    spread = weights.square().mean(1).sqrt()
    if number_format.bits > 4:  # fine grids lose more to one clipped weight than to a wider step
        spread = torch.maximum(spread, weights.abs().amax(1) / (number_format.step * number_format.zero * 1.25))
    across, gain = feedback(inputs, GROUP)
    if outputs is not None:
        outputs = damp(outputs * spread * spread[:, None], damping)
        order = outputs.diagonal().argsort(descending=True, stable=True)  # later rows make up for earlier ones
        down, down_gain = feedback(outputs[order][:, order], TILE_ROWS)
        gain = (1 + gain) * (1 + down_gain) - 1
    # Fed-back error widens the distribution that the grid must cover.
    widening = (1 - min(gain * number_format.error, 0.4)) ** -0.5
    scales = (spread * number_format.step * widening).bfloat16().float()
    targets = weights / scales.clamp(min=1e-30)[:, None]
    if outputs is None:
        values = _sweep_columns(targets, number_format, across)
    else:
        values = _sweep_diagonals(targets[order], number_format, across, down)[order.argsort()]
    return Matrix.pack(number_format, values.cpu().numpy(), scales.cpu().numpy())


def _sweep_columns(targets: Tensor, number_format: Format, across: Tensor) -> Tensor:
    targets = targets.T.contiguous()
    values, errors = torch.empty_like(targets), torch.empty_like(targets)
    for first in range(0, len(targets), _STRIP):
        strip = slice(first, first + _STRIP)
        fed = targets[strip] + times(across[:first, strip].T, errors[:first])
        for start in range(first, first + len(fed), GROUP):
            group = slice(start, start + GROUP)
            wanted = fed[start - first :][:GROUP] + across[first:start, group].T @ errors[first:start]
            values[group] = nearest(wanted.T, number_format).T
            errors[group] = targets[group] - values[group]
    return values.T


def _sweep_diagonals(targets: Tensor, number_format: Format, across: Tensor, down: Tensor) -> Tensor:
    """A block needs the errors above it and to its left, so the blocks of one antidiagonal are rounded together."""
    rows, columns = targets.shape
    tiles, groups = rows // TILE_ROWS, columns // GROUP
    blocks = targets.reshape(tiles, TILE_ROWS, groups, GROUP)
    values, errors = torch.empty_like(blocks), torch.zeros_like(blocks)
    # Indexed by group from the last one, so that an antidiagonal is a slice of each of these.
    across = across.T.reshape(groups, GROUP, columns).flip(0)
    carried = targets.new_zeros(groups, GROUP, tiles, TILE_ROWS)  # E (I + U), transposed
    down = down.T.reshape(tiles, TILE_ROWS, rows)
    for diagonal in range(tiles + groups - 1):
        first, last = max(0, diagonal - groups + 1), min(tiles, diagonal + 1)
        tile = torch.arange(first, last, device=targets.device)
        group = diagonal - tile
        reverse = slice(groups - 1 - diagonal + first, groups - 1 - diagonal + last)
        left, above = (diagonal - first) * GROUP, (last - 1) * TILE_ROWS
        from_left = errors[first:last].flatten(2)[..., :left] @ across[reverse, :, :left].mT
        from_above = down[first:last, :, :above] @ carried[reverse].flatten(2)[..., :above].mT
        block = blocks[tile, :, group]
        rounded = nearest(block + from_left + from_above, number_format)
        values[tile, :, group] = rounded
        errors[tile, :, group] = block - rounded
        carried[groups - 1 - group, :, tile] = (block - rounded + from_left).mT
    return values.view(rows, columns)
