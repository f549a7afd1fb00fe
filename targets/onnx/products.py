"""Linear layers as MatMulNBits nodes, or as MatMul where the weights are float16, and look-ups of a matrix's rows."""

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
from targets.onnx.activations import Activation, GroupInput
from targets.onnx.codes import Container, stored_codes, stored_halves, stored_scales
from targets.onnx.graph import Graph, Value

_BLOCK_SIZE = 64
_SUM_BITS = 8  # how precisely extra rows of a first factor give the sum of its outputs


@dataclass(frozen=True, eq=False)
class _Product:
    """gain ⊙ (matrix @ x + bias)."""

    matrix: Matrix
    bias: NDArray | None = None
    gain: Value | None = None
    next_container: Container | None = None
    """For a first factor, the container of the second."""

    def gained_scales(self, graph: Graph) -> Value:
        scales = stored_scales(graph, self.matrix)
        return graph("Mul", scales, graph("Unsqueeze", self.gain, [1])) if self.gain else scales

    def gained_bias(self, graph: Graph) -> Value | None:
        if self.bias is None:
            return None
        bias = graph.floats(self.bias)
        return graph("Mul", bias, self.gain) if self.gain else bias

    @property
    def extra_weight(self) -> int:
        """What the second factor multiplies the extra outputs by, or 0 if it needs none."""
        container = self.next_container
        return -container.zero if container and container.halved else 0


@dataclass(frozen=True)
class _Rows:
    """Container bytes [count, columns / 8, bits], scales [count, 1] and a bias."""

    codes: Value
    scales: Value
    count: int
    bias: Value | None = None


def gather_rows(graph: Graph, matrix: Matrix, ids: Value) -> Value:
    """The rows at `ids` [batch, tokens], as floats [batch, tokens, columns]."""
    if matrix.format.is_float:
        values = graph.cast(graph("Gather", stored_halves(graph, matrix), ids), DataType.FLOAT)
    else:
        values = stored_codes(graph, matrix).rows_as_floats(ids)
    return graph("Mul", values, graph("Gather", stored_scales(graph, matrix), ids))


def linears(x: GroupInput, layers: Sequence[Linear], last_gain: Value | None = None) -> list[Value]:
    """The outputs of layers that read one input. `last_gain` multiplies the last of them."""
    graph = x.graph
    gains = [*(None for _ in layers[:-1]), last_gain]
    segments_of_layers = [_segments(layer, gain) for layer, gain in zip(layers, gains, strict=True)]
    first_products = [segment[0] for segments in segments_of_layers for segment in segments]
    first_outputs = _shared_input_products(x, first_products)

    outputs = []
    for segments in segments_of_layers:
        parts = []
        for first, *second in segments:
            part = first_outputs[first]
            if second:
                [part] = _stacked_products(graph, part, second)
            parts.append(part.value)
        outputs.append(graph("Sum", *parts) if len(parts) > 1 else parts[0])
    return outputs


def _segments(layer: Linear, gain: Value | None) -> list[list[_Product]]:
    """The products of each segment, first to last. The first segment adds the bias."""
    segments = []
    for index, (*first_factors, last) in enumerate(layer.segments):
        products = [_Product(factor, next_container=_container(last)) for factor in first_factors]
        bias = layer.bias if index == 0 else None
        segments.append([*products, _Product(last, bias, gain)])
    return segments


def _container(matrix: Matrix) -> Container | None:
    return None if matrix.format.is_float else Container.of(matrix.format)


def _shared_input_products(x: GroupInput, products: Sequence[_Product]) -> dict[_Product, Activation]:
    """In as few nodes as their containers allow, since a small model's time goes mostly to the cost of each node."""
    stacks: dict[tuple[int, bool] | None, list[_Product]] = defaultdict(list)
    for product in products:
        container = _container(product.matrix)
        stacks[(container.bits, container.halved) if container else None].append(product)
    outputs: dict[_Product, Activation] = {}
    for stack in stacks.values():
        activation = x.activation(_container(stack[0].matrix))
        outputs.update(zip(stack, _stacked_products(x.graph, activation, stack), strict=True))
    return outputs


