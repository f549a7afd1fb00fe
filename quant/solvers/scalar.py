"""Rounding to evenly spaced levels."""

import torch
from torch import Tensor

from quant.formats.base import GroupFormat
from quant.solvers.rounder import GroupRounder

_PEAK_OVERSHOOT = 1.25  # how far past a fine grid's end a row's largest weight may lie


class ScalarRounder(GroupRounder):
    @staticmethod
    def spread(number_format: GroupFormat, weights: Tensor) -> Tensor:
        spread = GroupRounder.spread(number_format, weights)
        if number_format.bits <= 4:
            return spread
        # Fine grids lose more to one clipped weight than to a wider step.
        reach = number_format.step * number_format.zero * _PEAK_OVERSHOOT
        return torch.maximum(spread, weights.abs().amax(1) / reach)

    def round(self, values: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
        levels = (values + self.format.zero).round_().clamp_(0, 2**self.format.level_bits - 1)
        return levels.sub_(self.format.zero)
