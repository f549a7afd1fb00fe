"""Predict what each way of storing a matrix costs in loss, for the planner to weigh against its bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.factoring import whitened_svd
from exporter.layout import Form
from exporter.moments import INPUT_DAMPING, OUTPUT_DAMPING, Moments, balance
from exporter.network import BlockNet
from exporter.planning import LossModel
from quant.solvers.ldlq import damp
from runtime_cpu.description import READERS


def typical_eigenvalue(hessian: Tensor) -> float:
    """The geometric mean. LDLQ makes rounding errors cost this much, rather than the arithmetic mean."""
    return (2 * torch.linalg.cholesky(hessian).diagonal().log().mean()).exp().item()


@dataclass(frozen=True)
class _Measured:
    """Entry r of each list is for rank r + 1. Rounding costs are per unit of a format's squared error."""

    dropped: list[float]
    rounding_factors: list[float]
    rounding_whole: float

    def __call__(self, form: Form) -> float:
        error = form.format.error / (1 - form.format.error)  # feedback widens what a coarse grid must cover
        if form.rank is None:
            return error * self.rounding_whole
        last = min(form.rank, len(self.dropped)) - 1
        return self.dropped[last] + error * self.rounding_factors[last]


def column_demands(weights: dict[str, Tensor], weightings: dict[str, Tensor]) -> Tensor:
    """How much the layers that share an input depend on each of its channels."""
    return torch.stack([weightings[name].diagonal() @ weight.square() for name, weight in weights.items()]).sum(0)


def predict_linears(net: BlockNet, inlet: str, moments: Moments, weightings: dict[str, Tensor]) -> dict[str, LossModel]:
    weights = {name: net.linears[name].dense() * net.inlets[inlet].value() for name in READERS[inlet]}
    gain = balance(moments.powers, column_demands(weights, weightings))
    inputs = damp(moments.covariance * gain * gain[:, None], INPUT_DAMPING)
    per_input, models = typical_eigenvalue(inputs), {}
    for name, weight in weights.items():
        weight, outputs = weight / gain, damp(weightings[name], OUTPUT_DAMPING)
        per_output = typical_eigenvalue(outputs)
        factors = whitened_svd(weight, inputs, outputs)
        energies = factors.energies.double()
        per_latent = (
            (energies + 1e-7 * energies[0] + 1e-30).log().cumsum(0) / torch.arange(1, len(energies) + 1) / 2
        ).exp()
        sizes = per_output * factors.up.square().sum(0) + per_input * factors.down.square().sum(1)
        models[name] = _Measured(
            (energies.sum() - energies.cumsum(0)).tolist(),
            (per_latent * sizes.cumsum(0)).tolist(),
            weight.square().sum().item() * per_input * per_output,
        )
    return dict(models)
