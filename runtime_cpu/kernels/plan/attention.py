"""Plan a block's attention mixer, and lay out the KV cache."""

import numpy as np

from quant.formats import STEP_COLUMNS, TILE_ROWS
from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import address_of, pointer, record
from runtime_cpu.kernels.ops.floats import LANES, greater, smaller
from runtime_cpu.kernels.plan.directory import find, integer_at, required
from runtime_cpu.kernels.plan.inputs import plain_input, residual_input, transformed_input
from runtime_cpu.kernels.plan.linear import plan_residual_update, queue_linear, queue_thin_input
from runtime_cpu.kernels.plan.matmuls import flush_matmuls, keep_tiles, queue_matmul
from runtime_cpu.kernels.plan.memory import (
    Purpose,
    allocate,
    allocate_pages,
    buffer,
    reserve_scratch,
    round_up,
    stride_of,
)
from runtime_cpu.kernels.plan.names import child
from runtime_cpu.kernels.plan.stages import add_stage, add_stage_over_tokens
from runtime_cpu.kernels.records import CHUNK, Attention, Engine, Plan, Status, TaskKind


@fallible
def _read_cache(engine: Engine, block: int, spec: Attention) -> bool:
    """Fill in the cache's width and how queries meet it. Returns whether it is low-rank."""
    pairs, pairs_bytes = find(engine, child(block, "cache.pairs"))
    is_low_rank = pairs != 0
    width = pairs_bytes >> 1 if is_low_rank else engine.head_dim
    ensure(spec.cache_heads > 0 and engine.kv_heads % spec.cache_heads == 0, Status.DAMAGED)
    ensure(is_low_rank or spec.cache_heads == engine.kv_heads, Status.DAMAGED)
    widest = engine.kv_heads // spec.cache_heads * engine.head_dim
    ensure(0 < width <= widest and width % LANES == 0, Status.DAMAGED)
    spec.width = width

    spec.pairs = allocate(engine, 2 * width)  # a copy, since the checked indices must not change under us
    for i in range(width >> 1):
        pair = np.int64(pointer(pairs, np.int32)[i]) if is_low_rank else i
        ensure(0 <= pair < engine.head_dim >> 1, Status.DAMAGED)
        pointer(spec.pairs, np.int32)[i] = pair

    mix_bytes = 4 * engine.kv_heads * width
    mix = required(engine, child(block, "cache.mix"), mix_bytes) if is_low_rank else 0
    spec.mix = allocate(engine, mix_bytes)
    for i in range(engine.kv_heads * width):
        weight = pointer(mix, np.float32)[i] if is_low_rank else np.float32(1 - i % 2)  # 1 + 0i
        pointer(spec.mix, np.float32)[i] = weight * np.float32(engine.attention_scale)
    if is_low_rank and engine.head_norms:
        spec.blend = required(engine, child(block, "cache.blend"), mix_bytes)
    return is_low_rank


@fallible
def _plan_qkv(plan: Plan, block: int, spec: Attention) -> None:
    """Values come out as they are cached, and so do keys unless a norm comes between."""
    engine = record(plan.engine, Engine)
    queries = spec.heads * spec.head_dim
    keys = values = spec.cache_heads * spec.width
    if engine.head_norms:
        keys = spec.kv_heads * spec.head_dim
        spec.query_norm = required(engine, child(block, "q.norm"), 2 * spec.head_dim)
        spec.key_norm = required(engine, child(block, "k.norm"), 2 * spec.head_dim)
        spec.epsilon = engine.head_norm_epsilon
    spec.qkv = buffer(plan, Purpose.PROJECTED, queries + keys + values)
    spec.qkv_stride = stride_of(queries + keys + values)
    group = child(block, "attention")
    x = queue_thin_input(plan, group, residual_input(plan, group))
    queue_linear(plan, child(block, "q"), queries, x, spec.qkv, spec.qkv_stride)
    queue_linear(plan, child(block, "k"), keys, x, spec.qkv + 4 * queries, spec.qkv_stride)
    queue_linear(plan, child(block, "v"), values, x, spec.qkv + 4 * (queries + keys), spec.qkv_stride)
    flush_matmuls(plan)


