"""Plan one block's attention, and lay out the cache."""

import numpy as np

from quant.formats import STEP_COLUMNS
from runtime_cpu.kernels.dsl.compiler import ensure, fallible, kernel
from runtime_cpu.kernels.dsl.memory import Record, pointer, record
from runtime_cpu.kernels.ops.floats import LANES, greater, smaller
from runtime_cpu.kernels.plan.arena import ATTENDED, MIXED, PARTIALS, QUERIES, buffer, pages, rounded, small, stride_of
from runtime_cpu.kernels.plan.directory import DAMAGED, find, integer_at, named, part, required
from runtime_cpu.kernels.plan.layers import LAYERS, NORM, OUT, K, Q, from_residual, inlet, onto_residual
from runtime_cpu.kernels.plan.stages import cut, flush, over_tokens, queue, reserve, source, stage
from runtime_cpu.kernels.records import ATTENTION, CHUNK, ENGINE, PLAN, Kind

ATTENTION_BYTES = ATTENTION.itemsize
_PAIRS, _MIX, _BLEND, _EXPANSION = (part(f".cache.{name}") for name in ("pairs", "mix", "blend", "expansion"))
_ATTENTION, _ATTENDED = part(".attention"), part(".attended")
_TURN, _CHUNKS, _MERGE, _TOKENS = map(int, (Kind.TURN, Kind.ATTEND_CHUNKS, Kind.MERGE, Kind.ATTEND_TOKENS))


@kernel
def _spec(plan: Record, index: int) -> Record:
    return record(plan.attention + index * ATTENTION_BYTES, ATTENTION)


@fallible
def _read_cache(engine: Record, block: int, index: int, spec: Record) -> bool:
    """Fill in the cache's shape and how queries meet it. Returns whether it is low-rank."""
    pairs, size = find(engine, named(block, _PAIRS))
    spec.cache_heads, spec.width = integer_at(engine.cache_heads, index), size >> 1 if pairs else engine.head_dim
    ensure(spec.cache_heads > 0 and engine.kv_heads % spec.cache_heads == 0, DAMAGED)
    ensure(pairs != 0 or spec.cache_heads == engine.kv_heads, DAMAGED)
    width, weights = spec.width, 4 * engine.kv_heads * spec.width
    ensure(0 < width <= engine.kv_heads // spec.cache_heads * engine.head_dim and width % LANES == 0, DAMAGED)
    mix = required(engine, named(block, _MIX), weights) if pairs else 0
    spec.blend = required(engine, named(block, _BLEND), weights) if pairs and engine.head_norms else 0
    spec.pairs, spec.mix = small(engine, 2 * width), small(engine, weights)
    for i in range(width >> 1):  # a copy, since the checked indices must not change under us
        pair = np.int64(pointer(pairs, np.int32)[i]) if pairs else i
        ensure(0 <= pair < engine.head_dim >> 1, DAMAGED)
        pointer(spec.pairs, np.int32)[i] = pair
    for i in range(weights >> 2):
        weight = pointer(mix, np.float32)[i] if pairs else np.float32(1 - i % 2)
        pointer(spec.mix, np.float32)[i] = weight * np.float32(engine.attention_scale)
    return pairs != 0


@fallible
def plan_attention(plan: Record, block: int, index: int, turns: int) -> None:
    engine, spec, address = record(plan.engine, ENGINE), _spec(plan, index), plan.attention + index * ATTENTION_BYTES
    heads, head_dim, low_rank = engine.heads, engine.head_dim, _read_cache(engine, block, index, spec)
    spec.heads, spec.kv_heads, spec.head_dim, spec.epsilon = heads, engine.kv_heads, head_dim, engine.head_norm_epsilon
    spec.window = integer_at(engine.windows, index) if engine.windows else 0
    spec.turns = turns + (4 * head_dim if spec.window and engine.local_frequencies else 0)
    keys = values = spec.cache_heads * spec.width
    if engine.head_norms:
        keys = engine.kv_heads * head_dim
        spec.query_norm = required(engine, named(named(block, LAYERS[Q]), NORM), 2 * head_dim)
        spec.key_norm = required(engine, named(named(block, LAYERS[K]), NORM), 2 * head_dim)
    spec.source = from_residual(plan, block, named(block, _ATTENTION), Q, (heads * head_dim, keys, values))
    spec.stride = stride_of(heads * head_dim + keys + values)
    spec.queries, spec.queries_stride = buffer(plan, QUERIES, heads * spec.width), stride_of(heads * spec.width)
    attended, stride = buffer(plan, ATTENDED, heads * head_dim), stride_of(heads * head_dim)
    spec.out_width = rounded(spec.width, STEP_COLUMNS) if low_rank else head_dim
    spec.out = buffer(plan, MIXED, heads * spec.out_width) if low_rank else attended
    spec.out_stride = stride_of(heads * spec.out_width)

    partials = rounded(engine.context, CHUNK) // CHUNK * heads * (spec.width + LANES)
    reserve(engine, 4 * greater(heads * CHUNK, (engine.kv_heads + 1) * spec.width), 4 * partials)
    over_tokens(plan, _TURN, address, 1)
    if plan.tokens == 1:
        spec.partials = buffer(plan, PARTIALS, partials)
        stage(plan, _CHUNKS, address, 1, engine.threads)
        stage(plan, _MERGE, address, 1, smaller(engine.threads, heads))
    else:
        over_tokens(plan, _TOKENS, address, 1)
    for head in range(heads if low_rank else 0):
        mixed = source(plan, spec.out + 4 * head * spec.out_width, spec.out_stride, spec.out_width)
        product = queue(plan, named(block, _EXPANSION), engine.kv_heads * head_dim, mixed, 0, stride)
        cut(product, head * engine.kv_heads // heads * head_dim // LANES, head_dim // LANES)
        product.out = attended + 4 * head * head_dim
    flush(plan)
    onto_residual(plan, block, OUT, inlet(plan, named(block, _ATTENDED), attended, stride, heads * head_dim))


@fallible
def place_cache(engine: Record) -> None:
    """Chunks of positions come first in memory, so a short chat touches only the start of the allocation. A model
    with no quantized layer is the exact reference, and keeps float32."""
    single, batch, item_bytes = record(engine.single, PLAN), record(engine.batch, PLAN), 2 if engine.quantized else 4
    for index in range(engine.blocks):
        _spec(single, index).cache = CHUNK * engine.kv_bytes_per_token
        engine.kv_bytes_per_token += 2 * _spec(single, index).cache_heads * _spec(single, index).width * item_bytes
    cache = pages(engine, rounded(engine.context, CHUNK) * engine.kv_bytes_per_token)
    for index in range(engine.blocks):
        one, many = _spec(single, index), _spec(batch, index)
        one.cache = many.cache = cache + one.cache
        one.chunk_stride = many.chunk_stride = CHUNK * engine.kv_bytes_per_token
        one.item_bytes = many.item_bytes = item_bytes
