"""One backward pass on tokens drawn from the model itself, which gives its Fisher information.

Blocks are visited one at a time, and what must outlast a block waits on disk.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import fast_dtype, here, seeded
from exporter.job.memory import batches, in_batches, room
from exporter.job.workspace import Workspace
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.layers import BlockNet, normalize
from exporter.nn.sampling import draw
from exporter.stats.moments import evenly, gram
from runtime_cpu.ir.decoder import Decoder


@dataclass(frozen=True)
class Trace:
    """What passed through one block, each [tokens, width]."""

    net: BlockNet
    windows: int
    inputs: Tensors
    """By inlet."""
    gradients: Tensors
    """At each linear layer's output, and as `keys` at the keys after their norm."""
    output: Tensor


def backward_pass(
    decoder: Decoder, windows: Tensor, work: Workspace, seed: int, keep: Callable[[Trace], Tensors]
) -> Tensors:
    """Saves `keep` of block i under the name i. Returns each token's mean probability, and the tables' Hessians."""

    def run() -> Tensors:
        dtype, count, inputs = fast_dtype(), len(decoder.blocks), work / "inputs"
        hidden = in_batches(EmbeddingNet(decoder, dtype).embed, windows)
        for index in inputs.steps("Running the original", count, {"hidden": hidden}):
            inputs.save(index, {"hidden": hidden})
            in_batches(BlockNet(decoder, index, dtype), hidden, out=hidden)
        inputs.save(count, {"hidden": hidden})
        found = inputs.once(
            "head", lambda: _at_head(EmbeddingNet(decoder, dtype), hidden, seeded(seed + cluster.rank()))
        )
        gradient = hidden.copy_(found.pop("gradient"))
        for step in work.steps("Measuring sensitivity", count, {"gradient": gradient}):
            index = count - 1 - step
            before, after = (inputs.load(at)["hidden"] for at in (index, index + 1))
            work.save(index, keep(_through(BlockNet(decoder, index, dtype), before, after, gradient)))
        slopes, gain = gradient.flatten(0, 1), EmbeddingNet(decoder, dtype).embedding_transform.value()
        return {**found, "as_embedding": gram(slopes, evenly(slopes)) * gain * gain[:, None]}

    found = work.once("tables", run)
    (work / "inputs").discard()
    return {name: here(values) for name, values in found.items()}


def _at_head(ends: EmbeddingNet, hidden: Tensor, generator: torch.Generator) -> Tensors:
    gradient, shares = room(hidden.shape, hidden.dtype), torch.zeros(ends.decoder.config.vocab)
    for rows, slopes in zip(hidden.flatten(0, 1).split(256), gradient.flatten(0, 1).split(256), strict=True):
        rows = here(rows).detach().requires_grad_()
        logits = ends.logits(ends.features(rows))
        chances = logits.detach().softmax(-1)
        shares += chances.new_ones(len(rows)) @ chances
        drawn = draw(chances, generator)
        chances[torch.arange(len(rows)), drawn] -= 1
        slopes.copy_(torch.autograd.grad(logits, rows, chances)[0])
    read = in_batches(lambda batch: ends.head_transform(normalize(batch, ends.decoder.config)), hidden).flatten(0, 1)
    return {"gradient": gradient, "shares": cluster.mean(shares / shares.sum()), "as_head": gram(read, evenly(read))}


def _through(net: BlockNet, hidden: Tensor, output: Tensor, gradient: Tensor) -> Trace:
    """Carries `gradient` from the block's output to its input, in place."""
    inputs: Tensors = {}
    gradients: Tensors = {}
    watched: Tensors = {}

    def note(store: Tensors, name: str, values: Tensor) -> None:
        if name not in store:
            store[name] = room((len(hidden), *values.shape[1:]), net.dtype)
        store[name][rows] = values.detach()

    def stage(inlet: str, source: Tensor, residual: Tensor) -> list[Tensor]:
        note(inputs, inlet, source)
        results = net.stage(inlet, source, residual)
        watched.update(zip(net.config.readers[inlet], results, strict=True))
        return results

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if net.config.head_norms:
            watched["keys"] = keys
        return net.attend(queries, keys, values)

    for rows, (batch, from_above) in batches(hidden, gradient):
        batch = batch.detach().requires_grad_()
        result = net(batch, stage, attend)
        gradient[rows], *slopes = torch.autograd.grad(result, [batch, *watched.values()], from_above)
        for name, slope in zip(watched, slopes, strict=True):
            note(gradients, name, slope)
    flat = [{name: values.flatten(0, 1) for name, values in store.items()} for store in (inputs, gradients)]
    return Trace(net, len(hidden), flat[0], flat[1], output.flatten(0, 1))
