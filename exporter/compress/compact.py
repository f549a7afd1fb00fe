"""Compact factors: W ≈ B · [I | A] · P on the input side, or the mirror of that on the output side.

Z = [I | A] · P drops the d-dimensional subspace N = Pᵀ [-A; I] of the input. The SVD would drop the d weakest whitened
directions, but that gives A large entries: the latent Z x is then skewed, and rounding B against it costs far more than
what the SVD saves. A = 0 has no skew, and only prunes columns. The best choice lies between the two:

    N = K[:, rest] K[rest, rest]⁻¹,  K = U diag(f) Uᵀ,  fᵢ = 1 / (max(σᵢ² - σ_d², 0) + μ)

with the whitened directions U, and `rest` from pivoted Cholesky on K. μ follows the format's rounding loss, so float
factors get the SVD itself. A is rounded first, and B is then solved again for it.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from exporter.job.devices import array, halves, precise, tensor
from exporter.stats.losses import shrinkage
from exporter.stats.moments import balancing_gain, scale_hessian
from exporter.stats.svd import whitened_directions
from quant.formats.matrix import AnyFormat, Matrix
from quant.solvers.ldlq import damp, quantize
from quant.solvers.products import times
from runtime_cpu.ir.decoder import ThinFactor

_LATENT_DAMPING = 1e-6
_THIN_DAMPING = 0.1
_GAIN_EXPONENTS = 0.25, 0.25  # with no rotation, z's outliers cost as much as uneven columns do


@dataclass(frozen=True)
class Latent:
    """z = x[pivots] + A x[rest], where `thin` is A. On the output side, x stands for the gradient."""

    pivots: Tensor
    rest: Tensor
    thin: Tensor

    @classmethod
    def of(cls, factor: ThinFactor, on_input: bool) -> Self:
        thin = tensor(factor.matrix.dense())
        if factor.gain is not None:
            thin = thin * tensor(factor.gain)
        return cls(torch.tensor(factor.pivots).long(), torch.tensor(factor.rest).long(), thin if on_input else thin.T)

    def of_rows(self, rows: Tensor) -> Tensor:
        """rows · Zᵀ"""
        return rows[:, self.pivots] + times(rows[:, self.rest], self.thin.T)

    def hessian(self, hessian: Tensor) -> Tensor:
        """Z H Zᵀ"""
        return self.of_rows(self.of_rows(hessian).T)

    def regression(self, hessian: Tensor) -> Tensor:
        """The matrix [d, r] that best predicts x[rest] from z."""
        factor = torch.linalg.cholesky(damp(precise(self.hessian(hessian)), _LATENT_DAMPING))
        return torch.cholesky_solve(precise(self.of_rows(hessian[self.rest]).T), factor).T.float()

    def null_space(self) -> Tensor:
        """N [n, d], for which Z N = 0."""
        basis = torch.empty(len(self.pivots) + len(self.rest), len(self.rest))
        basis[self.pivots] = -self.thin
        basis[self.rest] = torch.eye(len(self.rest))
        return basis

    def second_factor(self, weight: Tensor, regression: Tensor) -> Tensor:
        """B, by least squares. W x = W[:, pivots] z + W N x[rest], and z predicts what it can of x[rest]."""
        return weight[:, self.pivots] + times(times(weight, self.null_space()), regression)


def choose_latent(gram: Tensor, hessian: Tensor, column_norms: Tensor, rank: int, rounding_loss: float) -> Latent:
    """From M = Wᵀ G W, the damped H, the lengths of W's columns, and the loss of rounding W whole."""
    width = len(hessian)
    energies, directions = whitened_directions(gram, hessian)
    threshold = energies[width - rank - 1]
    mu = shrinkage(rounding_loss, width, energies.mean().item())
    weights = 1 / ((precise(energies) - threshold).clamp(min=0) / mu + 1)

    # Pivots are compared in coordinates in which W's columns are equally long.
    lengths = precise(column_norms / (column_norms.mean() + 1e-30)).clamp(min=1e-2)
    root = directions * lengths[:, None] * weights.sqrt()
    kernel = root @ root.T
    rest = _pivoted_cholesky(kernel, width - rank).sort().values
    pivots = torch.ones(width, dtype=torch.bool).index_fill_(0, rest, False).nonzero()[:, 0]
    thin = -torch.linalg.solve(damp(kernel[rest][:, rest], 1e-12), kernel[rest][:, pivots]).T
    return Latent(pivots, rest, (thin / lengths[pivots, None] * lengths[rest]).float())


def _pivoted_cholesky(kernel: Tensor, count: int) -> Tensor:
    """The indices of a principal submatrix of large determinant, chosen greedily."""
    unexplained = kernel.diagonal().clone()
    floor = 1e-12 * unexplained.mean() + 1e-30
    rows = kernel.new_empty(count, len(kernel))
    chosen = torch.empty(count, dtype=torch.long)
    for step in range(count):
        chosen[step] = index = unexplained.argmax()
        rows[step] = (kernel[index] - rows[:step, index] @ rows[:step]) / unexplained[index].clamp(min=floor).sqrt()
        unexplained -= rows[step].square()
        unexplained[index] = -torch.inf
    return chosen


def _thin_hessians(latent: Latent, gram: Tensor, hessian: Tensor) -> tuple[Tensor, Tensor]:
    """An error in A matters only as far as z does not predict x[rest], since B will make up for the remainder. So its
    Hessians are the Schur complement of H on one side, and Bᵀ G B, which is about M[pivots, pivots], on the other."""
    rest_rows = hessian[latent.rest]
    schur = rest_rows[:, latent.rest] - latent.of_rows(rest_rows) @ latent.regression(hessian).T
    return schur, gram[latent.pivots][:, latent.pivots]


def round_input_thin(latent: Latent, gram: Tensor, hessian: Tensor, number_format: AnyFormat) -> ThinFactor:
    schur, of_pivots = _thin_hessians(latent, gram, hessian)
    matrix = quantize(latent.thin, number_format, damp(schur, _THIN_DAMPING), of_pivots, _THIN_DAMPING)
    return ThinFactor(matrix, array(latent.rest.int()))


def round_output_thin(
    latent: Latent, gram: Tensor, hessian: Tensor, number_format: AnyFormat, output_means: Tensor | float
) -> ThinFactor:
    """Outputs are not rotated, and a few are far larger than the others. A gain evens out both z and A's columns."""
    thin = latent.thin.T
    rest = array(latent.rest.int())
    if number_format.is_float:
        return ThinFactor(Matrix.from_floats(array(thin)), rest)
    schur, of_pivots = _thin_hessians(latent, gram, hessian)
    mean_squares = (gram.diagonal() + output_means**2)[latent.pivots]
    gain = balancing_gain(mean_squares, thin.square().sum(0), _GAIN_EXPONENTS)
    input_hessian = damp(scale_hessian(of_pivots, gain), _THIN_DAMPING)
    return ThinFactor(quantize(thin / gain, number_format, input_hessian, schur, _THIN_DAMPING), rest, halves(gain))
