"""A compressed model in training, within the memory there is: resident, sharded over the processes, or streamed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from exporter.job import cluster
from exporter.job.devices import fast_dtype
from exporter.job.stored_blocks import StoredBlocks
from exporter.job.workspace import Workspace
from exporter.nn.block import BlockNet
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.linear import LinearNet, Multiplier
from runtime_cpu.ir.decoder import Decoder

_WEIGHTS_SHARE = 0.5  # of the budget
_KEPT_PER_CHANNEL = 8  # copies of each matrix's output that autograd holds, roughly


class Student(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.embedding = EmbeddingNet(decoder, fast_dtype())
        self.blocks = [BlockNet(decoder, index, fast_dtype()) for index in range(len(decoder.blocks))]
        self._registered_blocks = nn.ModuleList(self.blocks)
        self._keeps_activations = True
        self._keeps_weights = True

    def fit_in_memory(self, budget: float, tokens: int) -> None:
        """Keep everything if it fits. Otherwise each block's weights come and go, and its forward pass is repeated."""
        nets = [net for block in self.blocks for net in block.matrices()]
        item_bytes = fast_dtype().itemsize
        weight_bytes = item_bytes * sum(net.matrix.rows * net.matrix.columns for net in nets)
        activation_bytes = item_bytes * tokens * _KEPT_PER_CHANNEL * sum(net.matrix.rows for net in nets)
        budget = _WEIGHTS_SHARE * cluster.mean(torch.tensor(float(budget))).item()
        self._keeps_activations = weight_bytes + activation_bytes <= budget
        self._keeps_weights = weight_bytes <= budget
        if budget < weight_bytes <= budget * cluster.world():
            for net in nets:
                net.shard = cluster.shard(net.values)
                net.release()

    def _run(self, block: BlockNet, hidden: Tensor) -> Tensor:
        hidden = block(hidden)
        if not self._keeps_weights:
            block.release()
        return hidden

    def forward(self, ids: Tensor) -> Tensor:
        """What the head reads."""
        hidden = self.embedding.embed(ids)
        for block in self.blocks:
            hidden = self._run(block, hidden)
        return self.embedding.features(hidden)

    def backpropagate(self, ids: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> None:
        """`gradient_at` gives the loss's gradient at the head's input."""
        if self._keeps_activations:
            features = self(ids)
            features.backward(gradient_at(features.detach()))
            return
        embedded = self.embedding.embed(ids)
        residuals = [embedded.detach()]
        with torch.no_grad():
            for block in self.blocks:
                residuals.append(self._run(block, residuals[-1]))
        output = residuals.pop().requires_grad_()
        features = self.embedding.features(output)
        features.backward(gradient_at(features.detach()))
        for block in reversed(self.blocks):
            hidden = residuals.pop().requires_grad_()
            self._run(block, hidden).backward(output.grad)
            output = hidden
        if embedded.requires_grad:
            embedded.backward(output.grad)

    def linears(self) -> list[LinearNet]:
        return [linear for block in self.blocks for linear in block.linears.values()]

    def multipliers(self, free_gains: bool) -> list[Multiplier]:
        """The scales and gains. Without `free_gains`, only those gains that a norm or a layer can absorb."""
        frozen: set[nn.Module] = set()
        if not free_gains:
            frozen.add(self.embedding.embedding_transform)
            for block in self.blocks:
                unabsorbed = (group for group in block.config.groups if not block.config.absorbs_gain(group))
                frozen.update(block.transforms[group.name] for group in unabsorbed)
        return [module for module in self.modules() if isinstance(module, Multiplier) and module not in frozen]

    def store(self, work: Workspace, finish: Callable[[BlockNet], None] = lambda block: None) -> Decoder:
        """Ends the student: each block is finished, saved and dropped in turn."""
        stored = StoredBlocks(work, self.embedding.decoder.config)
        self._registered_blocks = nn.ModuleList()
        for index in range(len(stored)):
            block = self.blocks.pop(0)
            finish(block)
            stored[index] = block.describe()
        return self.embedding.describe(stored)
