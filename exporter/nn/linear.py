"""Linear layers in PyTorch. Codes stay fixed; scales, gains and biases can train.

The rotation of a layer's input is folded into the matrix that follows it, unless a thin factor comes between.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from exporter.job import cluster
from exporter.job.devices import array, halves, tensor
from quant.formats import bfloat16
from quant.formats.matrix import Matrix
from quant.formats.rotation import kronecker_factors
from quant.solvers.products import linear
from runtime_cpu.ir.decoder import InputTransform, Linear, ThinFactor


def rotate(x: Tensor) -> Tensor:
    """`quant.formats.rotation.rotate`, on PyTorch's threads."""
    outer, inner = (torch.as_tensor(factor, dtype=x.dtype) for factor in kronecker_factors(x.shape[-1]))
    grid = x.unflatten(-1, (len(outer), len(inner)))
    return (outer @ (grid @ inner)).flatten(-2)


def rotate_hessian(hessian: Tensor) -> Tensor:
    """R H Rᵀ: the second moment of the rotated vectors."""
    return rotate(rotate(hessian).T)


def random_signs(count: int, generator: torch.Generator) -> Tensor:
    """Before a rotation, they make it a randomized Hadamard transform."""
    return torch.randint(2, [count], generator=generator) * 2.0 - 1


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


class MatrixNet(nn.Module):
    def __init__(self, matrix: Matrix, dtype: torch.dtype, rotated: bool = False) -> None:
        super().__init__()
        self.matrix = matrix
        self.scales = Multiplier(matrix.row_scales())
        self.dtype = dtype
        self.rotated = rotated
        self.shard: Tensor | None = None
        """This process's part of `values`, where they are spread over the processes."""

    @cached_property
    def values(self) -> Tensor:
        """[rows, columns], before the scales."""
        return self._decode()

    def _decode(self) -> Tensor:
        if self.shard is not None:
            return cluster.unshard(self.shard, self.matrix.rows, self.matrix.columns)
        values = torch.as_tensor(np.require(self.matrix.levels(), requirements="W")).float()
        if self.matrix.format.zero:
            values = values - self.matrix.format.zero
        if self.rotated:
            values = rotate(values)
        return values.to(self.dtype)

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


def decode(matrix: Matrix) -> Tensor:
    """[rows, columns] in float32."""
    return MatrixNet(matrix, torch.float32).dense()


class ThinFactorNet(nn.Module):
    def __init__(self, thin: ThinFactor, dtype: torch.dtype) -> None:
        super().__init__()
        self.thin = thin
        self.factor: Any = MatrixNet(thin.matrix, dtype)
        self._gain = None if thin.gain is None else tensor(thin.gain)
        self._pivots = torch.tensor(thin.pivots).long()
        self._rest = torch.tensor(thin.rest).long()
        self._places = torch.cat([self._pivots, self._rest]).argsort()

    def narrow(self, x: Tensor) -> Tensor:
        """On an input."""
        return x.index_select(-1, self._pivots) + self.factor(x.index_select(-1, self._rest))

    def widen(self, z: Tensor) -> Tensor:
        """On an output."""
        return self._in_order(z, self.factor(self._with_gain(z)))

    def after_input(self, weight: Tensor) -> Tensor:
        """weight · [I | A] · P"""
        return self._in_order(weight, weight @ self.factor.dense())

    def after_output(self, weight: Tensor) -> Tensor:
        """Pᵀ · [I; A] · weight"""
        return self._in_order(weight.T, self._with_gain(weight.T) @ self.factor.dense().T).T

    def _with_gain(self, z: Tensor) -> Tensor:
        return z if self._gain is None else (z * self._gain).to(z.dtype)

    def _in_order(self, pivots: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([pivots, rest], -1).index_select(-1, self._places)

    def describe(self) -> ThinFactor:
        return replace(self.thin, matrix=self.factor.describe())


class InputTransformNet(Multiplier):
    def __init__(self, transform: InputTransform, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(transform.gain)
        self.rotated = transform.rotated
        self.thin = None if transform.thin is None else ThinFactorNet(transform.thin, dtype)

    @property
    def leaves_rotation(self) -> bool:
        """Whether the layers after it are to fold the rotation into their weights."""
        return self.rotated and self.thin is None

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        if self.thin is None:
            return x
        return self.thin.narrow(rotate(x) if self.rotated else x)

    def folded_into(self, weight: Tensor) -> Tensor:
        """The matrix that does what this and then `weight` do."""
        if self.thin is not None:
            weight = self.thin.after_input(weight)
            weight = rotate(weight) if self.rotated else weight
        return weight * self.value()

    def describe(self) -> InputTransform:
        thin = None if self.thin is None else self.thin.describe()
        return InputTransform(halves(self.value()), self.rotated, thin)


class LinearNet(nn.Module):
    def __init__(self, layer: Linear, dtype: torch.dtype, rotated: bool) -> None:
        super().__init__()
        self.segments = nn.ModuleList()
        for first, *rest in layer.segments:
            factors = [MatrixNet(first, dtype, rotated), *(MatrixNet(matrix, dtype) for matrix in rest)]
            self.segments.append(nn.Sequential(*factors))
        self.thin = None if layer.thin is None else ThinFactorNet(layer.thin, dtype)
        self.bias = None if layer.bias is None else nn.Parameter(tensor(layer.bias), requires_grad=False)

    def _factors(self) -> list[list[MatrixNet]]:
        return [list(segment.children()) for segment in self.segments]  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        output, *others = (segment(x) for segment in self.segments)
        if self.thin is not None:
            output = self.thin.widen(output)
        if self.bias is not None:
            output = output + self.bias.to(x.dtype)
        return sum(others, output)

    def dense(self) -> Tensor:
        """The one matrix that the layer amounts to."""
        products = []
        for first, *rest in self._factors():
            products.append(rest[0].dense() @ first.dense() if rest else first.dense())
        weight = torch.stack(products).sum(0)
        return weight if self.thin is None else self.thin.after_output(weight)

    def describe(self) -> Linear:
        segments = tuple(tuple(factor.describe() for factor in segment) for segment in self._factors())
        bias = None if self.bias is None else halves(self.bias)
        thin = None if self.thin is None else self.thin.describe()
        return Linear(segments, bias, thin)
