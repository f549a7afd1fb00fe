"""Predict what each way of storing a matrix costs in loss, for the planner to weigh against its bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from exporter.job.cluster import Tensors
from exporter.job.devices import here, precise
from exporter.models.layout import Form
from exporter.nn.layers import BlockNet
from exporter.stats.moments import INPUT_DAMPING, OUTPUT_DAMPING, Moments, balance
from exporter.stats.svd import whitened_svd
from quant.solvers.ldlq import damp


def typical_eigenvalue(hessian: Tensor) -> float:
    """The geometric mean. LDLQ makes rounding errors cost this much, rather than the arithmetic mean."""
    return (2 * torch.linalg.cholesky(hessian).diagonal().log().mean()).exp().item()


@dataclass(frozen=True)
class Measured:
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


def column_demands(weights: Tensors, weightings: Tensors) -> Tensor:
    """How much the layers that share an input depend on each of its channels."""
    return torch.stack([here(weightings[name].diagonal()) @ weight.square() for name, weight in weights.items()]).sum(0)


def prediction_jobs(
    net: BlockNet, inlet: str, moments: Moments, weightings: Tensors
) -> dict[str, Callable[[], Tensors]]:
    """For each layer that reads the inlet, the work that gives the rows of its `Measured`."""

    def weight(name: str) -> Tensor:
        return net.linears[name].dense() * net.transforms[inlet].value()

    names = net.config.readers[inlet]
    gain = balance(moments.powers, column_demands({name: weight(name) for name in names}, weightings))
    inputs = damp(moments.covariance.mul_(gain).mul_(gain[:, None]), INPUT_DAMPING)
    per_input = cache(partial(typical_eigenvalue, inputs))

    def job(name: str) -> Tensors:
        balanced, outputs = weight(name) / gain, damp(weightings[name], OUTPUT_DAMPING)
        per_output, factors = typical_eigenvalue(outputs), whitened_svd(balanced, inputs, outputs)
        energies = precise(factors.energies)
        logs = (energies + 1e-7 * energies[0] + 1e-30).log()
        per_latent = (logs.cumsum(0) / torch.arange(1, len(energies) + 1) / 2).exp()
        sizes = per_output * factors.up.square().sum(0) + per_input() * factors.down.square().sum(1)
        whole = torch.full_like(energies, balanced.square().sum().item() * per_input() * per_output)
        return {
            f"{name}.losses": torch.stack([energies.sum() - energies.cumsum(0), per_latent * sizes.cumsum(0), whole])
        }

    return {name: partial(job, name) for name in names}
