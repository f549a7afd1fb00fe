"""Measure how much the model's predictions depend on each layer's outputs.

An error E in a weight matrix costs about ½ tr(G E H Eᵀ) nats a token, where H is the covariance of the inputs and G
that of the gradients: the input and the output Hessian.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Self

from torch import Tensor

from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import array
from exporter.job.workspace import Workspace
from exporter.stats.backward import NORMED_KEYS, EmbeddingStatistics, Trace, backward_pass
from exporter.stats.losses import BlockLosses, LayerLoss, LossModel, Spectrum
from exporter.stats.moments import Moments, gram, squared_norms
from exporter.stats.prediction import prediction_jobs
from runtime_cpu.ir.decoder import Decoder

_USUAL_SIZES = 4  # times the median


@dataclass(frozen=True)
class BlockStatistics:
    token_weights: Tensors = field(default_factory=dict)
    """For each group, how much each calibration token counts. They sum to 1."""
    output_hessians: Tensors = field(default_factory=dict)
    """G for each linear layer, and for NORMED_KEYS."""
    losses: Tensors = field(default_factory=dict)
    """For each linear layer, the rows of its `LayerLoss`."""
    spectra: Tensors = field(default_factory=dict)
    """For each group or layer that may have compact factors, the rows of its `Spectrum`."""

    def block_losses(self) -> BlockLosses:
        layers: dict[str, LossModel] = {name: LayerLoss(*array(rows).copy()) for name, rows in self.losses.items()}
        return BlockLosses(layers, {name: Spectrum(*array(rows).copy()) for name, rows in self.spectra.items()})

    def flatten(self) -> Tensors:
        return {f"{kind}/{name}": values for kind, own in vars(self).items() for name, values in own.items()}

    @classmethod
    def unflatten(cls, tensors: Tensors) -> Self:
        kinds: dict[str, Tensors] = {each.name: {} for each in fields(cls)}
        for key, values in tensors.items():
            kind, _, name = key.partition("/")
            kinds[kind][name] = values
        return cls(**kinds)


@dataclass(frozen=True)
class Statistics:
    block_count: int
    embedding: EmbeddingStatistics
    _work: Workspace

    def for_block(self, index: int) -> BlockStatistics:
        """Mapped from disk, on the CPU."""
        return BlockStatistics.unflatten(self._work.load(index))

    def block_losses(self) -> list[BlockLosses]:
        return [self.for_block(index).block_losses() for index in range(self.block_count)]


def measure(decoder: Decoder, windows: Tensor, work: Workspace, seed: int, predict: bool = True) -> Statistics:
    """Without `predict`, there are no losses for a planner."""
    embedding = backward_pass(decoder, windows, work, seed, partial(_summarize, predict=predict))
    return Statistics(len(decoder.blocks), embedding, work)


def _summarize(trace: Trace, predict: bool) -> Tensors:
    statistics = BlockStatistics()
    jobs: dict[str, Callable[[], Tensors]] = {}
    for group in trace.net.config.groups:
        x = trace.inputs.pop(group.name)
        sizes = squared_norms(x)
        weights = _token_weights([trace.gradients[name] for name in group.layers], sizes, trace.windows)
        statistics.token_weights[group.name] = weights
        names = list(group.layers)
        if "k" in names and NORMED_KEYS in trace.gradients:
            names.append(NORMED_KEYS)
        relative_sizes = sizes / (weights @ sizes + 1e-30)
        for name in names:
            statistics.output_hessians[name] = _output_hessian(trace.gradients.pop(name), relative_sizes)
        if predict:
            jobs |= prediction_jobs(trace.net, group, Moments.of(x, weights), statistics.output_hessians)
    sizes_by_job = {name: rows * columns for name, (rows, columns) in trace.net.config.shapes().items()}
    costs = [sizes_by_job.get(name, trace.net.config.hidden**2) for name in jobs]
    summary = statistics.flatten()
    for predictions in cluster.share(list(jobs.values()), costs):
        summary |= predictions
    return summary


def _output_hessian(gradient: Tensor, input_sizes: Tensor) -> Tensor:
    """G, scaled so that tr G × tr H is the mean of ‖g‖² ‖x‖². Its shape comes from the gradients' directions alone,
    because their sizes have so heavy a tail that a few tokens would decide it."""
    sizes = squared_norms(gradient)
    weights = input_sizes / (sizes + 0.01 * sizes.median() + 1e-30)
    scale = (input_sizes @ sizes) / (len(sizes) * weights @ sizes + 1e-30)
    return gram(gradient, weights * scale)


def _token_weights(gradients: list[Tensor], input_sizes: Tensor, windows: int) -> Tensor:
    """Half by squared gradient, and half evenly, since a confident prediction has no gradient but can still break.

    Both halves tame the few tokens whose activations are huge, and matter only relative to their size.
    """
    even = (_USUAL_SIZES * input_sizes.median() / input_sizes).nan_to_num(1).clamp(1e-12, 1)
    total = len(gradients) * even / even.sum()
    for gradient in gradients:
        sizes = (squared_norms(gradient) + 1e-30).view(windows, -1)
        sizes = sizes.sqrt() * sizes.mean(0).sqrt()  # blended with its position's, for less noise
        total += sizes.flatten() / sizes.sum()
    return total / total.sum()
