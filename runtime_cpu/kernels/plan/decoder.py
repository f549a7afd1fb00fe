"""Plan the decoder's forward pass."""

from runtime_cpu.ir.validation import MAX_BANDS, MAX_SEGMENTS
from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import Record, record
from runtime_cpu.kernels.ops.floats import LANES
from runtime_cpu.kernels.ops.prepare import RELU
from runtime_cpu.kernels.plan.arena import BUFFERS, HIDDEN, LOGITS, buffer, pages, rounded, small, stride_of
from runtime_cpu.kernels.plan.attention import ATTENTION_BYTES, plan_attention
from runtime_cpu.kernels.plan.directory import DAMAGED, named, numbered, optional, part, read_matrix, rows_of
from runtime_cpu.kernels.plan.layers import (
    BIAS,
    DOWN,
    GATE,
    UP,
    from_residual,
    inlet,
    normed_residual,
    onto_residual,
    read_gain,
)
from runtime_cpu.kernels.plan.stages import PRODUCT_BYTES, ROUNDS, TASK_BYTES, flush, note_upcoming, over_tokens, queue
from runtime_cpu.kernels.records import EMBEDDING, ENGINE, INPUT, PLAN, Kind, key_of

_BLOCK, _EMBEDDING, _HEAD, _OUTLET, _FINAL, _POSITIONS = map(
    key_of, b"blk embedding head outlet final positions".split()
)
_MLP, _GATED = part(".mlp"), part(".gated")
_PLAN_BYTES, _EMBEDDING_BYTES, _EMBED = PLAN.itemsize, EMBEDDING.itemsize, int(Kind.EMBED)
_STAGES = 4 * (MAX_SEGMENTS + 1) + 4  # the most in a block, each with a round for preparing
_QUEUED = MAX_BANDS + 6 * MAX_SEGMENTS  # and one for each head


@fallible
def _embed(plan: Record) -> int:
    """Returns where each token's RoPE factors will be."""
    engine = record(plan.engine, ENGINE)
    address, rows = small(engine, _EMBEDDING_BYTES), 0
    spec = record(address, EMBEDDING)
    spec.ids, spec.engine, spec.width = plan.ids, plan.engine, engine.hidden
    spec.out, spec.stride = plan.hidden, stride_of(engine.hidden)
    spec.gain, spec.hartley = read_gain(engine, _OUTLET, engine.hidden)
    spec.bands, spec.turns = small(engine, MAX_BANDS * PRODUCT_BYTES), small(engine, 8 * plan.tokens * engine.head_dim)
    for index in range(MAX_BANDS):
        if rows < engine.vocab:
            name = numbered(_EMBEDDING, index)
            read_matrix(engine, name, rows_of(engine, name), engine.hidden, spec.bands + index * PRODUCT_BYTES)
            rows += rows_of(engine, name)
    ensure(rows == rounded(engine.vocab, LANES), DAMAGED)
    if engine.learned_positions:
        spec.positions = small(engine, PRODUCT_BYTES)
        read_matrix(engine, _POSITIONS, rounded(engine.max_positions, LANES), engine.hidden, spec.positions)
    over_tokens(plan, _EMBED, address, 1)
    return spec.turns


@fallible
def _mlp(plan: Record, block: int) -> None:
    engine = record(plan.engine, ENGINE)
    width, gated = engine.intermediate, engine.activation != RELU
    values = from_residual(plan, block, named(block, _MLP), GATE if gated else UP, (width, width * gated, 0))
    spec = inlet(plan, named(block, _GATED), values, stride_of(width + width * gated), width)
    record(spec, INPUT).activation = engine.activation
    onto_residual(plan, block, DOWN, spec)


@fallible
def _head(plan: Record) -> None:
    engine = record(plan.engine, ENGINE)
    table, total, rows = _HEAD if rows_of(engine, numbered(_HEAD, 0)) else _EMBEDDING, rounded(engine.vocab, LANES), 0
    spec, bias = normed_residual(plan, _FINAL), optional(engine, named(_HEAD, BIAS), 2 * total)
    plan.logits, plan.logits_stride = buffer(plan, LOGITS, total), stride_of(total)
    for index in range(MAX_BANDS):
        if rows < total:
            name = numbered(table, index)
            product = queue(plan, name, rows_of(engine, name), spec, plan.logits + 4 * rows, plan.logits_stride)
            product.bias = bias + 2 * rows if bias else 0
            rows += rows_of(engine, name)
    ensure(rows == total, DAMAGED)
    flush(plan)


@fallible
def plan_decoder(engine_address: int, tokens: int) -> int:
    engine = record(engine_address, ENGINE)
    address = small(engine, _PLAN_BYTES)
    plan = record(address, PLAN)
    plan.engine, plan.tokens = engine_address, tokens
    plan.capacity = (engine.blocks + 1) * _STAGES * engine.threads * (ROUNDS + 1)
    plan.tasks, plan.buffers = pages(engine, plan.capacity * TASK_BYTES), small(engine, 16 * BUFFERS)
    plan.products = small(engine, (_QUEUED + engine.heads) * PRODUCT_BYTES)
    plan.attention, plan.ids = small(engine, engine.blocks * ATTENTION_BYTES), small(engine, 8 * tokens)
    plan.hidden = buffer(plan, HIDDEN, engine.hidden)
    turns = _embed(plan)
    for index in range(engine.blocks):
        plan_attention(plan, numbered(_BLOCK, index), index, turns)
        _mlp(plan, numbered(_BLOCK, index))
    plan.body = plan.count
    _head(plan)
    note_upcoming(plan)
    return address
