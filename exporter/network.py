"""A described model in PyTorch, for fitting, for training, and as the reference for the kernels.

Rotations are folded into the matrices that follow them. The residual stream is always float32.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from exporter.attention import AttentionNet
from exporter.progress import track
from quant.matrix import Matrix
from quant.rotation import kronecker_factors
from runtime_cpu.description import READERS, Block, Config, Decoder, Inlet, Linear, Table

WINDOWS_AT_ONCE = 2
_TABLE_ROWS = 4096

Stage = Callable[[str, Tensor, Tensor], list[Tensor]]
"""From an inlet's name, its input before the gain, and the residual, to the outputs of the layers that read it."""


def fast_dtype() -> torch.dtype:
    """bfloat16 where the processor multiplies it natively, which is about four times as fast."""
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("bf16") else torch.float32


def tensor(array: NDArray) -> Tensor:
    """A float32 copy."""
    return torch.from_numpy(array.astype(np.float32))


def halves(values: Tensor) -> NDArray[np.float16]:
    return values.detach().clamp(-65504, 65504).half().numpy()


def rotate(x: Tensor) -> Tensor:
    """`quant.rotation.rotate`, on PyTorch's threads."""
    outer, inner = (torch.from_numpy(factor).to(x.dtype) for factor in kronecker_factors(x.shape[-1]))
    return (outer @ (x.unflatten(-1, (len(outer), len(inner))) @ inner)).flatten(-2)


def rms_norm(hidden: Tensor, config: Config) -> Tensor:
    return hidden * (hidden.square().mean(-1, keepdim=True) + config.norm_epsilon).rsqrt()


class Multiplier(nn.Module):
    """A vector that training changes in proportion to itself."""

    def __init__(self, start: NDArray) -> None:
        super().__init__()
        self.start = tensor(start)
        self.change = nn.Parameter(torch.zeros(len(start)), requires_grad=False)

    def value(self) -> Tensor:
        return self.start * (1 + self.change)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.value().to(x.dtype)


class InletNet(Multiplier):
    def __init__(self, inlet: Inlet) -> None:
        super().__init__(inlet.gain)
        self.rotated = inlet.rotated

    def describe(self) -> Inlet:
        return Inlet(halves(self.value()), self.rotated)


class MatrixNet(nn.Module):
    def __init__(self, matrix: Matrix, dtype: torch.dtype, rotated: bool = False) -> None:
        super().__init__()
        self.matrix, self.scales = matrix, Multiplier(matrix.scales)
        values = torch.from_numpy(np.require(matrix.levels(), requirements="W")).float().sub_(matrix.format.zero)
        self.values = (rotate(values) if rotated else values).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.scales(functional.linear(x, self.values))

    def dense(self) -> Tensor:
        return self.values.float() * self.scales.value()[:, None]

    def describe(self) -> Matrix:
        return replace(self.matrix, scales=self.scales.value().detach().numpy().astype(bfloat16))


class LinearNet(nn.Module):
    def __init__(self, linear: Linear, dtype: torch.dtype, rotated: bool) -> None:
        super().__init__()
        self.segments = nn.ModuleList(
            nn.Sequential(MatrixNet(first, dtype, rotated), *(MatrixNet(matrix, dtype) for matrix in rest))
            for first, *rest in linear.segments
        )
        self.bias = None if linear.bias is None else nn.Parameter(tensor(linear.bias), requires_grad=False)

    def factors(self) -> list[list[MatrixNet]]:
        return [list(segment.children()) for segment in self.segments]  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = (segment(x) for segment in self.segments)
        return sum(rest, first if self.bias is None else first + self.bias.to(x.dtype))

    def dense(self) -> Tensor:
        products = [[factor.dense() for factor in reversed(segment)] for segment in self.factors()]
        return torch.stack([parts[0] @ parts[1] if parts[1:] else parts[0] for parts in products]).sum(0)

    def describe(self) -> Linear:
        segments = tuple(tuple(factor.describe() for factor in segment) for segment in self.factors())
        return Linear(segments, None if self.bias is None else halves(self.bias))


