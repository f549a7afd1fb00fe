"""Plan the decoder's forward pass: the embedding, each block's mixer and feed-forward part, and the head."""

from quant.formats import TILE_ROWS
from runtime_cpu.ir.validation import MAX_BANDS, MAX_SEGMENTS
from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import address_of, record, size_of
from runtime_cpu.kernels.plan.attention import plan_attention
from runtime_cpu.kernels.plan.directory import optional, read_matrix, rows_of
from runtime_cpu.kernels.plan.feed_forward import plan_feed_forward
from runtime_cpu.kernels.plan.inputs import read_transform, residual_input
from runtime_cpu.kernels.plan.matmuls import MAX_TASKS_PER_THREAD, flush_matmuls, queue_matmul
from runtime_cpu.kernels.plan.memory import (
    BUFFER_TABLE_BYTES,
    Purpose,
    allocate,
    allocate_pages,
    buffer,
    round_up,
    stride_of,
)
from runtime_cpu.kernels.plan.names import named, numbered
from runtime_cpu.kernels.plan.stages import add_stage_over_tokens, mark_upcoming_weights
from runtime_cpu.kernels.records import Attention, Embedding, Engine, Matmul, Plan, Status, Task, TaskKind

# Bounds for sizing a plan. A block has four groups of up to three layers, and a segment has up to two matrices.
_MAX_BLOCK_STAGES = 4 * (MAX_SEGMENTS + 1) + 4
_MAX_STAGE_TASKS = MAX_TASKS_PER_THREAD + 1  # for each thread, with the one that prepares
_MAX_QUEUED = MAX_BANDS + 3 * 2 * MAX_SEGMENTS  # and an expansion for each head


@fallible
def _plan_embedding(plan: Plan) -> Embedding:
    """It needs no more scratch than the products that read the residual."""
    engine = record(plan.engine, Engine)
    spec = record(allocate(engine, size_of(Embedding)), Embedding)
    spec.engine = plan.engine
    spec.ids = plan.ids
    spec.out = plan.hidden
    spec.out_stride = stride_of(engine.hidden)
    spec.gain, spec.rotation = read_transform(engine, named("outlet"), engine.hidden)
    spec.rope = allocate(engine, 8 * plan.tokens * engine.head_dim)
    spec.bands = allocate(engine, MAX_BANDS * size_of(Matmul))
    rows = 0
    for index in range(MAX_BANDS):
        if rows >= engine.vocab:
            break
        band = numbered(named("embedding"), index)
        read_matrix(engine, band, rows_of(engine, band), engine.hidden, record(spec.bands, Matmul, index))
        rows += rows_of(engine, band)
    ensure(rows == round_up(engine.vocab, TILE_ROWS), Status.DAMAGED)
    if engine.learned_positions:
        spec.positions = allocate(engine, size_of(Matmul))
        position_rows = round_up(engine.max_positions, TILE_ROWS)
        read_matrix(engine, named("positions"), position_rows, engine.hidden, record(spec.positions, Matmul))
    add_stage_over_tokens(plan, TaskKind.EMBED, address_of(spec), 1)
    return spec


@fallible
def _plan_head(plan: Plan) -> None:
    engine = record(plan.engine, Engine)
    is_tied = not rows_of(engine, named("head.0"))
    name = named("embedding") if is_tied else named("head")
    all_rows = round_up(engine.vocab, TILE_ROWS)
    bias = optional(engine, named("head.bias"), 2 * all_rows)
    plan.logits = buffer(plan, Purpose.LOGITS, all_rows)
    plan.logits_stride = stride_of(all_rows)
    normed = residual_input(plan, named("final"))
    rows = 0
    for index in range(MAX_BANDS):
        if rows >= all_rows:
            break
        band = numbered(name, index)
        matmul = queue_matmul(plan, band, rows_of(engine, band), normed, plan.logits + 4 * rows, plan.logits_stride)
        if bias:
            matmul.bias = bias + 2 * rows
        rows += rows_of(engine, band)
    ensure(rows == all_rows, Status.DAMAGED)
    flush_matmuls(plan)


@fallible
def _empty_plan(engine: Engine, tokens: int) -> Plan:
    plan = record(allocate(engine, size_of(Plan)), Plan)
    plan.engine = address_of(engine)
    plan.tokens = tokens
    plan.capacity = (engine.blocks + 1) * _MAX_BLOCK_STAGES * _MAX_STAGE_TASKS * engine.threads
    plan.tasks = allocate_pages(engine, plan.capacity * size_of(Task))
    plan.buffers = allocate(engine, BUFFER_TABLE_BYTES)
    plan.queue = allocate(engine, (_MAX_QUEUED + engine.heads) * size_of(Matmul))
    plan.attention = allocate(engine, engine.blocks * size_of(Attention))
    plan.ids = allocate(engine, 8 * tokens)
    plan.hidden = buffer(plan, Purpose.HIDDEN, engine.hidden)
    return plan


@fallible
def plan_decoder(engine: Engine, tokens: int) -> int:
    """The address of a `Plan` for steps of up to so many tokens."""
    plan = _empty_plan(engine, tokens)
    rope = _plan_embedding(plan).rope
    for index in range(engine.blocks):
        block = numbered(named("blk"), index)
        plan_attention(plan, block, index, rope)
        plan.tail_start = plan.count
        plan_feed_forward(plan, block)
    _plan_head(plan)
    mark_upcoming_weights(plan)
    return address_of(plan)
