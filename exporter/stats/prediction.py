"""Predict what each way of storing a matrix costs in loss, for the planner to weigh against its bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from exporter.job.cluster import Tensors
from exporter.job.devices import here, precise
from exporter.models.layout import Form
from exporter.nn.block import BlockNet
from exporter.stats.moments import INPUT_DAMPING, OUTPUT_DAMPING, Moments, balancing_gain, scale_hessian
from exporter.stats.svd import whitened_svd
from quant.solvers.ldlq import damp
from runtime_cpu.ir.config import Group


def typical_eigenvalue(hessian: Tensor) -> float:
    """The geometric mean. LDLQ makes rounding errors cost this much, rather than the arithmetic mean."""
    return (2 * torch.linalg.cholesky(hessian).diagonal().log().mean()).exp().item()


@dataclass(frozen=True)
class LayerLoss:
    """Entry r of each list is for rank r + 1. Rounding costs are per unit of a format's squared error."""

    dropped: list[float]
    rounding_factors: list[float]
    rounding_whole: list[float]

    def __call__(self, form: Form) -> float:
        error = form.format.error / (1 - form.format.error)  # feedback widens what a coarse grid must cover
        if form.rank is None:
            return error * self.rounding_whole[0]
        last = min(form.rank, len(self.dropped)) - 1
        return self.dropped[last] + error * self.rounding_factors[last]


def column_importance(weights: Tensors, output_hessians: Tensors) -> Tensor:
    """How much the layers that share an input depend on each of its channels."""
    by_layer = [here(output_hessians[name].diagonal()) @ weight.square() for name, weight in weights.items()]
    return torch.stack(by_layer).sum(0)


def prediction_jobs(
    net: BlockNet, group: Group, moments: Moments, output_hessians: Tensors
) -> dict[str, Callable[[], Tensors]]:
    """For each layer of the group, the work that gives the rows of its `LayerLoss`."""

    def weight_of(name: str) -> Tensor:
        return net.linears[name].dense() * net.transforms[group.name].value()

    importance = column_importance({name: weight_of(name) for name in group.layers}, output_hessians)
    gain = balancing_gain(moments.mean_squares, importance)
    input_hessian = damp(scale_hessian(moments.covariance, gain), INPUT_DAMPING)
    input_eigenvalue = cache(partial(typical_eigenvalue, input_hessian))

    def predict(name: str) -> Tensors:
        weight = weight_of(name) / gain
        output_hessian = damp(output_hessians[name], OUTPUT_DAMPING)
        output_eigenvalue = typical_eigenvalue(output_hessian)
        factors = whitened_svd(weight, input_hessian, output_hessian)
        energies = precise(factors.energies)
        dropped = energies.sum() - energies.cumsum(0)

        # Between the factors, both Hessians are diag(σ), whose typical eigenvalue depends on the rank.
        logs = (energies + 1e-7 * energies[0] + 1e-30).log()
        latent_eigenvalue = (logs.cumsum(0) / torch.arange(1, len(energies) + 1) / 2).exp()
        sizes = output_eigenvalue * factors.up.square().sum(0) + input_eigenvalue() * factors.down.square().sum(1)
        rounding_factors = latent_eigenvalue * sizes.cumsum(0)
        rounding_whole = weight.square().sum().item() * input_eigenvalue() * output_eigenvalue
        return {name: torch.stack([dropped, rounding_factors, torch.full_like(energies, rounding_whole)])}

    return {name: partial(predict, name) for name in group.layers}
