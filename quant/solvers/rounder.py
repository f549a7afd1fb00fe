"""What LDLQ asks of a number format: the size of its blocks, its row scales, and a block's nearest codes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.formats.base import GROUP, AnyFormat, GroupFormat
from quant.formats.matrix import Matrix
from quant.solvers.hessian import Blocking


@dataclass(frozen=True)
class Problem:
    """One matrix to round. The error of an entry costs about its row's importance times its column's."""

    weights: Tensor
    """[m, n]"""
    spread: Tensor
    """The size of each row's weights, [m]."""
    row_order: Tensor
    """The rows in the order in which they are rounded, [m]."""
    row_importance: Tensor
    """In that order, for errors in units of the row's spread."""
    column_importance: Tensor
    """In the order of the blocking."""
    gain: float
    """The variance that feedback adds to a target for each unit of squared error."""


class Rounder[F: AnyFormat](ABC):
    """Rounds one matrix, a few blocks at a time, in the order that LDLQ chooses."""

    rows_per_code = 1
    """How many adjacent rows share codes, and so stay together when rows are ordered."""

    def __init__(self, number_format: F, problem: Problem) -> None:
        self.format = number_format
        self.problem = problem
        self.scales = self.choose_scales()

    @staticmethod
    @abstractmethod
    def blocking(number_format: F) -> Blocking: ...

    @staticmethod
    def spread(number_format: F, weights: Tensor) -> Tensor:
        return weights.square().mean(1).sqrt()

    @abstractmethod
    def choose_scales(self) -> Tensor:
        """The unit of each row's values, [m]."""

    @abstractmethod
    def round(self, values: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
        """The stored values nearest to values [k, 16, width], both in units of the scales.

        Rows [k, 16] count in the problem's row order, and blocks [k, 1] along a row.
        """

    @abstractmethod
    def matrix(self, values: Tensor) -> Matrix:
        """The result, given all that `round` returned."""


def widened_scales(spread: Tensor, step: float, added_variance: float) -> Tensor:
    """Scales for targets to which feedback adds a share of their own variance, rounded as they will be stored."""
    widening = (1 - min(added_variance, 0.4)) ** -0.5
    return (spread * step * widening).bfloat16().float()


class GroupRounder(Rounder[GroupFormat]):
    """For formats that code each group of eight alone."""

    @staticmethod
    def blocking(number_format: GroupFormat) -> Blocking:
        return Blocking(GROUP)

    def choose_scales(self) -> Tensor:
        return widened_scales(self.problem.spread, self.format.step, self.problem.gain * self.format.error)

    def matrix(self, values: Tensor) -> Matrix:
        values = values[torch.argsort(self.problem.row_order)]
        return Matrix.pack(self.format, values.cpu().numpy(), self.scales.cpu().numpy())
