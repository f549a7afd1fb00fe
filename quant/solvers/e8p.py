"""The nearest codeword of E8P."""

from functools import cache

import torch
from torch import Tensor

from quant.formats import e8p
from quant.formats.base import GROUP
from quant.solvers.rounder import GroupRounder

_BATCH = 1024  # groups whose scores fit in a core's cache


class E8PRounder(GroupRounder):
    def round(self, values: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
        targets = values.reshape(-1, GROUP) / 2  # a level is twice a codeword
        codewords = torch.cat([nearest_codeword(batch) for batch in targets.split(_BATCH)])
        return 2 * codewords.view(values.shape)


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


def nearest_codeword(targets: Tensor) -> Tensor:
    """The exact nearest E8P codeword of each row of [n, 8]."""
    patterns, odd, scoring = _candidates(targets.device)
    shifts = targets.new_tensor([0.25, -0.25])[:, None, None]
    centred = (targets - shifts).flatten(0, 1)
    own = torch.where(centred < 0, -1.0, 1.0)
    flipped = own.scatter(1, centred.abs().argmin(1, keepdim=True), -1.0, reduce="multiply")
    own_is_odd = own.prod(1, keepdim=True) < 0
    for_even = torch.where(own_is_odd, flipped, own)
    for_odd = torch.where(own_is_odd, own, flipped)
    features = torch.cat([centred * for_even, centred * for_odd, torch.ones_like(own[:, :1])], 1)
    best = (features @ scoring).max(1).indices  # of x·c - ‖c‖² / 2
    points = (patterns[best] * torch.where(odd[best], for_odd, for_even)).view(2, -1, 8) + shifts
    errors = (points - targets).square().sum(2, keepdim=True)
    return torch.where(errors[0] <= errors[1], points[0], points[1])
