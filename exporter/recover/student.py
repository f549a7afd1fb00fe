"""A compressed model in training, within the memory there is: resident, sharded over the processes, or streamed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from exporter.job import cluster
from exporter.job.devices import fast_dtype
from exporter.job.stored_blocks import StoredBlocks
from exporter.job.workspace import Workspace
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.layers import BlockNet, LinearNet
from runtime_cpu.ir.decoder import Decoder

_WEIGHTS_SHARE = 0.5  # of the budget
_KEPT_PER_CHANNEL = 8  # copies of each matrix's output that autograd holds, roughly


class Student(nn.Module):
    def __init__(self, decoder: Decoder, stock: bool = False) -> None:
        super().__init__()
        self.ends = EmbeddingNet(decoder, fast_dtype())
        self.blocks = [BlockNet(decoder, index, fast_dtype()) for index in range(len(decoder.blocks))]
        self.stack = nn.ModuleList(self.blocks)
        self.frozen = (
            {self.ends.embedding_transform, *(block.transforms["attended"] for block in self.blocks)}
            if stock
            else set()
        )
        """Gains for which a stock file has no place."""
        self._resident, self._releasing = True, False

    def settle(self, budget: float, tokens: int) -> None:
        """Keep everything if it fits. Otherwise each block's weights come and go, and its forward pass is repeated."""
        matrices, size = [matrix for block in self.blocks for matrix in block.matrices()], fast_dtype().itemsize
        weights = size * sum(net.matrix.rows * net.matrix.columns for net in matrices)
        activations = size * tokens * _KEPT_PER_CHANNEL * sum(net.matrix.rows for net in matrices)
        budget = _WEIGHTS_SHARE * cluster.mean(torch.tensor(float(budget))).item()
        self._resident = weights + activations <= budget
        self._releasing = weights > budget
        if self._releasing and weights <= budget * cluster.world():
            for net in matrices:
                net.shard = cluster.shard(net.values)
                net.release()

    def _run(self, block: BlockNet, hidden: Tensor) -> Tensor:
        hidden = block(hidden)
        for net in block.matrices() if self._releasing else ():
            net.release()
        return hidden

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.ends.embed(ids)
        for block in self.blocks:
            hidden = self._run(block, hidden)
        return self.ends.features(hidden)

    def backpropagate(self, ids: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> None:
        """`gradient_at` gives the loss's gradient at the head's input."""
        if self._resident:
            features = self(ids)
            features.backward(gradient_at(features.detach()))
            return
        embedded = self.ends.embed(ids)
        inputs = [embedded.detach()]
        with torch.no_grad():
            for block in self.blocks:
                inputs.append(self._run(block, inputs[-1]))
        features = self.ends.features(above := inputs.pop().requires_grad_())
        features.backward(gradient_at(features.detach()))
        for block in reversed(self.blocks):
            self._run(block, below := inputs.pop().requires_grad_()).backward(above.grad)
            above = below
        if embedded.requires_grad:
            embedded.backward(above.grad)

    def linears(self) -> list[LinearNet]:
        return [linear for block in self.blocks for linear in block.linears.values()]

    def store(self, work: Workspace, finish: Callable[[BlockNet], None] = lambda block: None) -> Decoder:
        """Ends the student: each block is finished, saved and dropped in turn."""
        stored, self.stack = StoredBlocks(work, self.ends.decoder.config, len(self.blocks)), nn.ModuleList()
        for index in range(len(stored)):
            finish(block := self.blocks.pop(0))
            stored[index] = block.describe()
        return self.ends.describe(stored)
