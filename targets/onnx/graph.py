"""A small builder over onnx-ir. Weights are registered by shape, and computed only when the file is written."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from quant.formats.matrix import round_up
from runtime_cpu.io.onnx_folder import DATA_FILE

IR_VERSION = 10
OPSET = 23
ALIGNMENT = 64
_MICROSOFT_OPERATORS = {
    "GroupQueryAttention",
    "MatMulNBits",
    "QuickGelu",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
}

Value = ir.Value


@dataclass(frozen=True)
class Stored:
    """A tensor of the external data file."""

    offset: int
    compute: Callable[[], NDArray]


class Graph:
    """`graph("Add", a, b)` appends a node and returns its output."""

    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], name="svdllm", opset_imports={"": OPSET, "com.microsoft": 1})
        self.stored: list[Stored] = []
        self.data_bytes = 0
        self.loaded_bytes = 0
        """What the matrices take once the runtime has expanded them."""
        self._shared: dict[Hashable, Any] = {}
        self._name_count = 0

    def _name(self) -> str:
        """Short, because names are a good part of the file."""
        self._name_count += 1
        return f"_{self._name_count:x}"

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned when this key was first given."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _initializer(self, tensor: Any) -> Value:
        value = Value(name=tensor.name, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def constant(self, values: Any, dtype: DTypeLike = np.int64) -> Value:
        """A small constant, kept in the graph itself."""
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        return self.once(key, lambda: self._initializer(ir.tensor(array, name=self._name())))

    def weight(self, shape: Sequence[int], dtype: DTypeLike, compute: Callable[[], NDArray]) -> Value:
        """A tensor in the external data file."""
        kind = np.dtype(dtype)
        length = math.prod(shape) * kind.itemsize
        element = ir.DataType.from_numpy(kind)
        tensor = ir.ExternalTensor(
            DATA_FILE, self.data_bytes, length, element, shape=ir.Shape(shape), name=self._name()
        )
        self.stored.append(Stored(self.data_bytes, lambda: np.ascontiguousarray(compute(), kind).reshape(shape)))
        self.data_bytes += round_up(length, ALIGNMENT)
        return self._initializer(tensor)

    def array(self, values: NDArray) -> Value:
        return self.weight(values.shape, values.dtype, lambda: values)

    def floats(self, values: NDArray) -> Value:
        """Stored as they are, and float32 from load time on."""
        return self.cast(self.array(values), ir.DataType.FLOAT)

    def input(self, name: str, dtype: ir.DataType, shape: list[int | str], default: NDArray | None = None) -> Value:
        value = Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self.graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(default, name=name)
            self.graph.register_initializer(value)
        return value

    def output(self, value: Value, name: str, shape: list[int | str]) -> None:
        value.name = name
        value.type = ir.TensorType(ir.DataType.FLOAT)
        value.shape = ir.Shape(shape)
        self.graph.outputs.append(value)

    def node(self, operator: str, *inputs: Any, outputs: int, **attributes: Any) -> Sequence[Value]:
        """Add a node with this many outputs. Inputs that are not values become int64 constants."""
        values = [item if item is None or isinstance(item, Value) else self.constant(item) for item in inputs]
        results = [Value(name=self._name()) for _ in range(outputs)]
        domain = "com.microsoft" if operator in _MICROSOFT_OPERATORS else ""
        node = ir.node(operator, values, attributes, domain=domain, outputs=results)
        self.graph.append(node)
        node.name = None  # the graph has just named it, and nothing needs the name
        return results

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        return self.node(operator, *inputs, outputs=1, **attributes)[0]

    def cast(self, value: Value, dtype: ir.DataType) -> Value:
        return self("Cast", value, to=int(dtype))

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        return self("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    def split(self, value: Value, widths: Sequence[int]) -> Sequence[Value]:
        return self.node("Split", value, widths, outputs=len(widths), axis=-1) if len(widths) > 1 else [value]

    def serialize(self) -> bytes:
        model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name="svdllm-export")
        return ir.to_proto(model).SerializeToString()
