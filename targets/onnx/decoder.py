"""The decoder as an ONNX graph, with the inputs and outputs that ONNX Runtime GenAI expects."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from quant.formats.matrix import Matrix
from runtime_cpu.io.onnx_folder import EARLIER_COUNT, EARLIER_LOGITS, PAST, PRESENT
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear, LowRankCache
from targets.onnx.activations import Source
from targets.onnx.codes import stored_codes, stored_halves, stored_scales
from targets.onnx.graph import Graph, Value
from targets.onnx.products import linears

_END = 2**62


def build(decoder: Decoder) -> Graph:
    return _Builder(decoder).graph


class _Builder:
    def __init__(self, decoder: Decoder) -> None:
        self.graph = graph = Graph()
        self.decoder, self.config = decoder, decoder.config
        ids = graph.input("input_ids", DataType.INT64, ["batch", "tokens"])
        mask = graph.input("attention_mask", DataType.INT64, ["batch", "total"])
        positions = graph.input("position_ids", DataType.INT64, ["batch", "tokens"])
        self.last_positions = graph.cast(graph("Sub", graph("ReduceSum", mask, [1], keepdims=0), 1), DataType.INT32)
        self.total = graph.cast(graph("Gather", graph("Shape", mask), 1), DataType.INT32)
        # The residual is always `hidden` + `update`: the sum is fused into the next norm.
        self.hidden = self._embed(ids)
        if decoder.positions:
            self.hidden = graph("Add", self.hidden, self._band_rows(decoder.positions, positions))
        self.update = graph("Sub", self.hidden, self.hidden)
        blocks = list(decoder.blocks)
        for index, (block, turns) in enumerate(zip(blocks, self._turns(blocks, positions), strict=True)):
            self._attention(block, index, turns)
            self._mlp(block)
        self._head()

    def _normed(self, inlet: InputTransform) -> Source:
        graph, config = self.graph, self.config
        kind = "SkipLayerNormalization" if config.centred else "SkipSimplifiedLayerNormalization"
        normed, *unused, self.hidden = graph.many(
            4, kind, self.hidden, self.update, graph.floats(inlet.gain), epsilon=config.norm_epsilon
        )
        for statistic in unused:
            statistic.name = ""
        return Source(graph, normed, config.hidden, inlet.rotated)

    def _own_norm(self, block: Block, name: str, x: Value) -> Value:
        """A layer's output after its own norm, if it has one."""
        graph, weight = self.graph, block.norms.get(name)
        if weight is None:
            return x
        if name not in ("q", "k"):
            return graph("RMSNormalization", x, graph.floats(weight), epsilon=self.config.norm_epsilon)
        heads = graph("Reshape", x, [0, 0, -1, len(weight)])
        heads = graph("RMSNormalization", heads, graph.floats(weight), epsilon=self.config.head_norm_epsilon)
        return graph("Reshape", heads, [0, 0, -1])

    def _embed(self, ids: Value) -> Value:
        graph, table, outlet = self.graph, self.decoder.embedding, self.decoder.embedding_transform
        rows = self._band_rows(table[0], graph("Min", ids, table[0].rows - 1) if table[1:] else ids)
        for band, start in zip(table[1:], accumulate(band.rows for band in table), strict=False):
            inside = graph("Unsqueeze", graph("GreaterOrEqual", ids, start), [2])
            own = graph("Clip", graph("Sub", ids, start), 0, band.rows - 1)
            rows = graph("Where", inside, self._band_rows(band, own), rows)
        rows = Source(graph, rows, self.config.hidden, outlet.rotated).activation(None).value
        return graph("Mul", rows, graph.floats(outlet.gain))

    def _band_rows(self, band: Matrix, ids: Value) -> Value:
        graph = self.graph
        if band.format.is_float:
            values = graph.cast(graph("Gather", stored_halves(graph, band), ids), DataType.FLOAT)
        else:
            values = stored_codes(graph, band).rows_as_floats(ids)
        return graph("Mul", values, graph("Gather", stored_scales(graph, band), ids))

    def _turns(self, blocks: list[Block], positions: Value) -> list[tuple[Value, ...]]:
        """Each block's cosines and sines for just these positions, so that no table grows with the context."""
        graph, config, turns = self.graph, self.config, dict[int, tuple[Value, ...]]()
        if config.learned_positions:
            return [()] * len(blocks)
        times = graph("Unsqueeze", graph.cast(positions, DataType.FLOAT), [2])
        for frequencies, amplitude in dict.fromkeys(map(config.rope, range(len(blocks)))):
            rates = graph.constant(frequencies, np.float32)
            if config.long_threshold:
                long = graph("Greater", self.total, graph.constant(config.long_threshold, np.int32))
                rates = graph("Where", long, graph.constant(config.long_frequencies, np.float32), rates)
            angles = graph("Mul", times, rates)
            whole = graph("Cos", angles), graph("Sin", angles)
            if amplitude != 1:
                sizes = graph.constant(np.where(np.array(frequencies) > 0, amplitude, 1), np.float32)
                whole = graph("Mul", whole[0], sizes), graph("Mul", whole[1], sizes)
            users = [index for index in range(len(blocks)) if config.rope(index) == (frequencies, amplitude)]
            turns |= dict.fromkeys(users, whole)
            if lists := {index: latent.pairs for index in users if (latent := blocks[index].low_rank_cache)}:
                pairs, widths = graph.array(np.concatenate([*lists.values()])), [len(each) for each in lists.values()]
                picked = zip(
                    *(graph.split(graph("Gather", part, pairs, axis=2), widths) for part in whole), strict=True
                )
                turns |= dict(zip(lists, picked, strict=True))
        return [turns[index] for index in range(len(blocks))]

    def _attention(self, block: Block, index: int, turns: tuple[Value, ...]) -> None:
        graph, config, latent, cache = self.graph, self.config, block.low_rank_cache, block.cache_shape
        layers = [block.linears[name] for name in config.readers["attention"]]
        queries, keys, values = linears(self._normed(block.transforms["attention"]), layers)
        queries, keys = self._own_norm(block, "q", queries), self._own_norm(block, "k", keys)
        if latent:
            queries = self._grouped(queries, config.kv_heads, config.head_dim, self._blends(latent, latent.mix))
            if latent.blend is not None:
                blends = graph("Reshape", self._blends(latent, latent.blend), [cache.heads, -1, cache.width])
                keys = self._grouped(keys, cache.heads, config.kv_heads // cache.heads * config.head_dim, blends)
        if turns:
            queries = graph("RotaryEmbedding", queries, *turns, interleaved=1, num_heads=config.heads)
            keys = graph("RotaryEmbedding", keys, *turns, interleaved=1, num_heads=cache.heads)
        kinds = "key", "value"
        past = [
            graph.input(PAST % (index, kind), DataType.FLOAT, ["batch", cache.heads, "past", cache.width])
            for kind in kinds
        ]
        attended, *present = graph.many(
            3,
            "GroupQueryAttention",
            *(queries, keys, values, *past, self.last_positions, self.total),
            num_heads=config.heads,
            kv_num_heads=cache.heads,
            scale=config.attention_scale,
            **({"local_window_size": config.window(index)} if config.window(index) else {}),
        )
        for kind, value in zip(kinds, present, strict=True):
            graph.output(value, PRESENT % (index, kind), ["batch", cache.heads, "present", cache.width])
        if latent:
            attended = self._grouped(
                attended, config.kv_heads, cache.width, self._expansion(latent.expansion, cache.width)
            )
        inlet = block.transforms["attended"]
        source = Source(graph, graph("Mul", attended, graph.floats(inlet.gain)), len(inlet.gain), inlet.rotated)
        self.update = self._own_norm(block, "o", *linears(source, [block.linears["o"]]))

    def _grouped(self, x: Value, groups: int, width: int, matrices: Value) -> Value:
        """Multiply each head's vector by its group's matrix, of [groups, width, new width]."""
        heads = self.graph("Reshape", x, [0, 0, groups, -1, width])
        return self.graph("Reshape", self.graph("MatMul", heads, matrices), [0, 0, -1])

    def _blends(self, latent: LowRankCache, weights: NDArray) -> Value:
        """A sparse mix or blend as dense matrices, built at load: a 2 × 2 block for each cached channel."""
        graph, config = self.graph, self.config
        real, imaginary = weights[:, 0::2], weights[:, 1::2]
        blocks = np.stack([np.stack([real, imaginary], -1), np.stack([-imaginary, real], -1)], 1)[:, None]
        every_pair = graph.constant(np.arange(config.head_dim // 2)[:, None, None, None], np.int32)
        chosen = graph.cast(graph("Equal", every_pair, graph.array(latent.pairs[:, None])), DataType.FLOAT)
        return graph("Reshape", graph("Mul", chosen, graph.array(blocks)), [config.kv_heads, config.head_dim, -1])

    def _expansion(self, matrix: Matrix, width: int) -> Value:
        graph = self.graph
        rows = self._band_rows(matrix, graph.constant(np.arange(matrix.rows).reshape(self.config.kv_heads, -1)))
        return graph("Transpose", graph("Slice", rows, [0], [width], [2]), perm=[0, 2, 1])

    def _mlp(self, block: Block) -> None:
        graph, inlet = self.graph, block.transforms["gated"]
        layers = [block.linears[name] for name in self.config.readers["mlp"]]
        source, gain, activation = (
            self._normed(block.transforms["mlp"]),
            graph.floats(inlet.gain),
            self.config.activation,
        )
        if activation == "relu":
            gated = graph("Mul", graph("Relu", *linears(source, layers)), gain)
        else:
            gate, up = linears(source, layers, last_gain=gain)
            # With α = 1, QuickGelu is SiLU.
            gate = (
                graph("QuickGelu", gate, alpha=1.0) if activation == "silu" else graph("Gelu", gate, approximate="tanh")
            )
            gated = graph("Mul", gate, up)
        source = Source(graph, gated, len(inlet.gain), inlet.rotated)
        self.update = self._own_norm(block, "down", *linears(source, [block.linears["down"]]))

    def _head(self) -> None:
        """Logits of the last position and, only when asked, of some before it."""
        graph, decoder, vocab = self.graph, self.decoder, self.config.vocab
        start = graph("Sub", -1, graph.input(EARLIER_COUNT, DataType.INT64, [1], default=np.zeros(1, np.int64)))
        self.hidden, self.update = (graph("Slice", part, start, [_END], [1]) for part in (self.hidden, self.update))
        bands = [Linear(((band,),)) for band in decoder.head or decoder.embedding]
        logits = graph.concat(linears(self._normed(decoder.head_transform), bands), -1)
        if decoder.head_bias is not None:
            logits = graph("Add", logits, graph.floats(decoder.head_bias))
        graph.output(graph("Slice", logits, [-1, 0], [_END, vocab], [1, 2]), "logits", ["batch", 1, vocab])
        graph.output(graph("Slice", logits, [0, 0], [-1, vocab], [1, 2]), EARLIER_LOGITS, ["batch", "earlier", vocab])
