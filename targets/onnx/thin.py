"""The thin factors of compact layers as ONNX nodes: for each token, four on an input or an output.

The file holds only the indices of `rest`. Every other list of indices is made from them at load.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runtime_cpu.ir.decoder import ThinFactor
from targets.onnx.activations import GroupInput, LayerInput, SummedInput
from targets.onnx.container import Container
from targets.onnx.graph import Graph, Value
from targets.onnx.products import (
    Product,
    container_of,
    matmul_nbits,
    matrix_rows,
    stacked_products,
    sum_rows,
    zero_rows,
)


def narrow(x: GroupInput, thin: ThinFactor, readers: Sequence[Container | None]) -> LayerInput:
    """z = x[pivots] + A x[rest], after any rotation. `readers` are the containers of the matrices that multiply z.

    Where they need ½ Σz, x brings ½ Σx as extra inputs, and extra rows of A add what that lacks, so it costs no node.
    """
    graph = x.graph
    container = container_of(thin.matrix)
    if container and container.halved and container.bits < 8:
        container = container.widened()  # nothing before it can supply ½ Σ x[rest]
    halved_reader = next((reader for reader in readers if reader and reader.halved), None)
    carries_sum = x.rotated and container is not None and None not in readers
    rotated = x.activation(halved_reader if carries_sum else None)

    rest_indices = graph.array(thin.rest)
    pivot_indices = _pivots(graph, thin, rest_indices, rotated.extra)
    pivots = graph("Gather", rotated.value, pivot_indices, axis=2)
    rest = GroupInput(graph, graph("Gather", rotated.value, rest_indices, axis=2), len(thin.rest), rotated=False)
    if container is None:
        product = stacked_products(graph, rest.activation(None), [Product(thin.matrix)])[0].value
    else:
        stack = [matrix_rows(graph, Product(thin.matrix), container)]
        if rotated.extra:
            sums = sum_rows(graph, thin.matrix, container, rotated.extra_weight, less_inputs=True)
            stack += [sums, zero_rows(graph, rotated.extra - sums.count, rest.width, container.bits)]
        product = matmul_nbits(graph, rest.activation(container), container.bits, stack)

    narrowed = graph("Add", pivots, product)
    if rotated.extra:
        return SummedInput(graph, replace(rotated, value=narrowed, width=thin.rank))
    return GroupInput(graph, narrowed, thin.rank, rotated=False)


def widen(graph: Graph, z: Value, thin: ThinFactor) -> Value:
    """y[pivots] = z and y[rest] = A (gain ⊙ z)."""
    balanced = z if thin.gain is None else graph("Mul", z, graph.floats(thin.gain))
    thin_input = GroupInput(graph, balanced, thin.rank, rotated=False).activation(container_of(thin.matrix))
    [rest] = stacked_products(graph, thin_input, [Product(thin.matrix)])
    rest_indices = graph.array(thin.rest)
    order = graph.concat([_pivots(graph, thin, rest_indices), rest_indices], 0)
    places = graph("ScatterElements", order, order, _range(graph, 0, thin.width))
    return graph("Gather", graph.concat([z, rest.value], -1), places, axis=2)


def _pivots(graph: Graph, thin: ThinFactor, rest_indices: Value, extra: int = 0) -> Value:
    """Their indices, followed by those of `extra` inputs."""
    width = thin.width + extra
    count = len(thin.rest)
    # Sorting, because ONNX Runtime does not fold Compress or NonZero, whose sizes it cannot foresee.
    keys = graph("ScatterElements", _range(graph, 0, width), rest_indices, _range(graph, width, width + count))
    smallest, _ = graph.node("TopK", keys, [width - count], outputs=2, largest=0)
    return smallest


def _range(graph: Graph, start: int, stop: int) -> Value:
    limits = (graph.constant(number, np.int32) for number in (start, stop, 1))
    return graph.once(("range", start, stop), lambda: graph("Range", *limits))
