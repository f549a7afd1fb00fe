"""The nearest point of each format's grid."""

from functools import cache

import torch
from torch import Tensor

from quant.formats import E8P, Format, e8p

_BATCH = 1024  # groups whose scores fit in a core's cache


def nearest(values: Tensor, number_format: Format) -> Tensor:
    """Round values [..., 8k], given in units of the scale, to the closest (level - zero)."""
    if number_format is E8P:
        groups = values.reshape(-1, 8) / 2
        return 2 * torch.cat([_nearest_codeword(batch) for batch in groups.split(_BATCH)]).view(values.shape)
    return (values + number_format.zero).round_().clamp_(0, 2**number_format.bits - 1).sub_(number_format.zero)


@cache
def _candidates(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Signed patterns [n, 8], which of them have an odd sum, and the matrix that scores them.

    The best signs for a pattern are the target's own. If their parity is wrong, the cheapest coordinate flips. The
    227 patterns of squared norm ≤ 10 come in every order, so for them that is the target's smallest. The other 29 may
    do better to flip one of their three ½ entries, so those flips are candidates too.
    """
    patterns = torch.tensor(e8p.SIZES, dtype=torch.float32) + 0.5
    heavy = patterns[patterns.square().sum(1) > 10]
    index, place = (heavy == 0.5).nonzero().T
    flipped = heavy[index]
    flipped[torch.arange(len(index)), place] = -0.5
    patterns = torch.cat([patterns, flipped])
    odd = (patterns.sum(1) % 2)[:, None]
    scoring = torch.cat([patterns * (1 - odd), patterns * odd, -patterns.square().sum(1, keepdim=True) / 2], 1)
    return patterns.to(device), odd.bool().to(device), scoring.T.to(device)


def _nearest_codeword(targets: Tensor) -> Tensor:
    """The exact nearest E8P codeword of each row of [n, 8]."""
    patterns, odd, scoring = _candidates(targets.device)
    shifts = targets.new_tensor([0.25, -0.25])[:, None, None]
    centred = (targets - shifts).flatten(0, 1)
    own = torch.where(centred < 0, -1.0, 1.0)
    flipped = own.scatter(1, centred.abs().argmin(1, keepdim=True), -1.0, reduce="multiply")
    own_is_odd = own.prod(1, keepdim=True) < 0
    for_even, for_odd = torch.where(own_is_odd, flipped, own), torch.where(own_is_odd, own, flipped)
    best = (torch.cat([centred * for_even, centred * for_odd, torch.ones_like(own[:, :1])], 1) @ scoring).max(1).indices
    points = (patterns[best] * torch.where(odd[best], for_odd, for_even)).view(2, -1, 8) + shifts
    errors = (points - targets).square().sum(2, keepdim=True)
    return torch.where(errors[0] <= errors[1], points[0], points[1])
