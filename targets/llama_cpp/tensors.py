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
    """A matrix, each of its rows times a factor, in another order."""

    matrix: Matrix
    factors: NDArray
    order: NDArray

    def stored(self) -> NDArray:
        matrix, number_format = self.matrix, self.matrix.format
        if isinstance(number_format, BlockFormat):
            return number_format.scaled(matrix.blocks(), matrix.row_scales() * self.factors)[self.order]
        return (matrix.dense() * self.factors[:, None]).astype("<f2")[self.order]


@dataclass(frozen=True)
class Entry:
    name: str
    content: NDArray[np.float32] | list[Rows]

    def layout(self) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        """Shape, type and bytes, with no weight read."""
        if not isinstance(self.content, list):
            return self.content.shape, GGMLQuantizationType.F32, self.content.nbytes
        first, rows = self.content[0].matrix, sum(len(part.order) for part in self.content)
        if isinstance(first.format, BlockFormat):
            return (rows, first.columns), first.format.kind, rows * first.format.row_bytes(first.columns)
        return (rows, first.columns), GGMLQuantizationType.F16, 2 * rows * first.columns

    def pieces(self) -> Iterator[NDArray]:
        return (part.stored() for part in self.content) if isinstance(self.content, list) else iter([self.content])


def _table(name: str, matrix: Matrix, vocab: int) -> Entry:
    pieces = matrix.pieces()
    counts = [min(piece.rows, vocab - at * pieces[0].rows) for at, piece in enumerate(pieces)]
    return Entry(name, [Rows(p, np.ones(p.rows, "f4"), np.arange(n)) for p, n in zip(pieces, counts, strict=True)])


def _block(prefix: str, block: Block, head_dim: int, stock: LlamaCppSpec) -> Iterator[Entry]:
    def order(name: str, count: int) -> NDArray:
        """Our RoPE turns adjacent channels; most architectures there turn channel i with i + pairs."""
        places, turning = np.arange(count), stock.metadata["rope.dimension_count"]
        if name not in ("q", "k") or stock.interleaved:
            return places
        return places.reshape(-1, head_dim)[:, np.r_[0:turning:2, 1:turning:2, turning:head_dim]].ravel()

    for stored, key in stock.norms.items():
        weight = block.transforms[key].gain if key in block.transforms else block.norms[key]
        yield Entry(f"{prefix}{stored}.weight", weight[order(key, len(weight))].astype("f4"))
    for stored, names in stock.linears.items():
        parts, biases = [], []
        for name in names:
            ((matrix,),), bias = block.linears[name].segments, block.linears[name].bias
            factors = block.transforms["gated"].gain.astype("f4") if name == "up" else np.ones(matrix.rows, "f4")
            parts.append(Rows(matrix, factors, order(name, matrix.rows)))
            biases += [] if bias is None else [(bias * factors)[parts[-1].order]]
        yield Entry(f"{prefix}{stored}.weight", parts)
        if biases:
            yield Entry(f"{prefix}{stored}.bias", np.concatenate(biases))


def entries(decoder: Decoder, stock: LlamaCppSpec) -> Iterator[Entry]:
    yield from (Entry(name, values) for name, values in stock.tensors.items())
    yield _table("token_embd.weight", decoder.embedding[0], decoder.config.vocab)
    for index, block in enumerate(decoder.blocks):
        yield from _block(f"blk.{index}.", block, decoder.config.head_dim, stock)
    yield Entry("output_norm.weight", decoder.head_transform.gain.astype("f4"))
    if decoder.head:
        yield _table("output.weight", decoder.head[0], decoder.config.vocab)
