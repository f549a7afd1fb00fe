"""A group's linear layers as products: whole, in segments of plain factors, or in compact factors."""

from runtime_cpu.ir.decoder import Linear, LinearGroup
from targets.onnx.activations import Activation, GroupInput
from targets.onnx.graph import Graph, Value
from targets.onnx.products import Product, container_of, shared_input_products, stacked_products
from targets.onnx.thin import narrow, widen


def linears(x: GroupInput, group: LinearGroup, last_gain: Value | None = None) -> list[Value]:
    """The outputs of the group's layers, in order. `x` has the group's gain. `last_gain` multiplies the last output."""
    graph = x.graph
    layers = list(group.linears.values())
    gains = [*(None for _ in layers[:-1]), last_gain]
    segments_of_layers = [_segments(layer, gain) for layer, gain in zip(layers, gains, strict=True)]
    first_products = [segment[0] for segments in segments_of_layers for segment in segments]
    thin = group.transform.thin
    layer_input = narrow(x, thin, [container_of(product.matrix) for product in first_products]) if thin else x
    first_outputs = shared_input_products(layer_input, first_products)

    outputs = []
    for layer, gain, segments in zip(layers, gains, segments_of_layers, strict=True):
        parts = []
        for first, *second in segments:
            part = first_outputs[first]
            if second:
                [part] = stacked_products(graph, part, second)
            parts.append(part)
        outputs.append(_output(graph, layer, gain, parts))
    return outputs


def _segments(layer: Linear, gain: Value | None) -> list[list[Product]]:
    """The products of each segment, first to last, apart from a thin factor. The first segment adds the bias."""
    if layer.thin:
        [[first]] = layer.segments
        return [[Product(first)]]
    segments = []
    for index, (*first_factors, last) in enumerate(layer.segments):
        products = [Product(factor, next_container=container_of(last)) for factor in first_factors]
        bias = layer.bias if index == 0 else None
        segments.append([*products, Product(last, bias, gain)])
    return segments


def _output(graph: Graph, layer: Linear, gain: Value | None, parts: list[Activation]) -> Value:
    """From the outputs of the layer's segments."""
    if not layer.thin:
        return graph("Sum", *(part.value for part in parts)) if len(parts) > 1 else parts[0].value
    # The first factor cannot add the bias: a large one would drown the thin factor's input as it is rounded to int8.
    output = widen(graph, parts[0].value, layer.thin)
    if layer.bias is not None:
        output = graph("Add", output, graph.floats(layer.bias))
    return graph("Mul", output, gain) if gain else output
