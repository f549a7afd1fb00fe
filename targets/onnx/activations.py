"""The inputs of MatMulNBits nodes.

Its fast kernels need an integer zero point, and E8P's zero is 7.5. The missing ½ Σx comes in as extra inputs under
constant weights. Whatever produces x produces those too (one more row in the rotation, or a few more in the first
factor), so the correction adds no node to a token's path. The weight is chosen to keep the extra inputs about as large
as the others, since they are rounded to int8 together.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from quant.formats.rotation import kronecker_factors
from targets.onnx.container import Container
from targets.onnx.graph import Graph, Value

_EXTRA_WEIGHT = -2  # fits every container


@dataclass(frozen=True)
class Activation:
    """[batch, tokens, width + extra], where the extra inputs, times `extra_weight`, add up to ½ Σx."""

    value: Value
    width: int
    extra: int = 0
    extra_weight: int = 0


@dataclass
class GroupInput:
    """What a group of layers reads, before its rotation. That is built at most twice: with ½ Σx and without."""

    graph: Graph
    value: Value
    width: int
    rotated: bool
    _built: dict[bool, Activation] = field(default_factory=dict)

    def activation(self, container: Container | None) -> Activation:
        """The input as a matrix in this container needs it. None stands for a float matrix."""
        with_sum = container is not None and container.halved
        if with_sum not in self._built:
            self._built[with_sum] = self._rotate(with_sum) if self.rotated else self._unrotated(with_sum)
        return self._built[with_sum]

    def _unrotated(self, with_sum: bool) -> Activation:
        if not with_sum:
            return Activation(self.value, self.width)
        graph = self.graph
        total = graph("ReduceSum", self.value, [-1])
        extra = graph("Mul", total, graph.constant(0.5 / _EXTRA_WEIGHT, np.float32))
        return Activation(graph.concat([self.value, extra], -1), self.width, 1, _EXTRA_WEIGHT)

    def _rotate(self, with_sum: bool) -> Activation:
        """outer @ X @ inner, where X is the input folded into rows as long as `inner`."""
        graph = self.graph
        outer, inner = kronecker_factors(self.width)
        if with_sum:
            outer = np.vstack([outer, outer.sum(0) * 0.5 / _EXTRA_WEIGHT])
        x = graph("Reshape", self.value, [0, 0, -1, len(inner)])
        left = graph.constant(outer, np.float32)
        x = graph("MatMul", x, graph.constant(inner, np.float32))
        x = graph("MatMul", left, x)
        x = graph("Reshape", x, [0, 0, -1])
        return Activation(x, self.width, len(inner), _EXTRA_WEIGHT) if with_sum else Activation(x, self.width)


@dataclass(frozen=True)
class SummedInput:
    """What a group of quantized layers reads, where that comes with ½ Σx."""

    graph: Graph
    summed: Activation

    def activation(self, container: Container | None) -> Activation:
        """A matrix that needs no sum multiplies the extra inputs by 0."""
        return self.summed if container and container.halved else replace(self.summed, extra_weight=0)


type LayerInput = GroupInput | SummedInput
