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
from exporter.nn.block import BlockNet, normalize
from exporter.nn.embedding import EmbeddingNet, embed_windows
from exporter.nn.sampling import draw
from exporter.stats.moments import evenly, gram
from runtime_cpu.ir.config import Group
from runtime_cpu.ir.decoder import Decoder

NORMED_KEYS = "keys"
"""The name of the keys after their QK norm, beside the names of the layers."""
_ROWS_OF_LOGITS = 256


@dataclass(frozen=True)
class Trace:
    """What passed through one block, each [tokens, width]."""

    net: BlockNet
    windows: int
    inputs: Tensors
    """By group."""
    gradients: Tensors
    """At each linear layer's output, and at NORMED_KEYS."""
    output: Tensor


@dataclass(frozen=True)
class EmbeddingStatistics:
    """An error e in token t's row costs about ½ shares[t] × eᵀ H e, where H is the sum of the Hessians that apply."""

    shares: Tensor
    """Each token's mean probability."""
    embedding_hessian: Tensor
    head_hessian: Tensor


def backward_pass(
    decoder: Decoder, windows: Tensor, work: Workspace, seed: int, summarize: Callable[[Trace], Tensors]
) -> EmbeddingStatistics:
    """Saves the summary of block i's trace in `work`, under the name i."""
    dtype = fast_dtype()
    count = len(decoder.blocks)
    residuals = work / "inputs"

    def forward_and_back() -> Tensors:
        hidden = embed_windows(decoder, windows, dtype)
        for index in residuals.steps("Running the original", count, {"hidden": hidden}):
            residuals.save(index, {"hidden": hidden})
            in_batches(BlockNet(decoder, index, dtype), hidden, out=hidden)
        residuals.save(count, {"hidden": hidden})

        generator = seeded(seed + cluster.rank())
        at_head = residuals.once("head", lambda: _backward_head(EmbeddingNet(decoder, dtype), hidden, generator))
        gradient = hidden.copy_(at_head.pop("gradient"))
        for step in work.steps("Measuring sensitivity", count, {"gradient": gradient}):
            index = count - 1 - step
            before = residuals.load(index)["hidden"]
            after = residuals.load(index + 1)["hidden"]
            work.save(index, summarize(_backward_block(BlockNet(decoder, index, dtype), before, after, gradient)))

        rows = gradient.flatten(0, 1)
        gain = EmbeddingNet(decoder, dtype).embedding_transform.value()
        return {**at_head, "embedding_hessian": gram(rows, evenly(rows)) * gain * gain[:, None]}

    saved = work.once("embedding", forward_and_back)
    residuals.discard()
    return EmbeddingStatistics(**{name: here(values) for name, values in saved.items()})


def _backward_head(embedding: EmbeddingNet, hidden: Tensor, generator: torch.Generator) -> Tensors:
    """The gradient of the cross-entropy against drawn tokens at the last residual, and the head's statistics."""
    config = embedding.decoder.config
    gradient = room(hidden.shape, hidden.dtype)
    shares = torch.zeros(config.vocab)
    row_batches = hidden.flatten(0, 1).split(_ROWS_OF_LOGITS)
    gradient_batches = gradient.flatten(0, 1).split(_ROWS_OF_LOGITS)
    for rows, row_gradients in zip(row_batches, gradient_batches, strict=True):
        rows = here(rows).detach().requires_grad_()
        logits = embedding.logits(embedding.features(rows))
        probabilities = logits.detach().softmax(-1)
        shares += probabilities.new_ones(len(rows)) @ probabilities
        drawn = draw(probabilities, generator)
        probabilities[torch.arange(len(rows)), drawn] -= 1  # now the gradient at the logits
        row_gradients.copy_(torch.autograd.grad(logits, rows, probabilities)[0])
    features = in_batches(lambda batch: embedding.head_transform(normalize(batch, config)), hidden).flatten(0, 1)
    return {
        "gradient": gradient,
        "shares": cluster.mean(shares / shares.sum()),
        "head_hessian": gram(features, evenly(features)),
    }


def _backward_block(net: BlockNet, hidden: Tensor, output: Tensor, gradient: Tensor) -> Trace:
    """Carries `gradient` from the block's output to its input, in place."""
    inputs: Tensors = {}
    gradients: Tensors = {}
    watched: Tensors = {}

    def record(store: Tensors, name: str, values: Tensor) -> None:
        if name not in store:
            store[name] = room((len(hidden), *values.shape[1:]), net.dtype)
        store[name][rows] = values.detach()

    def run_group(group: Group, x: Tensor, residual: Tensor) -> list[Tensor]:
        record(inputs, group.name, x)
        outputs = net.run_group(group, x, residual)
        watched.update(zip(group.layers, outputs, strict=True))
        return outputs

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if net.config.mixer.qk_norm:
            watched[NORMED_KEYS] = keys
        return net.mixer(queries, keys, values)

    for rows, (batch, output_gradient) in batches(hidden, gradient):
        batch = batch.detach().requires_grad_()
        result = net(batch, run_group, attend)
        input_gradient, *layer_gradients = torch.autograd.grad(result, [batch, *watched.values()], output_gradient)
        for name, layer_gradient in zip(watched, layer_gradients, strict=True):
            record(gradients, name, layer_gradient)
        gradient[rows] = input_gradient  # only now, since in float32 the last layer's gradient is this very memory
    return Trace(
        net,
        len(hidden),
        {name: values.flatten(0, 1) for name, values in inputs.items()},
        {name: values.flatten(0, 1) for name, values in gradients.items()},
        output.flatten(0, 1),
    )
