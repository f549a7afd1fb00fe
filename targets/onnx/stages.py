"""Spread the expansion of the weights over several of ONNX Runtime's optimization passes.

Constant folding keeps every intermediate tensor until its pass ends, and a trellis's are 20 times its codes. Nodes
that depend on a constant which is known only in a later pass wait for that pass, and reuse the memory.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from targets.onnx.graph import Graph, Value

STAGES = 6
"""The optimizer stops after 10 passes."""


def staged(graph: Graph, constants: Sequence[Value]) -> list[Value]:
    """The same tensors, as constants only from some stage on. Calls take the stages in turn."""
    stage = next(graph.once("stage counter", itertools.count)) % STAGES
    if stage == 0:
        return list(constants)
    shape = graph.once(("shape of one", stage), lambda: graph.cast(_one(graph, stage), ir.DataType.INT64))
    return [graph("Expand", constant, shape) for constant in constants]


def _one(graph: Graph, stage: int) -> Value:
    """The constant [1.0], known one pass later for each stage.

    A pass inlines an If whose condition it knows. The branch is a Dropout, which is never folded, and which is removed
    only once it is outside the branch: in the next pass.
    """
    if stage == 0:
        return graph.constant([1], np.float32)

    def branch(name: str, earlier: Value) -> ir.Graph:
        result = Value(name=f"{name}{stage}", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([1]))
        return ir.Graph([], [result], nodes=[ir.node("Dropout", [earlier], outputs=[result])], name=result.name)

    def make() -> Value:
        earlier = _one(graph, stage - 1)
        condition = graph.cast(earlier, ir.DataType.BOOL)
        return graph("If", condition, then_branch=branch("then", earlier), else_branch=branch("else", earlier))

    return graph.once(("one", stage), make)
