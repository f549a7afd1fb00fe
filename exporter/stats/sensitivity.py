"""Measure how much the model's predictions depend on each layer's outputs.

An error E in a weight matrix costs about ½ tr(G E H Eᵀ) nats a token, where H is the covariance of the inputs and G
that of the gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from exporter.allocate.planning import LossModel
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.workspace import Workspace
from exporter.stats.backward import Trace, backward_pass
from exporter.stats.moments import Moments, energies, gram
from exporter.stats.prediction import Measured, prediction_jobs
from runtime_cpu.ir.decoder import Decoder

_USUAL_SIZES = 4  # times the median


@dataclass(frozen=True)
class TableSensitivity:
    """An error e in token t's row costs about ½ shares[t] × eᵀ M e, where M is the sum of those that apply."""

    shares: Tensor
    as_embedding: Tensor
    as_head: Tensor


@dataclass(frozen=True)
class Sensitivity:
    decoder: Decoder
    work: Workspace
    table: TableSensitivity

    def block(self, index: int) -> Tensors:
        """G for each linear layer, and for each inlet the weights of the tokens, which sum to 1. On the CPU."""
        return self.work.load(index)

    def losses(self) -> list[dict[str, LossModel]]:
        names = self.decoder.config.shapes(self.decoder.config.full_cache)
        blocks = map(self.block, range(len(self.decoder.blocks)))
        return [{name: Measured(*found[f"{name}.losses"].tolist()) for name in names} for found in blocks]


def measure(decoder: Decoder, windows: Tensor, work: Workspace, seed: int, predict: bool = True) -> Sensitivity:
    """Without `predict`, there are no `losses`."""
    tables = backward_pass(decoder, windows, work, seed, partial(_summarize, predict=predict))
    return Sensitivity(decoder, work, TableSensitivity(**tables))


def _summarize(trace: Trace, predict: bool) -> Tensors:
    found, jobs, config = Tensors(), dict[str, Callable[[], Tensors]](), trace.net.config
    for inlet, names in config.readers.items():
        source = trace.inputs.pop(inlet)
        sizes = energies(source)
        found[inlet] = weights = _token_weights([trace.gradients[name] for name in names], sizes, trace.windows)
        for name in (*names, *["keys"] * ("k" in names and config.head_norms)):
            found[name] = _weighting(trace.gradients.pop(name), sizes / (weights @ sizes + 1e-30))
        if predict:
            jobs |= prediction_jobs(trace.net, inlet, Moments.of(source, weights), found)
    costs = [rows * columns for name, (rows, columns) in config.shapes(config.full_cache).items() if name in jobs]
    for result in cluster.share(list(jobs.values()), costs):
        found |= result
    return found


def _weighting(gradient: Tensor, input_sizes: Tensor) -> Tensor:
    """G, scaled so that tr G × tr H is the mean of ‖g‖² ‖x‖². Its shape comes from the gradients' directions alone,
    because their sizes have so heavy a tail that a few tokens would decide it."""
    sizes = energies(gradient)
    weights = input_sizes / (sizes + 0.01 * sizes.median() + 1e-30)
    return gram(gradient, weights * ((input_sizes @ sizes) / (len(sizes) * weights @ sizes + 1e-30)))


def _token_weights(gradients: list[Tensor], input_sizes: Tensor, windows: int) -> Tensor:
    """Half by squared gradient, and half evenly, since a confident prediction has no gradient but can still break.

    Both halves tame the few tokens whose activations are huge, and matter only relative to their size.
    """
    even = (_USUAL_SIZES * input_sizes.median() / input_sizes).nan_to_num(1).clamp(1e-12, 1)
    total = len(gradients) * even / even.sum()
    for gradient in gradients:
        sizes = (energies(gradient) + 1e-30).view(windows, -1)
        sizes = sizes.sqrt() * sizes.mean(0).sqrt()  # blended with its position's, for less noise
        total += sizes.flatten() / sizes.sum()
    return total / total.sum()
