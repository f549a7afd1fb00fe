"""Matrix products as MatMulNBits nodes, or as MatMul where the weights are float16, and look-ups of a matrix's rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant.formats import grid
from quant.formats.base import GROUP
from quant.formats.matrix import Matrix, round_up
from targets.onnx.activations import Activation, GroupInput, LayerInput
from targets.onnx.codes import stored_codes, stored_halves, stored_scales
from targets.onnx.container import Container
from targets.onnx.graph import Graph, Value

_BLOCK_SIZE = 64
_SUM_BITS = 8  # how precisely extra rows of a first factor give the sum of its outputs


@dataclass(frozen=True, eq=False)
class Product:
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
class Rows:
    """Container bytes [count, columns / 8, bits], scales [count, 1] and a bias."""

    codes: Value
    scales: Value
    count: int
    bias: Value | None = None


def container_of(matrix: Matrix) -> Container | None:
    return None if matrix.format.is_float else Container.of(matrix.format)


def gather_rows(graph: Graph, matrix: Matrix, ids: Value) -> Value:
    """The rows at `ids` [batch, tokens], as floats [batch, tokens, columns]."""
    if matrix.format.is_float:
        values = graph.cast(graph("Gather", stored_halves(graph, matrix), ids), DataType.FLOAT)
    else:
        values = stored_codes(graph, matrix).rows_as_floats(ids)
    return graph("Mul", values, graph("Gather", stored_scales(graph, matrix), ids))


def shared_input_products(x: LayerInput, products: Sequence[Product]) -> dict[Product, Activation]:
    """In as few nodes as their containers allow, since a small model's time goes mostly to the cost of each node."""
    stacks: dict[tuple[int, bool] | None, list[Product]] = defaultdict(list)
    for product in products:
        container = container_of(product.matrix)
        stacks[(container.bits, container.halved) if container else None].append(product)
    outputs: dict[Product, Activation] = {}
    for stack in stacks.values():
        activation = x.activation(container_of(stack[0].matrix))
        outputs.update(zip(stack, stacked_products(x.graph, activation, stack), strict=True))
    return outputs


def stacked_products(graph: Graph, x: Activation, products: Sequence[Product]) -> list[Activation]:
    """Products that share an input and a container. Quantized ones become one node."""
    container = container_of(products[0].matrix)
    if container is None:
        return [_float_product(graph, x, product) for product in products]
    stack: list[Rows] = []
    widths = []
    for product in products:
        own_rows = [matrix_rows(graph, product)]
        if product.extra_weight:
            own_rows.append(sum_rows(graph, product.matrix, container, product.extra_weight))
        stack += own_rows
        widths.append(sum(rows.count for rows in own_rows))
    values = graph.split(matmul_nbits(graph, x, container.bits, stack), widths)
    return [
        Activation(value, product.matrix.rows, width - product.matrix.rows, product.extra_weight)
        for product, value, width in zip(products, values, widths, strict=True)
    ]


def _float_product(graph: Graph, x: Activation, product: Product) -> Activation:
    matrix = product.matrix
    levels = graph.cast(stored_halves(graph, matrix), DataType.FLOAT)
    weights = graph("Mul", levels, product.gained_scales(graph))
    graph.loaded_bytes += 4 * matrix.rows * matrix.columns
    output = graph("MatMul", x.value, graph("Transpose", weights))
    if bias := product.gained_bias(graph):
        output = graph("Add", output, bias)
    return GroupInput(graph, output, matrix.rows, rotated=False).activation(product.next_container)


def matrix_rows(graph: Graph, product: Product, container: Container | None = None) -> Rows:
    """In the matrix's own container, unless a wider one is given."""
    codes = stored_codes(graph, product.matrix)
    container = container or codes.container
    scales = product.gained_scales(graph)
    if container.unit != 1:
        scales = graph("Mul", scales, graph.constant(container.unit, np.float32))
    return Rows(codes.expanded_into(container), scales, product.matrix.rows, product.gained_bias(graph))


def sum_rows(graph: Graph, first: Matrix, container: Container, extra_weight: int, less_inputs: bool = False) -> Rows:
    """Rows whose outputs, times `extra_weight`, add up to ½ Σz for z = first @ x, or with `less_inputs` to ½ (Σz - Σx).

    Each row rounds what the earlier ones left, so that together they have `_SUM_BITS` bits.
    """
    count = max(_SUM_BITS // container.bits, 1)
    largest_code = 2**container.bits - 1
    zero = container.zero - 0.5 if container.halved else container.zero
    largest_level = container.zero if container.halved else container.zero - 0.5

    @cache
    def codes_and_scales() -> tuple[NDArray, NDArray]:
        column_sums = first.dense().sum(0, dtype=np.float64)
        if less_inputs:
            column_sums -= 1
        remainder = column_sums * 0.5 / extra_weight
        codes = np.empty((count, len(remainder)), np.uint8)
        scales = np.empty(count)
        for row in range(count):
            scales[row] = np.abs(remainder).max() / largest_level + 1e-30
            codes[row] = np.clip(np.rint(remainder / scales[row] + zero), 0, largest_code)
            remainder -= (codes[row] - float(zero)) * scales[row]
        return grid.encode(codes.reshape(count, -1, GROUP), container.bits), scales

    codes = graph.weight((count, first.columns // GROUP, container.bits), np.uint8, lambda: codes_and_scales()[0])
    scales = graph.weight((count, 1), np.float32, lambda: codes_and_scales()[1])
    return Rows(codes, scales, count)


def zero_rows(graph: Graph, count: int, columns: int, bits: int) -> Rows:
    def make() -> Rows:
        codes = graph("Expand", graph.constant(0, np.uint8), [count, columns // GROUP, bits])
        return Rows(codes, graph("ConstantOfShape", [count, 1]), count)

    return graph.once(("zero rows", count, columns, bits), make)


def matmul_nbits(graph: Graph, x: Activation, bits: int, stack: Sequence[Rows]) -> Value:
    rows = sum(part.count for part in stack)
    columns = x.width + x.extra
    block_size = _BLOCK_SIZE // 2 if columns <= _BLOCK_SIZE // 2 else _BLOCK_SIZE
    padded_columns = round_up(columns, block_size)
    blocks = padded_columns // block_size

    codes = graph.concat([part.codes for part in stack], 0)
    if padded_columns > x.width:  # the padding holds the weights of the extra inputs
        extra_codes = grid.encode(np.full(GROUP, 2 ** (bits - 1) + x.extra_weight, np.uint8), bits)
        filler = graph.constant(extra_codes[0], np.uint8)
        codes = graph("Pad", codes, [0, 0, 0, 0, (padded_columns - x.width) // GROUP, 0], filler)
    codes = graph("Reshape", codes, [rows, -1, block_size * bits // 8])
    scales = graph("Expand", graph.concat([part.scales for part in stack], 0), [1, blocks])
    inputs: list[Value | None] = [x.value, codes, scales]
    if any(part.bias for part in stack):
        biases = [part.bias or graph("ConstantOfShape", [part.count]) for part in stack]
        inputs += [None, None, graph.concat(biases, 0)]  # no zero points and no group indices

    graph.loaded_bytes += rows * (padded_columns * bits // 8 + 8 * blocks)  # each block gets a scale and a sum
    return graph("MatMulNBits", *inputs, K=columns, N=rows, bits=bits, block_size=block_size, accuracy_level=4)