def run_block(hidden: Tensor, config: Config, stage: Stage, attend: Callable[..., Tensor]) -> Tensor:
    """The wiring of a decoder block. Fitting supplies a `stage` that builds each layer as its input arrives."""
    attended = attend(*stage("attention", rms_norm(hidden, config), hidden))
    hidden = hidden + stage("attended", attended, hidden)[0]
    gate, up = stage("mlp", rms_norm(hidden, config), hidden)
    return hidden + stage("gated", functional.silu(gate) * up, hidden)[0]


class BlockNet(nn.Module):
    def __init__(self, config: Config, block: Block, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.inlets = {key: InletNet(inlet) for key, inlet in block.inlets.items()}
        self.linears = {
            name: LinearNet(block.linears[name], dtype, block.inlets[key].rotated)
            for key, names in READERS.items()
            for name in names
        }
        self.parts = nn.ModuleDict({**self.inlets, **self.linears})
        self.attend = AttentionNet(config, block.latent, dtype)

    def stage(self, inlet: str, source: Tensor, _residual: Tensor) -> list[Tensor]:
        x = self.inlets[inlet](source.to(self.dtype))
        return [self.linears[name](x) for name in READERS[inlet]]

    def forward(self, hidden: Tensor) -> Tensor:
        return run_block(hidden, self.config, self.stage, self.attend)

    def describe(self) -> Block:
        inlets = {key: inlet.describe() for key, inlet in self.inlets.items()}
        return Block(inlets, {name: linear.describe() for name, linear in self.linears.items()}, self.attend.latent)


class EndsNet(nn.Module):
    """The embedding and the head. Their rows stay fixed, since training sees too few of the tokens."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.decoder, self.dtype = decoder, dtype
        self.outlet, self.final = InletNet(decoder.outlet), InletNet(decoder.final)
        self.embedding = self._rows(decoder.embedding)
        self.head = self._rows(decoder.head) if decoder.head else self.embedding

    def _rows(self, table: Table) -> Tensor:
        pieces = (band.cut(at, at + _TABLE_ROWS) for band in table for at in range(0, band.rows, _TABLE_ROWS))
        return torch.cat([MatrixNet(piece, torch.float32).dense().to(self.dtype) for piece in pieces])

    def embed(self, ids: Tensor) -> Tensor:
        rows = self.embedding[ids].float()
        return self.outlet(rotate(rows) if self.outlet.rotated else rows)

    def features(self, hidden: Tensor) -> Tensor:
        """The last block's output as the head reads it."""
        x = self.final(rms_norm(hidden, self.decoder.config))
        return (rotate(x) if self.final.rotated else x).to(self.dtype)

    def logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.head[: self.decoder.config.vocab])

    def describe(self, blocks: list[Block]) -> Decoder:
        return replace(self.decoder, outlet=self.outlet.describe(), blocks=blocks, final=self.final.describe())


def block_nets(decoder: Decoder, dtype: torch.dtype) -> Iterator[BlockNet]:
    return (BlockNet(decoder.config, block, dtype) for block in decoder.blocks)


def in_batches(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A few windows at a time, which keeps intermediate values in the processor's cache."""
    return torch.cat([function(*batch) for batch in zip(*(x.split(WINDOWS_AT_ONCE) for x in inputs), strict=True)])


def final_features(ends: EndsNet, windows: Tensor, label: str) -> Tensor:
    """What the head reads for each token, with one block in memory at a time."""
    hidden = ends.embed(windows)
    for block in track(ends.decoder.blocks, label):
        net = BlockNet(ends.decoder.config, block, ends.dtype)
        for batch in hidden.split(WINDOWS_AT_ONCE):
            batch.copy_(net(batch))
    return in_batches(ends.features, hidden)
