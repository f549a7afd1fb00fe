"""Factor a decoder by a published method: every layer by itself, on the original's inputs, into float factors."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from exporter.compress.layer_fitting import as_floats, factor
from exporter.compress.methods import Method, definite
from exporter.compress.reference import Reference
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import fast_dtype, halves, here
from exporter.job.memory import in_batches
from exporter.job.stored_blocks import StoredBlocks, pack, unpack
from exporter.job.workspace import Workspace
from exporter.models.layout import Layout
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.layers import BlockNet
from exporter.stats.sensitivity import Sensitivity
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear


def truncate(
    original: Decoder,
    layout: Layout,
    windows: Tensor,
    method: Method,
    work: Workspace,
    importances: Workspace | None = None,
    found: Sensitivity | None = None,
) -> Decoder:
    """`importances` are needed by a method that weights rows, and `found` by a low-rank cache."""
    hidden = in_batches(EmbeddingNet(original, torch.float32).embed, windows)
    blocks = StoredBlocks(work, original.config, len(layout.blocks))
    for index in work.steps("Factoring", len(blocks), {"hidden": hidden}):
        reference = Reference(BlockNet(original, index, fast_dtype()), hidden)
        if found:
            reference.narrow_cache(layout, found.block(index))
        rows = importances.load(index) if importances and method.fisher_rows else {}
        ranks = {name: form.rank for name, form in layout.blocks[index].items()}
        blocks[index] = _truncate_block(reference, ranks, method, rows)
        hidden.copy_(reference.output)
    return replace(original, blocks=blocks)


def _truncate_block(reference: Reference, ranks: dict[str, int | None], method: Method, rows: Tensors) -> Block:
    net, inlets, linears = reference.net, {}, {}

    def job(name: str, weight: Tensor, gain: Tensor, columns: Tensor) -> Tensors:
        if not (rank := ranks[name]):
            return pack(as_floats(weight))
        outputs = torch.eye(len(weight), dtype=columns.dtype)
        if name in rows:  # a projection's rows are blends of the measured ones
            blend = reference.projected(name, here(rows[name]).sqrt().diag())
            outputs = definite(blend.square().sum(1).diag())
        up, down = factor(weight / gain, columns, outputs, rank)
        return pack(as_floats(down * gain, up))

    for inlet, source in reference.sources.items():
        gain = net.transforms[inlet].value()
        gain = torch.where(gain == 0, 1, gain)  # the papers factor the layer alone, after its norm's weight
        x = in_batches(partial(torch.mul, other=gain.to(source.dtype)), source).flatten(0, 1)
        columns, weights = definite(method.inputs(x)), reference.weights(inlet)
        inlets[inlet] = InputTransform(halves(torch.ones_like(gain)))
        jobs = [partial(job, name, weight, gain, columns) for name, weight in weights.items()]
        for name, result in zip(weights, cluster.share(jobs, [w.numel() for w in weights.values()]), strict=True):
            bias = net.linears[name].bias
            linears[name] = Linear((unpack(result),), None if bias is None else halves(reference.projected(name, bias)))
    return Block.from_names(net.block.config, inlets, linears, reference.low_rank_cache, net.block.norms)
