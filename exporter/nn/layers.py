"""A described model in PyTorch, for fitting, for training, and as the reference for the kernels.

Rotations are folded into the matrices that follow them. The residual stream is always float32.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from exporter.job import cluster
from exporter.job.devices import array, halves, tensor
from exporter.nn.attention import AttentionNet
from quant.formats import bfloat16
from quant.formats.matrix import Matrix
from quant.formats.rotation import kronecker_factors
from quant.solvers.products import linear
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear

Stage = Callable[[str, Tensor, Tensor], list[Tensor]]
"""From an inlet's name, its input before the gain, and the residual, to the outputs of the layers that read it."""

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu": functional.relu,
}


def rotate(x: Tensor) -> Tensor:
    """`quant.formats.rotation.rotate`, on PyTorch's threads."""
    outer, inner = (torch.as_tensor(factor, dtype=x.dtype) for factor in kronecker_factors(x.shape[-1]))
    return (outer @ (x.unflatten(-1, (len(outer), len(inner))) @ inner)).flatten(-2)


def _rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def normalize(hidden: Tensor, config: Config) -> Tensor:
    return _rms_norm(hidden - hidden.mean(-1, keepdim=True) if config.centred else hidden, config.norm_epsilon)


def own_norm(output: Tensor, name: str, weights: Any, config: Config) -> Tensor:
    """A layer's output after its own norm, if `weights` has one."""
    if name not in weights:
        return output
    epsilon = config.head_norm_epsilon if name in ("q", "k") else config.norm_epsilon
    normed = _rms_norm(output.float().unflatten(-1, (-1, len(weights[name]))), epsilon) * weights[name]
    return normed.flatten(-2).to(output.dtype)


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


class InputTransformNet(Multiplier):
    def __init__(self, inlet: InputTransform) -> None:
        super().__init__(inlet.gain)
        self.rotated = inlet.rotated

    def describe(self) -> InputTransform:
        return InputTransform(halves(self.value()), self.rotated)


class MatrixNet(nn.Module):
    def __init__(self, matrix: Matrix, dtype: torch.dtype, rotated: bool = False) -> None:
        super().__init__()
        self.matrix, self.scales = matrix, Multiplier(matrix.row_scales())
        self.dtype, self.rotated = dtype, rotated
        self.shard: Tensor | None = None

    @cached_property
    def values(self) -> Tensor:
        return self._decode()

    def _decode(self) -> Tensor:
        if self.shard is not None:
            return cluster.unshard(self.shard, self.matrix.rows, self.matrix.columns)
        values = torch.as_tensor(np.require(self.matrix.levels(), requirements="W")).float()
        values = values - self.matrix.format.zero if self.matrix.format.zero else values
        return (rotate(values) if self.rotated else values).to(self.dtype)

    def release(self) -> None:
        """Free the decoded values until they are next needed."""
        self.__dict__.pop("values", None)

    def forward(self, x: Tensor) -> Tensor:
        return self.scales(linear(x, self.values))

    def dense(self) -> Tensor:
        values = self.values if "values" in self.__dict__ else self._decode()
        return values.float() * self.scales.value()[:, None]

    def describe(self) -> Matrix:
        return replace(self.matrix, scales=bfloat16.encode(array(self.scales.value())))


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


def _at_once(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*inputs)


class BlockNet(nn.Module):
    def __init__(self, decoder: Decoder, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.block, self.dtype = decoder.config, (block := decoder.blocks[index]), dtype
        self.transforms = {key: InputTransformNet(inlet) for key, inlet in block.transforms.items()}
        self.linears = {
            name: LinearNet(block.linears[name], dtype, block.transforms[key].rotated)
            for key, names in self.config.readers.items()
            for name in names
        }
        self.parts = nn.ModuleDict({**self.transforms, **self.linears})
        self.norms = {name: tensor(weight) for name, weight in block.norms.items()}
        self.attend = AttentionNet(self.config, index, block.low_rank_cache, dtype)

    def stage(self, inlet: str, source: Tensor, _residual: Tensor) -> list[Tensor]:
        x = self.transforms[inlet](source.to(self.dtype))
        return [self.linears[name](x) for name in self.config.readers[inlet]]

    def normed(self, name: str, output: Tensor) -> Tensor:
        return own_norm(output, name, self.norms, self.config)

    def forward(
        self, hidden: Tensor, stage: Stage | None = None, attend: Callable | None = None, each: Callable = _at_once
    ) -> Tensor:
        """The wiring of a block. Fitting supplies a `stage` that builds each layer as its input arrives, and has
        `each` apply the steps between them to a few windows at a time."""
        stage, attend, norm = stage or self.stage, attend or self.attend, partial(normalize, config=self.config)

        def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attend(self.normed("q", queries), self.normed("k", keys), values)

        def add(name: str, residual: Tensor, output: Tensor) -> Tensor:
            return residual + self.normed(name, output)

        attended = each(attention, *stage("attention", each(norm, hidden), hidden))
        hidden = each(partial(add, "o"), hidden, *stage("attended", attended, hidden))
        gated = each(ACTIVATIONS[self.config.activation], *stage("mlp", each(norm, hidden), hidden))
        return each(partial(add, "down"), hidden, *stage("gated", gated, hidden))

    def matrices(self) -> list[MatrixNet]:
        return [module for module in self.modules() if isinstance(module, MatrixNet)]

    def describe(self) -> Block:
        inlets = {key: inlet.describe() for key, inlet in self.transforms.items()}
        return self.block.with_weights(inlets, {key: net.describe() for key, net in self.linears.items()})
