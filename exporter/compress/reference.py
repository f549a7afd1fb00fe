"""One block of the original as a compressed block is to imitate it: its stages' activations and its matrices."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from exporter.compress.cache_projection import Projection, project_cache
from exporter.job.cluster import Tensors
from exporter.job.devices import here
from exporter.job.memory import in_batches
from exporter.models.layout import Layout
from exporter.nn.layers import BlockNet
from exporter.stats.moments import gram


@dataclass(frozen=True)
class Seen:
    """The residual at one stage, and what came out of it, each [windows, tokens, width]."""

    residual: Tensor
    outputs: Tensors


class Reference:
    def __init__(self, net: BlockNet, hidden: Tensor) -> None:
        """Runs the block on `hidden`."""
        self.net, self.low_rank_cache = net, net.block.low_rank_cache
        self.seen: dict[str, Seen] = {}
        self.sources: Tensors = {}
        self._projections: dict[str, Projection] = {}
        self.output = net(hidden, self._stage, each=in_batches)

    def _stage(self, inlet: str, source: Tensor, residual: Tensor) -> list[Tensor]:
        net = self.net
        source = source if source.dtype == net.dtype else in_batches(lambda x: x.to(net.dtype), source)
        gained = in_batches(net.transforms[inlet], source)
        outputs = {name: in_batches(net.linears[name], gained) for name in net.config.readers[inlet]}
        for matrix in net.matrices():
            matrix.release()
        self.sources[inlet], self.seen[inlet] = source, Seen(residual, outputs)
        return list(outputs.values())

    def narrow_cache(self, layout: Layout, found: Tensors) -> None:
        """Choose the cache's projection, if the layout has one. Layers k and v, and their G in `found`, then stand
        for their projected outputs, except where a norm comes between."""
        config, outputs = self.net.config, self.seen["attention"].outputs
        if self.low_rank_cache or layout.cache == config.full_cache:
            return
        cached = {"k": in_batches(partial(self.net.normed, "k"), outputs["k"]), "v": outputs["v"]}
        moments = {name: gram(values.flatten(0, 1), found["attention"]) for name, values in cached.items()}
        weightings = {"k": here(found["keys" if config.head_norms else "k"]), "v": here(found["v"])}
        self.low_rank_cache, self._projections = project_cache(
            config, layout.cache, moments, weightings, layout.expansion
        )
        for name, projection in self._projections.items():
            narrow = partial(functional.linear, weight=projection.down)
            outputs[name] = in_batches(lambda y, narrow=narrow: narrow(y.float()).to(y.dtype), outputs[name])
            found[name] = projection.up.T @ weightings[name] @ projection.up

    def projected(self, name: str, rows: Tensor) -> Tensor:
        return self._projections[name].down @ rows if name in self._projections else rows

    def weights(self, inlet: str) -> Tensors:
        """The matrices that read an inlet, with its gain folded in."""
        gain, linears = self.net.transforms[inlet].value(), self.net.linears
        return {name: self.projected(name, linears[name].dense()) * gain for name in self.net.config.readers[inlet]}
