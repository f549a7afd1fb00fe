"""The inputs of MatMulNBits nodes.

Its fast kernels need an integer zero point, and E8P's zero is 7.5. The missing ½ Σx comes in as extra inputs under
constant weights. Whatever produces x produces those too (one more row in the rotation, or a few more in the first
factor), so the correction adds no node to a token's path. The weight is chosen to keep the extra inputs about as large
as the others, since they are rounded to int8 together.
"""

from dataclasses import dataclass, field

import numpy as np

from quant.formats.rotation import kronecker_factors
from targets.onnx.codes import Container
from targets.onnx.graph import Graph, Value

_WEIGHT = -2  # fits every container


@dataclass(frozen=True)
class Activation:
    """[batch, tokens, width + extra], where the extra inputs, times `weight`, add up to ½ Σx."""

    value: Value
    width: int
    extra: int = 0
    weight: int = 0


@dataclass
class Source:
    """An inlet's output before its rotation, which is built once for each kind of reader."""

    graph: Graph
    value: Value
    width: int
    rotated: bool
    _built: dict[bool, Activation] = field(default_factory=dict)

    def activation(self, container: Container | None) -> Activation:
        summed = bool(container and container.halved)
        if summed not in self._built:
            self._built[summed] = self._rotate(summed) if self.rotated else self._plain(summed)
        return self._built[summed]

    def _plain(self, summed: bool) -> Activation:
        if not summed:
            return Activation(self.value, self.width)
        total = self.graph("Mul", self.graph("ReduceSum", self.value, [-1]), self.graph.constant(0.5 / _WEIGHT, "f4"))
        return Activation(self.graph.concat([self.value, total], -1), self.width, 1, _WEIGHT)

    def _rotate(self, summed: bool) -> Activation:
        graph, (outer, inner) = self.graph, kronecker_factors(self.width)
        if summed:
            outer = np.vstack([outer, outer.sum(0) * 0.5 / _WEIGHT])
        x = graph("Reshape", self.value, [0, 0, -1, len(inner)])
        x = graph("MatMul", graph.constant(outer, "f4"), graph("MatMul", x, graph.constant(inner, "f4")))
        return Activation(graph("Reshape", x, [0, 0, -1]), self.width, len(inner) * summed, _WEIGHT * summed)
