"""An attention mixer as ONNX nodes, with its RoPE and its cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx_ir import DataType

from runtime_cpu.io.onnx_folder import PAST, PRESENT
from runtime_cpu.ir.config import AttentionConfig, CacheShape, Config, Rope
from runtime_cpu.ir.decoder import Attention, Block, LowRankCache
from targets.onnx.activations import GroupInput
from targets.onnx.graph import Graph, Value
from targets.onnx.linears import linears
from targets.onnx.products import gather_rows

type CosSin = tuple[Value, Value]
"""Of RoPE's angles, each [batch, tokens, pairs]."""


@dataclass(frozen=True)
class Positions:
    """Where the new tokens stand, in the forms that one block's operators take."""

    last: Value
    """[batch]: the position of each sequence's last token."""
    total_length: Value
    cos_sin: CosSin | None
    """None in a model with learned positions."""


def positions_of_blocks(
    graph: Graph, config: Config, blocks: Sequence[Block], position_ids: Value, last: Value, total_length: Value
) -> list[Positions]:
    """Angles are computed for just the new tokens, so nothing grows with the context, and once for each RoPE."""
    if config.learned_positions:
        return [Positions(last, total_length, None) for _ in blocks]
    blocks_of: dict[Rope, list[int]] = defaultdict(list)
    for index, block in enumerate(blocks):
        blocks_of[block.config.mixer.rope].append(index)

    times = graph("Unsqueeze", graph.cast(position_ids, DataType.FLOAT), [2])
    cos_sin: dict[int, CosSin] = {}
    for rope, indices in blocks_of.items():
        all_pairs = _cos_sin(graph, rope, times, total_length)
        cos_sin |= dict.fromkeys(indices, all_pairs)
        cached_pairs = {index: cache.pairs for index in indices if (cache := blocks[index].low_rank_cache)}
        if cached_pairs:
            cos_sin |= _select_pairs(graph, all_pairs, cached_pairs)
    return [Positions(last, total_length, cos_sin[index]) for index in range(len(blocks))]


def _cos_sin(graph: Graph, rope: Rope, times: Value, total_length: Value) -> CosSin:
    frequencies = graph.constant(rope.frequencies, np.float32)
    if rope.long_threshold:
        is_long = graph("Greater", total_length, graph.constant(rope.long_threshold, np.int32))
        frequencies = graph("Where", is_long, graph.constant(rope.long_frequencies, np.float32), frequencies)
    angles = graph("Mul", times, frequencies)
    cos = graph("Cos", angles)
    sin = graph("Sin", angles)
    if rope.amplitude == 1:
        return cos, sin
    amplitudes = graph.constant(np.where(np.array(rope.frequencies) > 0, rope.amplitude, 1), np.float32)
    return graph("Mul", cos, amplitudes), graph("Mul", sin, amplitudes)


def _select_pairs(graph: Graph, all_pairs: CosSin, pairs_of: dict[int, NDArray[np.int32]]) -> dict[int, CosSin]:
    """The pairs that each block's low-rank cache keeps. One Gather and one Split serve all blocks."""
    selection = graph.array(np.concatenate(list(pairs_of.values())))
    widths = [len(pairs) for pairs in pairs_of.values()]
    cosines, sines = (graph.split(graph("Gather", part, selection, axis=2), widths) for part in all_pairs)
    return {index: (cos, sin) for index, cos, sin in zip(pairs_of, cosines, sines, strict=True)}


def attention(x: GroupInput, config: AttentionConfig, weights: Attention, index: int, positions: Positions) -> Value:
    """The input of layer `o` in block `index`, times its gain: [batch, tokens, heads × head_dim]."""
    graph = x.graph
    low_rank = weights.low_rank_cache
    cache = low_rank.shape if low_rank else config.full_cache

    queries, keys, values = linears(x, weights.qkv)
    if config.qk_norm:
        queries = _normalize_heads(graph, queries, weights.qkv.norms["q"], config.qk_norm_epsilon)
        keys = _normalize_heads(graph, keys, weights.qkv.norms["k"], config.qk_norm_epsilon)
    if low_rank:
        queries, keys = _to_cache_width(graph, config, low_rank, queries, keys)
    if positions.cos_sin:
        queries = graph("RotaryEmbedding", queries, *positions.cos_sin, interleaved=1, num_heads=config.heads)
        keys = graph("RotaryEmbedding", keys, *positions.cos_sin, interleaved=1, num_heads=cache.heads)
    attended = _attend(graph, config, cache, index, (queries, keys, values), positions)
    if low_rank:
        attended = _to_head_width(graph, config, low_rank, attended)
    return graph("Mul", attended, graph.floats(weights.output.transform.gain))


