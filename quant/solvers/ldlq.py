"""BlockLDLQ: round a block at a time, and feed its error into the weights still to come.

With E = W - Ŵ it lowers tr(E H Eᵀ), or tr(G E H Eᵀ) when the outputs are weighted too.
"""

from pkgutil import resolve_name

import torch
from torch import Tensor

from quant.formats.base import TILE_ROWS, AnyFormat
from quant.formats.matrix import Matrix
from quant.solvers import sweeps
from quant.solvers.hessian import Blocking, BlockLDL, Hessian, block_ldl
from quant.solvers.rounder import Problem, Rounder

DAMPING = 0.01


def damp(hessian: Tensor, share: float = DAMPING) -> Tensor:
    """Add a share of the mean diagonal to the diagonal, which makes a second moment positive definite."""
    result = hessian.clone()
    result.diagonal().add_(share * result.diagonal().mean() + 1e-30)
    return result


def quantize(
    weights: Tensor,
    number_format: AnyFormat,
    inputs: Tensor | Hessian,
    outputs: Tensor | None = None,
    damping: float = DAMPING,
) -> Matrix:
    """Round weights [m, n] against H, the damped Hessian of their inputs [n, n].

    G, the Hessian of the outputs [m, m], is damped here, once each row has its own scale. Its diagonal [m] alone
    costs no time, and helps the formats whose rows share codes.
    """
    weights = weights.float()
    if number_format.is_float:
        return Matrix.from_floats(weights.cpu().numpy())
    rounder_type: type[Rounder] = resolve_name(number_format.rounder)
    blocking = rounder_type.blocking(number_format)
    spread = rounder_type.spread(number_format, weights)
    hessian = inputs if isinstance(inputs, Hessian) else Hessian(inputs)
    across = hessian.factors(blocking)

    if outputs is None or outputs.ndim == 1:
        down = None
        order = torch.arange(len(weights))
        importance = spread.square() if outputs is None else spread.square() * outputs
        problem = Problem(weights, spread, order, importance, across.importance, across.gain)
    else:
        order = _row_order(outputs.diagonal() * spread.square(), rounder_type.rows_per_code)
        down = _output_factors(outputs, spread, order, damping)
        gain = (1 + across.gain) * (1 + down.gain) - 1
        problem = Problem(weights, spread, order, down.importance, across.importance, gain)

    rounder = rounder_type(number_format, problem)
    targets = blocking.arrange((weights / rounder.scales.clamp(min=1e-30)[:, None])[order])
    if down is None:
        values = sweeps.one_sided(targets, rounder.round, blocking.width, across.feedback)
    else:
        values = sweeps.two_sided(targets, rounder.round, blocking.width, across.feedback, down.feedback)
    return rounder.matrix(values)


def _row_order(importance: Tensor, together: int) -> Tensor:
    """The most important rows first, since the later ones make up for their errors. Runs of `together` stay whole."""
    runs = importance.reshape(-1, together).sum(1).argsort(descending=True, stable=True)
    return (runs[:, None] * together + torch.arange(together)).flatten()


def _output_factors(outputs: Tensor, spread: Tensor, order: Tensor, damping: float) -> BlockLDL:
    """The factors of G for rows in this order, each in units of its spread."""
    scaled = damp(outputs[order[:, None], order].mul_(spread[order]).mul_(spread[order, None]), damping)
    return block_ldl(scaled, Blocking(TILE_ROWS))
