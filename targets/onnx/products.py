"""Linear layers as MatMulNBits nodes, or as MatMul where the weights are float16."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant.formats import grid
from quant.formats.matrix import Matrix, round_up
from runtime_cpu.ir.decoder import Linear
from targets.onnx.activations import Activation, Source
from targets.onnx.codes import Container, stored_codes, stored_halves, stored_scales
from targets.onnx.graph import Graph, Value

BLOCK = 64
_SUM_BITS = 8  # how precisely extra rows of a first factor give the latent's sum


@dataclass(frozen=True, eq=False)
class _Term:
    """gain ⊙ (matrix @ x + bias). `reader` is the container of the second factor that reads the result."""

    matrix: Matrix
    bias: NDArray | None = None
    gain: Value | None = None
    reader: Container | None = None

    def scales(self, graph: Graph) -> Value:
        scales = stored_scales(graph, self.matrix)
        return graph("Mul", scales, graph("Unsqueeze", self.gain, [1])) if self.gain else scales

    def offsets(self, graph: Graph) -> Value | None:
        bias = None if self.bias is None else graph.floats(self.bias)
        return graph("Mul", bias, self.gain) if bias and self.gain else bias


@dataclass(frozen=True)
class _Rows:
    """Container bytes [count, columns / 8, bits], scales [count, 1] and a bias."""

    codes: Value
    scales: Value
    count: int
    bias: Value | None = None


def _container(matrix: Matrix) -> Container | None:
    return None if matrix.format.is_float else Container.of(matrix.format)


def _rows(graph: Graph, term: _Term) -> _Rows:
    codes, scales = stored_codes(graph, term.matrix), term.scales(graph)
    if codes.container.unit != 1:
        scales = graph("Mul", scales, graph.constant(codes.container.unit, "f4"))
    return _Rows(codes.expanded(), scales, term.matrix.rows, term.offsets(graph))


def _sum_rows(graph: Graph, first: Matrix, container: Container, weight: int) -> _Rows:
    """Rows whose outputs, times `weight`, add up to ½ Σz for z = first @ x. Each rounds what the earlier ones left."""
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


def _matmul_nbits(graph: Graph, x: Activation, bits: int, stack: Sequence[_Rows]) -> Value:
    rows, columns = sum(part.count for part in stack), x.width + x.extra
    padded = round_up(columns, BLOCK)
    codes = graph.concat([part.codes for part in stack], 0)
    if padded > x.width:
        filler = graph.constant(grid.encode(np.full(8, 2 ** (bits - 1) + x.weight, np.uint8), bits)[0], np.uint8)
        codes = graph("Pad", codes, [0, 0, 0, 0, (padded - x.width) // 8, 0], filler)
    inputs: list[Value | None] = [
        graph("Reshape", codes, [rows, -1, BLOCK * bits // 8]),
        graph("Expand", graph.concat([part.scales for part in stack], 0), [1, padded // BLOCK]),
    ]
    if any(part.bias for part in stack):
        inputs += [None, None, graph.concat([part.bias or graph("ConstantOfShape", [part.count]) for part in stack], 0)]
    graph.loaded_bytes += rows * (padded * bits // 8 + 8 * padded // BLOCK)  # each block gets a scale and a sum
    return graph("MatMulNBits", x.value, *inputs, K=columns, N=rows, bits=bits, block_size=BLOCK, accuracy_level=4)


def _float_product(graph: Graph, x: Activation, term: _Term) -> Activation:
    weights = graph("Mul", graph.cast(stored_halves(graph, term.matrix), DataType.FLOAT), term.scales(graph))
    graph.loaded_bytes += 4 * term.matrix.rows * term.matrix.columns
    result, bias = graph("MatMul", x.value, graph("Transpose", weights)), term.offsets(graph)
    return Source(graph, graph("Add", result, bias) if bias else result, term.matrix.rows, False).activation(
        term.reader
    )


def _products(graph: Graph, x: Activation, terms: Sequence[_Term]) -> list[Activation]:
    """Terms that share an input and a container. Quantized ones are stacked into one node."""
    container = _container(terms[0].matrix)
    if container is None:
        return [_float_product(graph, x, term) for term in terms]
    weights = [-term.reader.zero if term.reader and term.reader.halved else 0 for term in terms]
    stacks = [
        [_rows(graph, term), *([_sum_rows(graph, term.matrix, container, weight)] if weight else [])]
        for term, weight in zip(terms, weights, strict=True)
    ]
    widths = [sum(rows.count for rows in stack) for stack in stacks]
    values = graph.split(_matmul_nbits(graph, x, container.bits, [rows for stack in stacks for rows in stack]), widths)
    return [
        Activation(value, term.matrix.rows, width - term.matrix.rows, weight)
        for term, value, width, weight in zip(terms, values, widths, weights, strict=True)
    ]


def _chains(layer: Linear, gain: Value | None) -> list[list[_Term]]:
    """The terms of each segment, first to last."""
    return [
        [
            *(_Term(first, reader=_container(last)) for first in firsts),
            _Term(last, None if index else layer.bias, gain),
        ]
        for index, (*firsts, last) in enumerate(layer.segments)
    ]


def linears(source: Source, layers: Sequence[Linear], last_gain: Value | None = None) -> list[Value]:
    """The outputs of layers that read one source. `last_gain` multiplies the last of them."""
    graph = source.graph
    chains = [_chains(layer, last_gain if layer is layers[-1] else None) for layer in layers]
    groups = defaultdict(list)
    results: dict[_Term, Activation] = {}
    for first, *_ in (chain for segments in chains for chain in segments):
        container = _container(first.matrix)
        groups[container and (container.bits, container.halved)].append(first)
    for terms in groups.values():
        results |= dict(
            zip(terms, _products(graph, source.activation(_container(terms[0].matrix)), terms), strict=True)
        )
    outputs = []
    for segments in chains:
        parts = [
            (_products(graph, results[first], rest)[0] if rest else results[first]).value for first, *rest in segments
        ]
        outputs.append(graph("Sum", *parts) if len(parts) > 1 else parts[0])
    return outputs