def _normalize_heads(graph: Graph, x: Value, weight: NDArray[np.float16], epsilon: float) -> Value:
    heads = graph("Reshape", x, [0, 0, -1, len(weight)])
    heads = graph("RMSNormalization", heads, graph.floats(weight), epsilon=epsilon)
    return graph("Reshape", heads, [0, 0, -1])


def _attend(
    graph: Graph, config: AttentionConfig, cache: CacheShape, index: int, qkv: Sequence[Value], positions: Positions
) -> Value:
    """Attention over the cached and the new tokens. The block's cache is an input and an output of the graph."""
    past_keys = graph.input(PAST % (index, "key"), DataType.FLOAT, ["batch", cache.heads, "past", cache.width])
    past_values = graph.input(PAST % (index, "value"), DataType.FLOAT, ["batch", cache.heads, "past", cache.width])
    attributes = {"num_heads": config.heads, "kv_num_heads": cache.heads, "scale": config.scale}
    if config.window:
        attributes["local_window_size"] = config.window
    inputs = *qkv, past_keys, past_values, positions.last, positions.total_length
    attended, keys, values = graph.node("GroupQueryAttention", *inputs, outputs=3, **attributes)
    graph.output(keys, PRESENT % (index, "key"), ["batch", cache.heads, "present", cache.width])
    graph.output(values, PRESENT % (index, "value"), ["batch", cache.heads, "present", cache.width])
    return attended


def _to_cache_width(
    graph: Graph, config: AttentionConfig, low_rank: LowRankCache, queries: Value, keys: Value
) -> tuple[Value, Value]:
    mix = _pair_matrices(graph, config, low_rank, low_rank.mix)
    queries = _multiply_heads(graph, queries, config.kv_heads, config.head_dim, mix)
    if low_rank.blend is not None:  # otherwise layer k gives blended keys
        cache = low_rank.shape
        blend = _pair_matrices(graph, config, low_rank, low_rank.blend)
        blend = graph("Reshape", blend, [cache.heads, -1, cache.width])
        group_width = config.kv_heads // cache.heads * config.head_dim
        keys = _multiply_heads(graph, keys, cache.heads, group_width, blend)
    return queries, keys


def _to_head_width(graph: Graph, config: AttentionConfig, low_rank: LowRankCache, attended: Value) -> Value:
    width = low_rank.shape.width
    row_ids = graph.constant(np.arange(low_rank.expansion.rows).reshape(config.kv_heads, -1))
    rows = gather_rows(graph, low_rank.expansion, row_ids)  # [kv_heads, head_dim, padded width]
    expansion = graph("Transpose", graph("Slice", rows, [0], [width], [2]), perm=[0, 2, 1])
    return _multiply_heads(graph, attended, config.kv_heads, width, expansion)


def _multiply_heads(graph: Graph, x: Value, groups: int, width: int, matrices: Value) -> Value:
    """Each head's vector times its group's matrix. `matrices` is [groups, width, new width]."""
    heads = graph("Reshape", x, [0, 0, groups, -1, width])
    return graph("Reshape", graph("MatMul", heads, matrices), [0, 0, -1])


def _pair_matrices(graph: Graph, config: AttentionConfig, low_rank: LowRankCache, weights: NDArray) -> Value:
    """A mix or a blend as matrices [kv_heads, head_dim, width], which the runtime builds at load.

    Cached channel c takes pair `pairs[c]` times a + bi, which is the 2 × 2 block [[a, b], [-b, a]].
    """
    real = weights[:, 0::2]
    imaginary = weights[:, 1::2]
    upper_rows = np.stack([real, imaginary], -1)
    lower_rows = np.stack([-imaginary, real], -1)
    blocks = np.stack([upper_rows, lower_rows], 1)[:, None]  # [kv_heads, 1, 2, channels, 2]
    every_pair = graph.constant(np.arange(config.head_dim // 2)[:, None, None, None], np.int32)
    is_taken = graph("Equal", every_pair, graph.array(low_rank.pairs[:, None]))  # [pairs, 1, channels, 1]
    matrices = graph("Mul", graph.cast(is_taken, DataType.FLOAT), graph.array(blocks))
    return graph("Reshape", matrices, [config.kv_heads, config.head_dim, -1])
