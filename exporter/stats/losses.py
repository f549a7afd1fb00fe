"""What the planner is told of a model's sensitivity. It needs no PyTorch, so that `bench --shape` can plan too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from exporter.models.layout import Form
from quant.formats import TILE_ROWS
from quant.formats.matrix import AnyFormat

type LossModel = Callable[[Form], float]
"""The predicted loss of storing one layer whole, or as plain factors."""

type RowsLoss = Callable[[int, int], float]
"""The loss per unit of squared error, in an embedding's rows from a start to a stop."""

_SHRINKAGE = 0.45  # of the rounding loss for each dimension; the loss is flat from 0.3 to 0.6
_LEAST_SHRINKAGE = 1e-6  # of the mean energy
_THIN_ROUNDING = 0.5  # what rounding A adds for each dropped dimension, in rounding losses of one dimension
_BISECTIONS = 20


def rounding_error(number_format: AnyFormat) -> float:
    """The format's squared error under LDLQ, whose feedback widens what a coarse code must cover."""
    return number_format.error / (1 - number_format.error)


@dataclass(frozen=True)
class LayerLoss:
    """Entry r of each array is for rank r + 1. Rounding costs are per unit of a format's squared error."""

    dropped: NDArray
    rounding_factors: NDArray
    rounding_whole: NDArray

    def __call__(self, form: Form) -> float:
        error = rounding_error(form.format)
        if form.rank is None:
            return error * float(self.rounding_whole[0])
        last = min(form.rank, len(self.dropped)) - 1
        return float(self.dropped[last] + error * self.rounding_factors[last])


def shrinkage[Values: (NDArray, float)](rounding_loss: Values, width: int, mean_energy: float) -> Values:
    """μ of `exporter.compress.compact`, from the loss of rounding the whole matrices."""
    return _SHRINKAGE * rounding_loss / width + _LEAST_SHRINKAGE * mean_energy + 1e-30


@dataclass(frozen=True)
class Spectrum:
    """The whitened directions on the narrow side of one layer or of a stacked group, weakest first."""

    energies: NDArray
    """σ²: the loss of dropping each."""
    variances: NDArray
    """The squared length of each before whitening, relative to the Hessian's typical eigenvalue."""

    def compact_losses(self, ranks: Sequence[int], rounding_losses: Sequence[float]) -> NDArray:
        """[ranks, rounding losses], where each of the latter is that of the whole matrices in some formats.

        Compact factors drop a subspace N of d = n - r directions. With the whole matrices' rounding loss R they lose

            tr(Nᵀ M N (Nᵀ H⁻¹ N)⁻¹) + R (r / n) (det(Nᵀ H⁻¹ N) / det(N[rest])²)^(1 / r):

        what is dropped, and the rounding of B against a latent whose basis is skewed. N weights the directions by f
        (see `exporter.compress.compact`), and both terms have expected values that depend on the spectrum alone.
        """
        width = len(self.energies)
        energies = self.energies.astype(float).reshape(-1, TILE_ROWS).mean(1)  # ranks are multiples of a tile
        variances = self.variances.astype(float).reshape(-1, TILE_ROWS).mean(1) + 1e-30
        kept = np.array(ranks)[:, None] / TILE_ROWS
        dropped = len(energies) - kept
        rounding = np.array(rounding_losses)[None]

        threshold = energies[dropped.astype(int) - 1][..., None]
        mu = shrinkage(rounding, width, float(energies.mean()))[..., None]
        weights = 1 / ((energies - threshold).clip(min=0) / mu + 1)
        shares, whitened_volume = _random_subspace(variances * weights**2, dropped)
        _, rest_volume = _random_subspace(variances * weights, dropped)
        skew = np.exp((whitened_volume - 2 * rest_volume + _THIN_ROUNDING * dropped) / kept)
        return TILE_ROWS * shares @ energies + rounding * kept / len(energies) * skew


def _random_subspace(weights: NDArray, count: NDArray) -> tuple[NDArray, NDArray]:
    """For a random X [n, count] with orthonormal columns and the diagonal matrix D of `weights` [..., n]: the share of
    each axis that lies in the span of D^½ X, and log det(Xᵀ D X), both as n grows.

    The shares are w t / (1 + w t), at the t for which they sum to `count`.
    """
    logs = np.log(weights)
    size = weights.shape[-1]
    lower = np.log(count / (size - count)) - logs.max(-1)
    upper = np.log(count / (size - count)) - logs.min(-1)
    for _ in range(_BISECTIONS):
        log_t = (lower + upper) / 2
        shares = 1 / (1 + np.exp(-logs - log_t[..., None]))
        too_many = shares.sum(-1) > count
        lower = np.where(too_many, lower, log_t)
        upper = np.where(too_many, log_t, upper)
    log_det = np.logaddexp(0, logs + log_t[..., None]).sum(-1) - count * (log_t + 1 - np.log(count / size))
    log_det += count + (size - count) * np.log(1 - count / size)  # so that it is 0 for equal weights of 1
    return shares, log_det


@dataclass(frozen=True)
class BlockLosses:
    layers: dict[str, LossModel]
    spectra: dict[str, Spectrum] = field(default_factory=dict)
    """Where compact factors are on offer: by group for its input side, and by layer for its output side."""


@dataclass(frozen=True)
class Losses:
    blocks: list[BlockLosses]
    rows: list[RowsLoss]
    """Of the embedding, and then of an untied head."""
