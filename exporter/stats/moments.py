"""Weighted second moments of activations and gradients, averaged over the processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.job import cluster
from exporter.job.devices import here, precise

INPUT_DAMPING = OUTPUT_DAMPING = 0.1
"""Well above the customary 1%: small eigenvalues of sampled moments do not carry over to other text."""
_CHUNK = 2048  # tokens
_STRIP = 384  # rows of a Gram matrix


def _chunks(*inputs: Tensor) -> Iterator[Iterator[Tensor]]:
    return (map(here, parts) for parts in zip(*(values.split(_CHUNK) for values in inputs), strict=True))


def evenly(x: Tensor) -> Tensor:
    """Equal weights for the tokens of x."""
    return torch.full([len(x)], 1 / len(x))


def gram(x: Tensor, weights: Tensor, centre: Tensor | float = 0.0) -> Tensor:
    """Σₜ wₜ (xₜ - centre)(xₜ - centre)ᵀ for x [tokens, n], in float32."""
    total = torch.zeros(x.shape[1], x.shape[1])
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    # Rounding the inputs keeps the result positive; rounding the sums, as a bfloat16 product does, would not.
    matmul.fp32_precision = "bf16" if x.dtype == torch.bfloat16 else before
    try:
        for rows, row_weights in _chunks(x, weights):
            rows = (rows.float() - centre).mul_(row_weights.sqrt()[:, None])
            for start in range(0, x.shape[1], _STRIP):  # only the upper triangle
                total[start : start + _STRIP, start:] += rows[:, start : start + _STRIP].T @ rows[:, start:]
    finally:
        matmul.fp32_precision = before
    return cluster.mean(total.triu_().add_(total.triu(1).T))


def cross(y: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Σₜ wₜ yₜ xₜᵀ, in float32."""
    total = torch.zeros(y.shape[1], x.shape[1])
    for left, right, row_weights in _chunks(y, x, weights):
        total += (left * row_weights[:, None].to(left.dtype)).to(x.dtype).T @ right
    return cluster.mean(total)


def average(x: Tensor, weights: Tensor, of: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
    """Σₜ wₜ of(xₜ), in float32."""
    return cluster.mean(torch.stack([w @ of(rows.float()) for rows, w in _chunks(x, weights)]).sum(0))


def squared_norms(x: Tensor) -> Tensor:
    """‖xₜ‖² for each token."""
    return torch.cat([torch.linalg.vector_norm(rows.float(), dim=1).square() for (rows,) in _chunks(x)])


@dataclass(frozen=True)
class Moments:
    """Of a layer's input, under token weights that sum to 1."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, x: Tensor, weights: Tensor) -> Moments:
        mean = average(x, weights)
        return cls(mean, gram(x, weights, mean))

    @property
    def mean_squares(self) -> Tensor:
        """E xⱼ² for each channel."""
        return self.covariance.diagonal() + self.mean.square()


def scale_hessian(hessian: Tensor, gain: Tensor) -> Tensor:
    """In place: from the second moment of x to that of gain ⊙ x."""
    return hessian.mul_(gain).mul_(gain[:, None])


def _floored_log(values: Tensor) -> Tensor:
    floor = 1e-4 * values[values > 0].median().nan_to_num(1).item()
    return precise(values).clamp(min=floor).log()


def balancing_gain(mean_squares: Tensor, column_norms: Tensor, exponents: tuple[float, float] = (0.1, 0.4)) -> Tensor:
    """Gains s for which rounding both W / s and s ⊙ x hurts least.

    LDLQ wants the columns' squared norms even, and int8 activations want the input's mean squares even.
    The exponents, of the mean squares and of the norms, default to a measured compromise for rotated inputs.
    """
    logs = exponents[1] * _floored_log(column_norms) - exponents[0] * _floored_log(mean_squares)
    return (logs - logs.mean()).clamp(-5, 5).exp().half().float()
