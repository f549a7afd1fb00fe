"""A described model's embedding and head in PyTorch, and a pass from one to the other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from exporter.job.devices import array, tensor
from exporter.job.memory import in_batches
from exporter.job.progress import track
from exporter.job.workspace import Workspace
from exporter.nn.layers import BlockNet, InputTransformNet, MatrixNet, normalize, rotate
from quant.solvers.products import linear
from runtime_cpu.ir.decoder import Block, Decoder, Embedding


def decoded(table: Embedding, dtype: torch.dtype) -> Tensor:
    rows, start = torch.empty(sum(band.rows for band in table), table[0].columns, dtype=dtype), 0
    for piece in (piece for band in table for piece in band.pieces()):
        rows[start : start + piece.rows] = MatrixNet(piece, torch.float32).dense()
        start += piece.rows
    return rows


def _look_up(table: Embedding, ids: Tensor) -> Tensor:
    wanted, start = array(ids), 0
    rows = np.empty((*wanted.shape, table[0].columns), np.float32)
    for band in table:
        if (inside := (wanted >= start) & (wanted < start + band.rows)).any():
            rows[inside] = band.take(wanted[inside] - start)
        start += band.rows
    return torch.as_tensor(rows)


class EmbeddingNet(nn.Module):
    """The tables' rows stay fixed, since training sees too few of the tokens."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.decoder, self.dtype = decoder, dtype
        self.embedding_transform, self.head_transform = (
            InputTransformNet(decoder.embedding_transform),
            InputTransformNet(decoder.head_transform),
        )
        self.bias = None if decoder.head_bias is None else tensor(decoder.head_bias[: decoder.config.vocab]).to(dtype)

    @cached_property
    def head(self) -> Tensor:
        return decoded(self.decoder.head or self.decoder.embedding, self.dtype)[: self.decoder.config.vocab]

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        # A tied head that is already decoded is the quicker source.
        quick = "head" in self.__dict__ and self.decoder.head is None
        rows = self.head[ids].float() if quick else _look_up(self.decoder.embedding, ids).to(self.dtype).float()
        hidden = self.embedding_transform(rotate(rows) if self.embedding_transform.rotated else rows)
        if self.decoder.positions:
            return hidden + _look_up((self.decoder.positions,), torch.arange(start, start + ids.shape[1]))
        return hidden

    def features(self, hidden: Tensor) -> Tensor:
        """The last block's output as the head reads it."""
        x = self.head_transform(normalize(hidden, self.decoder.config))
        return (rotate(x) if self.head_transform.rotated else x).to(self.dtype)

    def logits(self, features: Tensor) -> Tensor:
        logits = linear(features, self.head)
        return logits if self.bias is None else logits + self.bias

    def describe(self, blocks: Sequence[Block]) -> Decoder:
        return replace(
            self.decoder,
            embedding_transform=self.embedding_transform.describe(),
            blocks=blocks,
            head_transform=self.head_transform.describe(),
        )


def final_features(
    ends: EmbeddingNet, windows: Tensor, label: str | None = None, work: Workspace | None = None
) -> Tensor:
    """What the head reads for each token, with one block in memory at a time."""
    hidden, count = in_batches(ends.embed, windows), len(ends.decoder.blocks)
    for index in work.steps(label or "", count, {"hidden": hidden}) if work else track(range(count), label):
        in_batches(BlockNet(ends.decoder, index, ends.dtype), hidden, out=hidden)
    return in_batches(ends.features, hidden)
