"""SVD-LLM's truncation-aware whitening, with optional weights on the outputs.

With H = S Sᵀ and G = A Aᵀ, take Aᵀ W S = U Σ Vᵀ. The factors W_u = A⁻ᵀ U Σ^½ and W_v = Σ^½ Vᵀ S⁻¹, cut to rank r,
minimize tr(G E H Eᵀ) for E = W - W_u W_v, and that loss is the sum of the dropped σ².
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.solvers.products import linear, times


@dataclass(frozen=True)
class Factors:
    """W = up @ down, with components in falling order of `energies`, their σ²."""

    up: Tensor
    down: Tensor
    energies: Tensor


def whitened_svd(weight: Tensor, inputs: Tensor, outputs: Tensor, rank: int | None = None) -> Factors:
    """Factor weight [m, n] under positive definite H = `inputs` and G = `outputs`. Any of them may be complex."""
    if weight.shape[-2] > weight.shape[-1]:  # decompose on the smaller side
        flipped = whitened_svd(weight.mH, outputs, inputs, rank)
        return Factors(flipped.down.mH, flipped.up.mH, flipped.energies)
    lower = torch.linalg.cholesky(outputs)
    weighted = linear(weight.to(lower.dtype).mT, lower.mH).mT
    energies, basis = torch.linalg.eigh(linear(linear(weighted, inputs.conj()), weighted.conj()))
    energies = energies.flip(-1).clamp(min=0)
    basis = basis.flip(-1)[..., :rank]
    # The floor only shares a component's size between the two factors; it does not change their product.
    roots = (energies[..., :rank] + 1e-6 * energies.mean(-1, keepdim=True) + 1e-30) ** 0.25
    up = torch.linalg.solve_triangular(lower.mH, basis * roots[..., None, :], upper=True)
    down = times((basis / roots[..., None, :]).mH, weighted)
    return Factors(up, down, energies)


def output_weighted_gram(weight: Tensor, outputs: Tensor) -> Tensor:
    """M = Wᵀ G W. Those of layers that share an input add up."""
    return times(weight.T, times(outputs, weight))


def whitened_directions(gram: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The σ² of the same SVD from M = `gram`, smallest first, and the directions of the input S V as columns."""
    lower = torch.linalg.cholesky(inputs)
    energies, basis = torch.linalg.eigh(times(lower.T, times(gram, lower)))
    return energies.clamp(min=0), times(lower, basis)