@fallible
def _plan_softmax(plan: Plan, spec: Attention) -> None:
    """From q, k and v to each head's weighted sum of cached values."""
    engine = record(plan.engine, Engine)
    spec.queries = buffer(plan, Purpose.QUERIES, spec.heads * spec.width)
    spec.queries_stride = stride_of(spec.heads * spec.width)
    chunks = round_up(engine.context, CHUNK) // CHUNK
    partials = chunks * spec.heads * (spec.width + LANES)
    scores = spec.heads * CHUNK
    rope_and_keys = (1 + spec.kv_heads) * spec.width
    reserve_scratch(engine, 4 * greater(scores, rope_and_keys), 4 * partials)

    operands = address_of(spec)
    add_stage_over_tokens(plan, TaskKind.ROPE_AND_CACHE, operands, 1)
    if plan.tokens == 1:
        spec.partials = buffer(plan, Purpose.PARTIALS, partials)
        add_stage(plan, TaskKind.ATTEND_CHUNKS, operands, 1, engine.threads)
        add_stage(plan, TaskKind.MERGE_CHUNKS, operands, 1, smaller(engine.threads, spec.heads))
    else:
        add_stage_over_tokens(plan, TaskKind.ATTEND_TOKENS, operands, 1)


@fallible
def _plan_expansion(plan: Plan, block: int, spec: Attention, out: int, out_stride: int) -> None:
    """Each head's low-rank values go through its KV head's rows of the expansion."""
    tiles = spec.head_dim // TILE_ROWS
    for head in range(spec.heads):
        values = plain_input(plan, spec.out + 4 * head * spec.out_width, spec.out_stride, spec.out_width)
        matmul = queue_matmul(
            plan, child(block, "cache.expansion"), spec.kv_heads * spec.head_dim, values, 0, out_stride
        )
        kv_head = head * spec.kv_heads // spec.heads
        keep_tiles(matmul, kv_head * tiles, tiles)
        matmul.out = out + 4 * head * spec.head_dim
    flush_matmuls(plan)


@fallible
def plan_attention(plan: Plan, block: int, index: int, rope: int) -> None:
    """`block` is the name of block number `index`, and `rope` is `Embedding.rope`."""
    engine = record(plan.engine, Engine)
    spec = record(plan.attention, Attention, index)
    spec.heads = engine.heads
    spec.kv_heads = engine.kv_heads
    spec.head_dim = engine.head_dim
    spec.cache_heads = integer_at(engine.cache_heads, index)
    spec.window = integer_at(engine.windows, index) if engine.windows else 0
    spec.rope = rope + 4 * spec.head_dim if spec.window and engine.local_frequencies else rope
    is_low_rank = _read_cache(engine, block, spec)

    width = spec.heads * spec.head_dim
    attended = buffer(plan, Purpose.ATTENDED, width)
    spec.out_width = round_up(spec.width, STEP_COLUMNS) if is_low_rank else spec.head_dim
    spec.out = buffer(plan, Purpose.LOW_RANK_VALUES, spec.heads * spec.out_width) if is_low_rank else attended
    spec.out_stride = stride_of(spec.heads * spec.out_width)

    _plan_qkv(plan, block, spec)
    _plan_softmax(plan, spec)
    if is_low_rank:
        _plan_expansion(plan, block, spec, attended, stride_of(width))
    group = child(block, "attended")
    heads = transformed_input(plan, group, attended, stride_of(width), width)
    plan_residual_update(plan, child(block, "o"), queue_thin_input(plan, group, heads))


@fallible
def allocate_kv_cache(engine: Engine) -> None:
    """The cache is [chunks, blocks, heads], so a short chat touches only the start of the allocation."""
    item_bytes = 2 if engine.is_quantized else 4  # a model with no quantized layer is the exact reference
    decode = record(engine.decode_plan, Plan)
    prefill = record(engine.prefill_plan, Plan)
    for index in range(engine.blocks):
        spec = record(decode.attention, Attention, index)
        engine.kv_bytes_per_token += 2 * spec.cache_heads * spec.width * item_bytes
    cache = allocate_pages(engine, round_up(engine.context, CHUNK) * engine.kv_bytes_per_token)
    for specs in (decode.attention, prefill.attention):
        address = cache
        for index in range(engine.blocks):
            spec = record(specs, Attention, index)
            spec.cache = address
            spec.chunk_stride = CHUNK * engine.kv_bytes_per_token
            spec.item_bytes = item_bytes
            address += CHUNK * 2 * spec.cache_heads * spec.width * item_bytes
