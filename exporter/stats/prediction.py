"""Measure what the planner needs to predict the loss of each way of storing a matrix."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from exporter.job.cluster import Tensors
from exporter.job.devices import here, precise
from exporter.nn.block import BlockNet
from exporter.stats.moments import INPUT_DAMPING, OUTPUT_DAMPING, Moments, balancing_gain, scale_hessian
from exporter.stats.svd import output_weighted_gram, whitened_directions, whitened_svd
from quant.solvers.ldlq import damp
from quant.solvers.products import times
from runtime_cpu.ir.config import Group


def typical_eigenvalue(hessian: Tensor) -> float:
    """The geometric mean. LDLQ makes rounding errors cost this much, rather than the arithmetic mean."""
    return (2 * torch.linalg.cholesky(hessian).diagonal().log().mean()).exp().item()


def column_importance(weights: Tensors, output_hessians: Tensors) -> Tensor:
    """How much the layers that share an input depend on each of its channels."""
    by_layer = [here(output_hessians[name].diagonal()) @ weight.square() for name, weight in weights.items()]
    return torch.stack(by_layer).sum(0)


def prediction_jobs(
    net: BlockNet, group: Group, moments: Moments, output_hessians: Tensors
) -> dict[str, Callable[[], Tensors]]:
    """By layer or group, the work that gives the rows of a `LayerLoss` as losses/NAME, and of a `Spectrum` as
    spectra/NAME."""
    importance = column_importance({name: net.weight(group, name) for name in group.layers}, output_hessians)
    gain = balancing_gain(moments.mean_squares, importance)
    input_hessian = damp(scale_hessian(moments.covariance, gain), INPUT_DAMPING)
    input_eigenvalue = cache(partial(typical_eigenvalue, input_hessian))
    shapes = net.config.shapes()
    stacked_rows = sum(shapes[name][0] for name in group.layers)

    def predict_layer(name: str) -> Tensors:
        weight = net.weight(group, name) / gain
        output_hessian = damp(output_hessians[name], OUTPUT_DAMPING)
        output_eigenvalue = typical_eigenvalue(output_hessian)
        factors = whitened_svd(weight, input_hessian, output_hessian)
        energies = precise(factors.energies)
        dropped = (energies.sum() - energies.cumsum(0)).clamp(min=0)

        # Between plain factors, both Hessians are diag(σ), whose typical eigenvalue depends on the rank.
        logs = (energies + 1e-7 * energies[0] + 1e-30).log()
        latent_eigenvalue = (logs.cumsum(0) / torch.arange(1, len(energies) + 1) / 2).exp()
        sizes = output_eigenvalue * factors.up.square().sum(0) + input_eigenvalue() * factors.down.square().sum(1)
        rounding_factors = latent_eigenvalue * sizes.cumsum(0)
        rounding_whole = weight.square().sum().item() * input_eigenvalue() * output_eigenvalue
        results = {
            f"losses/{name}": torch.stack([dropped, rounding_factors, torch.full_like(energies, rounding_whole)])
        }

        rows, columns = weight.shape
        if rows < columns:  # G W_u holds the whitened directions of the output side, each times a scale
            directions = times(output_hessian, factors.up)
            variances = directions.square().sum(0) / (directions * factors.up).sum(0)
            results[f"spectra/{name}"] = torch.stack([factors.energies, variances / output_eigenvalue]).flip(1)
        return results

    def predict_group() -> Tensors:
        gram = torch.zeros_like(input_hessian)
        for name in group.layers:
            gram += output_weighted_gram(net.weight(group, name) / gain, damp(output_hessians[name], OUTPUT_DAMPING))
        energies, directions = whitened_directions(gram, input_hessian)
        return {f"spectra/{group.name}": torch.stack([energies, directions.square().sum(0) / input_eigenvalue()])}

    jobs = {name: partial(predict_layer, name) for name in group.layers}
    if stacked_rows >= len(gain):
        return {**jobs, group.name: predict_group}
    return {**jobs}
