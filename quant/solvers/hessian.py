"""The block LDL factors of a Hessian, which say how LDLQ feeds errors forward."""

from dataclasses import dataclass

import torch
from torch import Tensor

PADDING = -1
_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Blocking:
    """Which columns are rounded together."""

    width: int
    step: tuple[int, ...] = ()
    """Where a block's columns are not adjacent: the columns of one step, block after block. PADDING fills up a
    narrower block, with a column of zeros that has no bearing on any other."""

    def columns(self, count: int) -> Tensor:
        """`step` repeated over so many columns."""
        step = torch.tensor(self.step)
        starts = torch.arange(0, count, max(self.step) + 1)
        return torch.where(step == PADDING, PADDING, starts[:, None] + step).flatten()

    def arrange(self, weights: Tensor) -> Tensor:
        """Weights [m, n] with their columns block after block."""
        if not self.step:
            return weights
        columns = self.columns(weights.shape[1])
        return weights[:, columns].masked_fill_(columns == PADDING, 0)

    def arrange_hessian(self, hessian: Tensor) -> Tensor:
        if not self.step:
            return hessian
        columns = self.columns(len(hessian))
        padding = columns == PADDING
        result = hessian[columns[:, None], columns]
        result[padding] = 0
        result[:, padding] = 0
        result.diagonal()[padding] = 1
        return result


@dataclass(frozen=True)
class BlockLDL:
    """H = (I + U) D (I + U)ᵀ, with D diagonal in blocks and U strictly upper in blocks."""

    feedback: Tensor
    """U"""
    importance: Tensor
    """The diagonal of D."""
    gain: float
    """‖U‖² / n: the variance that feedback adds to a target for each unit of squared error."""


def block_ldl(hessian: Tensor, blocking: Blocking) -> BlockLDL:
    width = blocking.width
    # The Cholesky factor of the reversed matrix, reversed, is R with H = R Rᵀ and R upper.
    upper = torch.linalg.cholesky(blocking.arrange_hessian(hessian).flip(0, 1)).flip(0, 1).contiguous()
    blocks = len(upper) // width
    roots = upper.view(blocks, width, blocks, width).diagonal(0, 0, 2).permute(2, 0, 1).clone()  # D = roots rootsᵀ
    inverses = torch.linalg.solve_triangular(roots, torch.eye(width, dtype=upper.dtype), upper=True)
    for rows in upper.unflatten(1, (blocks, width)).split(_ROWS_AT_ONCE):  # in place: no tensor is larger than this
        rows.copy_((rows.transpose(0, 1) @ inverses).transpose(0, 1))
    upper.diagonal().zero_()
    gain = torch.linalg.vector_norm(upper, dim=1).square().sum().item() / len(hessian)
    return BlockLDL(upper.float(), roots.square().sum(2).flatten().float(), gain)


class Hessian:
    """A damped Hessian [n, n] that several matrices share. It is factored once for each blocking."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self._factors: dict[Blocking, BlockLDL] = {}

    def factors(self, blocking: Blocking) -> BlockLDL:
        if blocking not in self._factors:
            self._factors[blocking] = block_ldl(self.matrix, blocking)
        return self._factors[blocking]
