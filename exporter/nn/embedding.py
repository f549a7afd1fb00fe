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
from exporter.nn.block import BlockNet, normalize
from exporter.nn.linear import InputTransformNet, decode, rotate
from quant.solvers.products import linear
from runtime_cpu.ir.decoder import Block, Decoder, Embedding


def _all_rows(embedding: Embedding, dtype: torch.dtype) -> Tensor:
    rows = torch.empty(sum(band.rows for band in embedding), embedding[0].columns, dtype=dtype)
    start = 0
    for band in embedding:
        for piece in band.pieces():
            rows[start : start + piece.rows] = decode(piece)
            start += piece.rows
    return rows


def _look_up(embedding: Embedding, ids: Tensor) -> Tensor:
    wanted = array(ids)
    rows = np.empty((*wanted.shape, embedding[0].columns), np.float32)
    start = 0
    for band in embedding:
        inside = (wanted >= start) & (wanted < start + band.rows)
        if inside.any():
            rows[inside] = band.take(wanted[inside] - start)
        start += band.rows
    return torch.as_tensor(rows)


class EmbeddingNet(nn.Module):
    """The embedding and the head. Their rows stay fixed, since training sees too few of the tokens."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.decoder = decoder
        self.dtype = dtype
        self.embedding_transform = InputTransformNet(decoder.embedding_transform)
        self.head_transform = InputTransformNet(decoder.head_transform)
        self.bias = None if decoder.head_bias is None else tensor(decoder.head_bias[: decoder.config.vocab]).to(dtype)

    @cached_property
    def head(self) -> Tensor:
        return _all_rows(self.decoder.head or self.decoder.embedding, self.dtype)[: self.decoder.config.vocab]

    def embed(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """The residual of ids [batch, tokens] at `positions` of the same shape. By default each row counts from 0."""
        if "head" in self.__dict__ and self.decoder.head is None:  # a tied head that is already decoded is quicker
            rows = self.head[ids].float()
        else:
            rows = _look_up(self.decoder.embedding, ids).to(self.dtype).float()
        if self.embedding_transform.rotated:
            rows = rotate(rows)
        hidden = self.embedding_transform(rows)
        if self.decoder.positions:
            positions = torch.arange(ids.shape[1]) if positions is None else positions
            return hidden + _look_up((self.decoder.positions,), positions)
        return hidden

    def features(self, hidden: Tensor) -> Tensor:
        """The last block's output as the head reads it."""
        x = self.head_transform(normalize(hidden, self.decoder.config))
        if self.head_transform.rotated:
            x = rotate(x)
        return x.to(self.dtype)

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


def embed_windows(decoder: Decoder, windows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The input of the first block: [windows, tokens, hidden]."""
    return in_batches(EmbeddingNet(decoder, dtype).embed, windows)


def final_features(
    embedding: EmbeddingNet, windows: Tensor, label: str | None = None, work: Workspace | None = None
) -> Tensor:
    """What the head reads for each token, with one block in memory at a time. With `work`, it resumes."""
    hidden = in_batches(embedding.embed, windows)
    count = len(embedding.decoder.blocks)
    indices = work.steps(label or "", count, {"hidden": hidden}) if work else track(range(count), label)
    for index in indices:
        in_batches(BlockNet(embedding.decoder, index, embedding.dtype), hidden, out=hidden)
    return in_batches(embedding.features, hidden)
