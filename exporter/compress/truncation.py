"""Factor a decoder by a published method: every layer by itself, on the original's inputs, into float factors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from exporter.compress.layer_fitting import as_floats, factor
from exporter.compress.methods import BlockImportance, Method, definite
from exporter.compress.teacher import TeacherBlock
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import fast_dtype, halves, here
from exporter.job.memory import in_batches
from exporter.job.stages import block_by_block
from exporter.job.stored_blocks import pack, unpack
from exporter.job.workspace import Workspace
from exporter.models.layout import Form, Layout
from exporter.nn.block import BlockNet
from exporter.nn.embedding import embed_windows
from exporter.stats.sensitivity import Statistics
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear


@dataclass(frozen=True)
class Truncation:
    original: Decoder
    windows: Tensor
    method: Method
    importance: Callable[[int], BlockImportance] | None
    """By block, for a method that weights rows."""
    statistics: Statistics | None
    """For a low-rank cache."""

    def to(self, layout: Layout, work: Workspace) -> Decoder:
        hidden = embed_windows(self.original, self.windows)

        def truncate_block(index: int) -> Block:
            teacher = TeacherBlock(BlockNet(self.original, index, fast_dtype()), hidden)
            if self.statistics:
                teacher.narrow_cache(layout, self.statistics.for_block(index))
            fisher = self.importance(index).row_fisher if self.importance and self.method.fisher_rows else {}
            block = _truncate_block(teacher, layout.blocks[index], self.method, fisher)
            hidden.copy_(teacher.output)
            return block

        blocks = block_by_block("Factoring", truncate_block, self.original.config, work, {"hidden": hidden})
        return replace(self.original, blocks=blocks)


def _truncate_block(teacher: TeacherBlock, forms: dict[str, Form], method: Method, row_fisher: Tensors) -> Block:
    net = teacher.net

    def truncate_layer(name: str, weight: Tensor, gain: Tensor, column_weighting: Tensor) -> Tensors:
        rank = forms[name].rank
        if rank is None:
            return pack(as_floats(weight))
        row_weighting = torch.eye(len(weight), dtype=column_weighting.dtype)
        if name in row_fisher:  # the rows that write into a low-rank cache are blends of the measured ones
            blend = teacher.projected(name, here(row_fisher[name]).sqrt().diag())
            row_weighting = definite(blend.square().sum(1).diag())
        up, down = factor(weight / gain, column_weighting, row_weighting, rank)
        return pack(as_floats(down * gain, up))

    transforms = {}
    linears = {}
    for group in net.config.groups:
        gain = net.transforms[group.name].value()
        gain = torch.where(gain == 0, 1, gain)  # the papers factor the layer alone, after its norm's weight
        x = teacher.inputs[group.name]
        x = in_batches(partial(torch.mul, other=gain.to(x.dtype)), x).flatten(0, 1)
        column_weighting = definite(method.column_weighting(x))
        weights = teacher.weights(group)
        jobs = [partial(truncate_layer, name, weight, gain, column_weighting) for name, weight in weights.items()]
        results = cluster.share(jobs, [weight.numel() for weight in weights.values()])
        transforms[group.name] = InputTransform(halves(torch.ones_like(gain)))
        for name, result in zip(weights, results, strict=True):
            bias = net.linears[name].bias
            linears[name] = Linear((unpack(result),), None if bias is None else halves(teacher.projected(name, bias)))
    return net.block.with_weights(transforms, linears, teacher.low_rank_cache)
