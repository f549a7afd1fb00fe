"""The decoder as an ONNX graph, with the inputs and outputs that ONNX Runtime GenAI expects."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
from onnx_ir import DataType

from runtime_cpu.io.onnx_folder import EARLIER_COUNT, EARLIER_LOGITS
from runtime_cpu.ir.decoder import Decoder, InputTransform, Linear, LinearGroup
from targets.onnx.activations import GroupInput
from targets.onnx.attention import attention, positions_of_blocks
from targets.onnx.feed_forward import feed_forward
from targets.onnx.graph import Graph, Value
from targets.onnx.linears import linears
from targets.onnx.products import gather_rows

_END = 2**62
"""A slice's end, past any axis's."""


def build(decoder: Decoder) -> Graph:
    graph = Graph()
    ids = graph.input("input_ids", DataType.INT64, ["batch", "tokens"])
    mask = graph.input("attention_mask", DataType.INT64, ["batch", "total"])
    position_ids = graph.input("position_ids", DataType.INT64, ["batch", "tokens"])
    last_positions = graph.cast(graph("Sub", graph("ReduceSum", mask, [1], keepdims=0), 1), DataType.INT32)
    total_length = graph.cast(graph("Gather", graph("Shape", mask), 1), DataType.INT32)

    residual = _Residual(graph, decoder, _embed(graph, decoder, ids, position_ids))
    blocks = list(decoder.blocks)
    positions = positions_of_blocks(graph, decoder.config, blocks, position_ids, last_positions, total_length)
    for index, block in enumerate(blocks):
        x = residual.normalize(block.mixer.qkv.transform)
        mixed = attention(x, block.config.mixer, block.mixer, index, positions[index])
        residual.add(mixed, block.mixer.output)

        x = residual.normalize(block.feed_forward.gate_up.transform)
        hidden = feed_forward(x, block.config.feed_forward, block.feed_forward)
        residual.add(hidden, block.feed_forward.down)
    _head(graph, decoder, residual)
    return graph


class _Residual:
    """The residual stream, held as `_hidden + _update + _bias` because the next norm's node does the addition."""

    def __init__(self, graph: Graph, decoder: Decoder, embeddings: Value) -> None:
        self._graph = graph
        self._config = decoder.config
        self._hidden = embeddings
        self._update = graph("Sub", embeddings, embeddings)
        self._bias: Value | None = None

    def normalize(self, transform: InputTransform) -> GroupInput:
        """The input of a block's part, or of the head."""
        graph = self._graph
        config = self._config
        operator = "SkipLayerNormalization" if config.layer_norm else "SkipSimplifiedLayerNormalization"
        inputs: list[Value | None] = [self._hidden, self._update, graph.floats(transform.gain)]
        if self._bias:
            inputs += [None, self._bias] if config.layer_norm else [self._bias]  # None for LayerNorm's own bias
        outputs = graph.node(operator, *inputs, outputs=4, epsilon=config.norm_epsilon)
        normalized, mean, inverse_deviation, self._hidden = outputs
        mean.name = inverse_deviation.name = ""  # how ONNX marks an output as unwanted
        return GroupInput(graph, normalized, config.hidden, transform.rotated)

    def add(self, x: Value, group: LinearGroup) -> None:
        """Add the output of a part's last layer, after its own norm if it has one. `x` has the group's gain already."""
        graph = self._graph
        [(name, layer)] = group.linears.items()
        self._bias = None
        if layer.thin and layer.bias is not None and name not in group.norms:  # no product can add this bias
            self._bias = graph.floats(layer.bias)
            group = replace(group, linears={name: replace(layer, bias=None)})
        [update] = linears(GroupInput(graph, x, len(group.transform.gain), group.transform.rotated), group)
        if name in group.norms:
            weight = graph.floats(group.norms[name])
            update = graph("RMSNormalization", update, weight, epsilon=self._config.norm_epsilon)
        self._update = update

    def keep_from(self, start: Value) -> None:
        """Drop the tokens before `start`."""
        self._hidden = self._graph("Slice", self._hidden, start, [_END], [1])
        self._update = self._graph("Slice", self._update, start, [_END], [1])


def _embed(graph: Graph, decoder: Decoder, ids: Value, position_ids: Value) -> Value:
    """[batch, tokens, hidden]. Every band is read at the nearest id that it has, and `Where` keeps the right row."""
    first_band, *later_bands = decoder.embedding
    first_ids = graph("Min", ids, first_band.rows - 1) if later_bands else ids
    rows = gather_rows(graph, first_band, first_ids)
    starts = accumulate(band.rows for band in decoder.embedding[:-1])
    for band, start in zip(later_bands, starts, strict=True):
        reached = graph("Unsqueeze", graph("GreaterOrEqual", ids, start), [2])
        band_ids = graph("Clip", graph("Sub", ids, start), 0, band.rows - 1)
        rows = graph("Where", reached, gather_rows(graph, band, band_ids), rows)

    transform = decoder.embedding_transform
    rows = GroupInput(graph, rows, decoder.config.hidden, transform.rotated).activation(None).value
    embeddings = graph("Mul", rows, graph.floats(transform.gain))
    if decoder.positions:
        return graph("Add", embeddings, gather_rows(graph, decoder.positions, position_ids))
    return embeddings


def _head(graph: Graph, decoder: Decoder, residual: _Residual) -> None:
    """Logits of the last position and, only when asked, of some before it."""
    earlier_count = graph.input(EARLIER_COUNT, DataType.INT64, [1], default=np.zeros(1, np.int64))
    residual.keep_from(graph("Sub", -1, earlier_count))
    bands = {str(index): Linear(((band,),)) for index, band in enumerate(decoder.head or decoder.embedding)}
    x = residual.normalize(decoder.head_transform)
    logits = graph.concat(linears(x, LinearGroup(decoder.head_transform, bands)), -1)
    if decoder.head_bias is not None:
        logits = graph("Add", logits, graph.floats(decoder.head_bias))
    vocab = decoder.config.vocab
    graph.output(graph("Slice", logits, [-1, 0], [_END, vocab], [1, 2]), "logits", ["batch", 1, vocab])
    graph.output(graph("Slice", logits, [0, 0], [-1, vocab], [1, 2]), EARLIER_LOGITS, ["batch", "earlier", vocab])
