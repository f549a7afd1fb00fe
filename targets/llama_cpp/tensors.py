"""A decoder's weights under llama.cpp's names, with our row scales and gains folded into its blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from quant.formats.ggml import BlockFormat
from quant.formats.matrix import Matrix
from runtime_cpu.ir.decoder import Block, Decoder
from targets.llama_cpp.architecture import LlamaCppSpec


@dataclass(frozen=True)
class Rows:
    """Rows `order` of diag(gains) @ matrix."""

    matrix: Matrix
    gains: NDArray[np.float32]
    order: NDArray[np.int64]

    def encode(self) -> NDArray:
        matrix = self.matrix
        if isinstance(matrix.format, BlockFormat):
            return matrix.format.scaled(matrix.blocks(), matrix.row_scales() * self.gains)[self.order]
        return (matrix.dense() * self.gains[:, None]).astype("<f2")[self.order]


@dataclass(frozen=True)
class Entry:
    """A tensor of the file: a vector, or a matrix whose rows are encoded only when it is written."""

    name: str
    content: NDArray[np.float32] | list[Rows]

    def layout(self) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        """Shape, type and bytes, with no weight read."""
        if not isinstance(self.content, list):
            return self.content.shape, GGMLQuantizationType.F32, self.content.nbytes
        first = self.content[0].matrix
        rows = sum(len(part.order) for part in self.content)
        if isinstance(first.format, BlockFormat):
            return (rows, first.columns), first.format.kind, rows * first.format.row_bytes(first.columns)
        return (rows, first.columns), GGMLQuantizationType.F16, 2 * rows * first.columns

    def pieces(self) -> Iterator[NDArray]:
        if isinstance(self.content, list):
            yield from (part.encode() for part in self.content)
        else:
            yield self.content


def entries(decoder: Decoder, spec: LlamaCppSpec) -> Iterator[Entry]:
    for name, values in spec.tensors.items():
        yield Entry(name, values)
    yield _embedding("token_embd.weight", decoder.embedding[0], decoder.config.vocab)
    for index, block in enumerate(decoder.blocks):
        yield from _norms(f"blk.{index}", block, spec)
        yield from _linears(f"blk.{index}", block, spec)
    yield Entry("output_norm.weight", decoder.head_transform.gain.astype(np.float32))
    if decoder.head:
        yield _embedding("output.weight", decoder.head[0], decoder.config.vocab)


def _embedding(name: str, matrix: Matrix, vocab: int) -> Entry:
    """In pieces, to bound memory, and without the rows that pad the vocabulary."""
    parts = []
    rows_left = vocab
    for piece in matrix.pieces():
        parts.append(Rows(piece, np.ones(piece.rows, np.float32), np.arange(min(piece.rows, rows_left))))
        rows_left -= piece.rows
    return Entry(name, parts)


def _norms(prefix: str, block: Block, spec: LlamaCppSpec) -> Iterator[Entry]:
    for tensor, owner in spec.norms.items():
        weight = block.transforms[owner].gain if owner in block.transforms else block.norms[owner]
        order = _channel_order(owner, len(weight), block, spec)
        yield Entry(f"{prefix}.{tensor}.weight", weight[order].astype(np.float32))


def _linears(prefix: str, block: Block, spec: LlamaCppSpec) -> Iterator[Entry]:
    for tensor, layers in spec.linears.items():
        parts = []
        biases = []
        for name in layers:
            layer = block.linears[name]
            [matrix] = layer.matrices()
            gains = np.ones(matrix.rows, np.float32)
            if name == "up":  # llama.cpp has no gain before `down`, whose input is linear in this layer
                gains = block.feed_forward.down.transform.gain.astype(np.float32)
            order = _channel_order(name, matrix.rows, block, spec)
            parts.append(Rows(matrix, gains, order))
            if layer.bias is not None:
                biases.append((layer.bias * gains)[order])
        yield Entry(f"{prefix}.{tensor}.weight", parts)
        if biases:
            yield Entry(f"{prefix}.{tensor}.bias", np.concatenate(biases))


def _channel_order(layer: str, count: int, block: Block, spec: LlamaCppSpec) -> NDArray[np.int64]:
    """Our RoPE rotates adjacent channels. Most architectures there rotate channel i with i + rope_channels / 2."""
    channels = np.arange(count)
    if layer not in ("q", "k") or spec.interleaved:
        return channels
    head_dim = block.config.mixer.head_dim
    rotated = spec.rope_channels
    within_head = np.r_[0:rotated:2, 1:rotated:2, rotated:head_dim]
    return channels.reshape(-1, head_dim)[:, within_head].ravel()
