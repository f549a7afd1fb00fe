"""One block of the original, as a compressed block is to imitate it: its activations and its matrices."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from exporter.compress.cache_projection import Projection, project_cache
from exporter.job.cluster import Tensors
from exporter.job.devices import here
from exporter.job.memory import in_batches
from exporter.models.layout import Layout
from exporter.nn.block import BlockNet
from exporter.stats.backward import NORMED_KEYS
from exporter.stats.moments import gram
from exporter.stats.sensitivity import BlockStatistics
from runtime_cpu.ir.config import Group


@dataclass(frozen=True)
class GroupActivations:
    """The residual at one group, and the outputs of its layers, each [windows, tokens, width]."""

    residual: Tensor
    outputs: Tensors


class TeacherBlock:
    def __init__(self, net: BlockNet, hidden: Tensor) -> None:
        """Runs the block on `hidden`."""
        self.net = net
        self.low_rank_cache = net.block.low_rank_cache
        self.inputs: Tensors = {}
        """By group, before the gain."""
        self.activations: dict[str, GroupActivations] = {}
        self._projections: dict[str, Projection] = {}
        self.output = net(hidden, self._run_group, apply=in_batches)

    def _run_group(self, group: Group, x: Tensor, residual: Tensor) -> list[Tensor]:
        net = self.net
        x = self.inputs[group.name] = self.as_compute_dtype(x)
        transformed = in_batches(net.transforms[group.name], x)
        outputs = {name: in_batches(net.linears[name], transformed) for name in group.layers}
        net.release()
        self.activations[group.name] = GroupActivations(residual, outputs)
        return list(outputs.values())

    def as_compute_dtype(self, x: Tensor) -> Tensor:
        dtype = self.net.dtype
        return x if x.dtype == dtype else in_batches(lambda batch: batch.to(dtype), x)

    def narrow_cache(self, layout: Layout, statistics: BlockStatistics) -> None:
        """Choose the cache's projection, if the layout has one. Layers k and v, and their output Hessians in
        `statistics`, then stand for their projected outputs, except where a norm comes between."""
        attention = self.net.config.mixer
        if self.low_rank_cache or layout.cache == attention.full_cache:
            return
        qkv = attention.groups[0].name
        outputs = self.activations[qkv].outputs
        cached = {"k": in_batches(partial(self.net.normed, "k"), outputs["k"]), "v": outputs["v"]}
        moments = {name: gram(y.flatten(0, 1), statistics.token_weights[qkv]) for name, y in cached.items()}
        hessians = {
            "k": here(statistics.output_hessians[NORMED_KEYS if attention.qk_norm else "k"]),
            "v": here(statistics.output_hessians["v"]),
        }
        self.low_rank_cache, self._projections = project_cache(
            attention, layout.cache, moments, hessians, layout.expansion
        )
        for name, projection in self._projections.items():
            outputs[name] = in_batches(partial(_project, projection), outputs[name])
            statistics.output_hessians[name] = projection.up.T @ hessians[name] @ projection.up

    def projected(self, name: str, rows: Tensor) -> Tensor:
        """The rows of a layer, as it writes into the cache."""
        return self._projections[name].down @ rows if name in self._projections else rows

    def weights(self, group: Group) -> Tensors:
        """The matrices of a group, with its gain folded in."""
        return {name: self.projected(name, self.net.weight(group, name)) for name in group.layers}


def _project(projection: Projection, outputs: Tensor) -> Tensor:
    return functional.linear(outputs.float(), projection.down).to(outputs.dtype)