def _stacked_products(graph: Graph, x: Activation, products: Sequence[_Product]) -> list[Activation]:
    """Products that share an input and a container. Quantized ones become one node."""
    container = _container(products[0].matrix)
    if container is None:
        return [_float_product(graph, x, product) for product in products]
    stack: list[_Rows] = []
    widths = []
    for product in products:
        own_rows = [_matrix_rows(graph, product)]
        if product.extra_weight:
            own_rows.append(_sum_rows(graph, product.matrix, container, product.extra_weight))
        stack += own_rows
        widths.append(sum(rows.count for rows in own_rows))
    values = graph.split(_matmul_nbits(graph, x, container.bits, stack), widths)
    return [
        Activation(value, product.matrix.rows, width - product.matrix.rows, product.extra_weight)
        for product, value, width in zip(products, values, widths, strict=True)
    ]


def _float_product(graph: Graph, x: Activation, product: _Product) -> Activation:
    matrix = product.matrix
    levels = graph.cast(stored_halves(graph, matrix), DataType.FLOAT)
    weights = graph("Mul", levels, product.gained_scales(graph))
    graph.loaded_bytes += 4 * matrix.rows * matrix.columns
    output = graph("MatMul", x.value, graph("Transpose", weights))
    if bias := product.gained_bias(graph):
        output = graph("Add", output, bias)
    return GroupInput(graph, output, matrix.rows, rotated=False).activation(product.next_container)


def _matrix_rows(graph: Graph, product: _Product) -> _Rows:
    codes = stored_codes(graph, product.matrix)
    scales = product.gained_scales(graph)
    if codes.container.unit != 1:
        scales = graph("Mul", scales, graph.constant(codes.container.unit, np.float32))
    return _Rows(codes.expanded(), scales, product.matrix.rows, product.gained_bias(graph))


def _sum_rows(graph: Graph, first: Matrix, container: Container, extra_weight: int) -> _Rows:
    """Rows whose outputs, times `extra_weight`, add up to ½ Σz for z = first @ x.

    Each row rounds what the earlier ones left, so that together they have `_SUM_BITS` bits.
    """
    count = max(_SUM_BITS // container.bits, 1)
    largest_code = 2**container.bits - 1
    zero = container.zero - 0.5 if container.halved else container.zero
    largest_level = container.zero if container.halved else container.zero - 0.5

    @cache
    def codes_and_scales() -> tuple[NDArray, NDArray]:
        remainder = first.dense().sum(0, dtype=np.float64) * 0.5 / extra_weight
        codes = np.empty((count, len(remainder)), np.uint8)
        scales = np.empty(count)
        for row in range(count):
            scales[row] = np.abs(remainder).max() / largest_level + 1e-30
            codes[row] = np.clip(np.rint(remainder / scales[row] + zero), 0, largest_code)
            remainder -= (codes[row] - zero) * scales[row]
        return grid.encode(codes.reshape(count, -1, 8), container.bits), scales

    codes = graph.weight((count, first.columns // 8, container.bits), np.uint8, lambda: codes_and_scales()[0])
    scales = graph.weight((count, 1), np.float32, lambda: codes_and_scales()[1])
    return _Rows(codes, scales, count)


def _matmul_nbits(graph: Graph, x: Activation, bits: int, stack: Sequence[_Rows]) -> Value:
    rows = sum(part.count for part in stack)
    columns = x.width + x.extra
    padded_columns = round_up(columns, _BLOCK_SIZE)
    blocks = padded_columns // _BLOCK_SIZE

    codes = graph.concat([part.codes for part in stack], 0)
    if padded_columns > x.width:  # the padding holds the weights of the extra inputs
        extra_codes = grid.encode(np.full(8, 2 ** (bits - 1) + x.extra_weight, np.uint8), bits)
        filler = graph.constant(extra_codes[0], np.uint8)
        codes = graph("Pad", codes, [0, 0, 0, 0, (padded_columns - x.width) // 8, 0], filler)
    codes = graph("Reshape", codes, [rows, -1, _BLOCK_SIZE * bits // 8])
    scales = graph("Expand", graph.concat([part.scales for part in stack], 0), [1, blocks])
    inputs: list[Value | None] = [x.value, codes, scales]
    if any(part.bias for part in stack):
        biases = [part.bias or graph("ConstantOfShape", [part.count]) for part in stack]
        inputs += [None, None, graph.concat(biases, 0)]  # no zero points and no group indices

    graph.loaded_bytes += rows * (padded_columns * bits // 8 + 8 * blocks)  # each block gets a scale and a sum
    return graph("MatMulNBits", *inputs, K=columns, N=rows, bits=bits, block_size=_BLOCK_SIZE, accuracy_level=4)
