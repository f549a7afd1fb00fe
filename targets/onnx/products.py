"""Linear layers as MatMulNBits nodes.

Its fast kernels need an integer zero point, and E8P's zero is 7.5. The missing ½ Σx comes in as extra inputs under
constant weights. Whatever produces x produces those too (one more row in the rotation, or a few more in the first
factor), so the correction adds no node to a token's path. The weight is chosen to keep the extra inputs about as large
as the others, since they are rounded to int8 together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant import grid
from quant.formats import FLOAT16
from quant.matrix import Matrix, round_up
from quant.rotation import kronecker_factors
from runtime_cpu.description import Linear
from targets.onnx.codes import Container, stored_codes, stored_halves, stored_scales
from targets.onnx.graph import Graph, Value

BLOCK = 64
_WEIGHT = -2  # fits every container
_SUM_BITS = 8  # how precisely extra rows of a first factor give the latent's sum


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


@dataclass(frozen=True)
class _Rows:
    """Container bytes [count, columns / 8, bits] and scales [count, 1]."""

    codes: Value
    scales: Value
    count: int


def _container(matrix: Matrix) -> Container | None:
    return None if matrix.format is FLOAT16 else Container.of(matrix.format)


def _rows(graph: Graph, matrix: Matrix) -> _Rows:
    codes, scales = stored_codes(graph, matrix), stored_scales(graph, matrix)
    if codes.container.unit != 1:
        scales = graph("Mul", scales, graph.constant(codes.container.unit, "f4"))
    return _Rows(codes.expanded(), scales, matrix.rows)


def _sum_rows(graph: Graph, first: Matrix, container: Container, weight: int) -> _Rows:
    """Rows whose outputs, times `weight`, add up to ½ Σz for z = first @ x. Each rounds what the ones before it left."""
    count = max(_SUM_BITS // container.bits, 1)

    @cache
    def rounded() -> tuple[NDArray, NDArray]:
        left, zero = first.dense().sum(0, dtype=np.float64) * 0.5 / weight, container.zero - container.halved / 2
        stored, scales = np.empty((count, len(left)), np.uint8), np.empty(count)
        for row in range(count):
            scales[row] = np.abs(left).max() / (container.zero - (not container.halved) / 2) + 1e-30
            stored[row] = np.clip(np.rint(left / scales[row] + zero), 0, 2**container.bits - 1)
            left -= (stored[row] - zero) * scales[row]
        return grid.encode(stored.reshape(count, -1, 8), container.bits), scales

    codes = graph.weight((count, first.columns // 8, container.bits), np.uint8, lambda: rounded()[0])
    return _Rows(codes, graph.weight((count, 1), np.float32, lambda: rounded()[1]), count)


def _packed_product(graph: Graph, x: Activation, bits: int, stack: Sequence[_Rows], bias: Value | None) -> Value:
    rows, columns = sum(part.count for part in stack), x.width + x.extra
    padded = round_up(columns, BLOCK)
    codes = graph.concat([part.codes for part in stack], 0)
    if padded > x.width:
        filler = graph.constant(grid.encode(np.full(8, 2 ** (bits - 1) + x.weight, np.uint8), bits)[0], np.uint8)
        codes = graph("Pad", codes, [0, 0, 0, 0, (padded - x.width) // 8, 0], filler)
    codes = graph("Reshape", codes, [rows, -1, BLOCK * bits // 8])
    scales = graph("Expand", graph.concat([part.scales for part in stack], 0), [1, padded // BLOCK])
    graph.loaded_bytes += rows * (padded * bits // 8 + 8 * padded // BLOCK)  # each block gets a scale and a sum
    optional = [None, None, bias] if bias else []
    return graph(
        "MatMulNBits",
        x.value,
        codes,
        scales,
        *optional,
        K=columns,
        N=rows,
        bits=bits,
        block_size=BLOCK,
        accuracy_level=4,
    )


def _product(graph: Graph, x: Activation, matrix: Matrix, bias: Value | None, gain: Value | None) -> Value:
    """gain ⊙ (matrix @ x + bias). The gain is folded into the scales."""
    container = _container(matrix)

    def gained(scales: Value) -> Value:
        return graph("Mul", scales, graph("Unsqueeze", gain, [1])) if gain else scales

    bias = graph("Mul", bias, gain) if bias and gain else bias
    if container:
        rows = _rows(graph, matrix)
        return _packed_product(graph, x, container.bits, [_Rows(rows.codes, gained(rows.scales), rows.count)], bias)
    weights = graph(
        "Mul", graph.cast(stored_halves(graph, matrix), DataType.FLOAT), gained(stored_scales(graph, matrix))
    )
    graph.loaded_bytes += 4 * matrix.rows * matrix.columns
    result = graph("MatMul", x.value, graph("Transpose", weights))
    return graph("Add", result, bias) if bias else result


def _latents(source: Source, pairs: Sequence[tuple[Matrix, ...]]) -> dict[int, Activation]:
    """The output of each first factor, by its id. Neighbours that share a container are one product."""
    graph, latents = source.graph, {}
    for container, run in groupby(pairs, key=lambda pair: _container(pair[0])):
        members, x = list(run), source.activation(container)
        if container is None:
            for first, second in members:
                plain = Source(graph, _product(graph, x, first, None, None), first.rows, rotated=False)
                latents[id(first)] = plain.activation(_container(second))
            continue
        weights = [-reader.zero if (reader := _container(second)) and reader.halved else 0 for _, second in members]
        stacks = [
            [_rows(graph, first), *([_sum_rows(graph, first, container, weight)] if weight else [])]
            for (first, _), weight in zip(members, weights, strict=True)
        ]
        stacked = _packed_product(graph, x, container.bits, [rows for stack in stacks for rows in stack], None)
        widths = [sum(rows.count for rows in stack) for stack in stacks]
        for (first, _), value, width, weight in zip(
            members, graph.split(stacked, widths), widths, weights, strict=True
        ):
            latents[id(first)] = Activation(value, first.rows, width - first.rows, weight)
    return latents


def linears(source: Source, layers: Sequence[Linear], last_gain: Value | None = None) -> list[Value]:
    """The outputs of layers that read one source. `last_gain` multiplies the last of them."""
    graph, outputs = source.graph, []
    latents = _latents(source, [segment for layer in layers for segment in layer.segments if len(segment) == 2])
    for layer in layers:
        gain, terms = last_gain if layer is layers[-1] else None, []
        for index, (*first, last) in enumerate(layer.segments):
            x = latents[id(first[0])] if first else source.activation(_container(last))
            bias = graph.floats(layer.bias) if layer.bias is not None and index == 0 else None
            terms.append(_product(graph, x, last, bias, gain))
        outputs.append(graph("Sum", *terms) if len(terms) > 1 else terms[0])
    return outputs
