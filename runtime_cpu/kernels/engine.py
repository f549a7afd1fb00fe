"""The entry points that Python and C both call: load a model, begin a request, and advance it step by step."""

import numpy as np

from runtime_cpu.ir.config import PREFILL_BATCH
from runtime_cpu.kernels.dsl.compiler import ensure, routine
from runtime_cpu.kernels.dsl.memory import copy, pointer, record, size_of
from runtime_cpu.kernels.ops.floats import greater, smaller
from runtime_cpu.kernels.plan.attention import allocate_kv_cache
from runtime_cpu.kernels.plan.config import read_config
from runtime_cpu.kernels.plan.decoder import plan_decoder
from runtime_cpu.kernels.plan.directory import ensure_all_read
from runtime_cpu.kernels.plan.memory import allocate_pages, round_up, stride_of
from runtime_cpu.kernels.records import DEFAULT_CONTEXT, STEP_AT, TEAM_BYTES, Engine, Plan, Status, Step, Task
from runtime_cpu.kernels.schedule import run

_PAGE = 4096
_MAX_THREADS = 1024


def load(address: int) -> None:
    """A context of 0 asks for the default."""
    engine = record(address, Engine)
    read_config(engine)
    ensure(0 <= engine.context <= engine.max_positions and 0 < engine.threads <= _MAX_THREADS, Status.ARGUMENT)
    engine.context = engine.context or smaller(engine.max_positions, DEFAULT_CONTEXT)
    engine.decode_plan = plan_decoder(engine, 1)
    engine.prefill_plan = plan_decoder(engine, PREFILL_BATCH)
    ensure_all_read(engine)

    allocate_kv_cache(engine)
    engine.logits = record(engine.decode_plan, Plan).logits
    engine.history = allocate_pages(engine, 4 * engine.context)
    engine.team = allocate_pages(engine, TEAM_BYTES)
    step = record(engine.team + STEP_AT, Step)
    step.private = round_up(engine.work_bytes, _PAGE)
    step.scratch_bytes = step.private + round_up(engine.private_bytes, _PAGE)
    step.scratch = allocate_pages(engine, engine.threads * step.scratch_bytes)


def begin(address: int, ids: int, count: int, position: int, keep: int, out: int) -> None:
    """Ask for int32 ids to be cached from `position` on, and for the logits of the last `keep` to be copied to `out`.
    With no `out`, the last token's logits are at `logits` in the engine."""
    engine = record(address, Engine)
    ensure(0 < keep <= count and position >= 0 and (out != 0 or keep == 1), Status.ARGUMENT)
    ensure(count <= engine.context - position, Status.CONTEXT_FULL)
    for index in range(count):
        ensure(0 <= pointer(ids, np.int32)[index] < engine.vocab, Status.ARGUMENT)
    copy(engine.history + 4 * position, ids, 4 * count)
    start = smaller(position, engine.stop - engine.pending)  # an interrupted request cached no more than that
    is_long = 0 < engine.long_threshold < position + count
    if is_long != engine.is_long:  # the cached keys were rotated at the other frequencies
        engine.is_long = is_long
        start = 0
    engine.stop = position + count
    engine.first_kept = engine.stop - keep
    engine.out = out
    engine.pending = engine.stop - start


@routine
def _run_tasks(engine: Engine, plan: Plan, first: int, stop: int, tokens: int, position: int) -> None:
    step = record(engine.team + STEP_AT, Step)
    step.tasks = plan.tasks + first * size_of(Task)
    step.count = stop - first
    step.tokens = tokens
    step.position = position
    run(engine.team)


def advance(address: int) -> None:
    """Run up to a batch of the `pending` tokens. Helpers should be woken before each call."""
    engine = record(address, Engine)
    start = engine.stop - engine.pending
    tokens = smaller(engine.pending, PREFILL_BATCH)
    first_kept = greater(start, engine.first_kept)
    kept = start + tokens - first_kept
    plan = record(engine.decode_plan if tokens == 1 else engine.prefill_plan, Plan)
    for token in range(tokens):
        pointer(plan.ids, np.int64)[token] = pointer(engine.history, np.int32)[start + token]
    _run_tasks(engine, plan, 0, plan.count if tokens == 1 else plan.tail_start, tokens, start)

    if tokens > 1 and kept > 0:
        row_bytes = 4 * stride_of(engine.hidden)
        kept_rows = plan.hidden + (first_kept - start) * row_bytes
        if kept == 1:
            plan = record(engine.decode_plan, Plan)
        copy(plan.hidden, kept_rows, kept * row_bytes)
        _run_tasks(engine, plan, plan.tail_start, plan.count, kept, 0)
    if engine.out:
        for token in range(kept):
            target = engine.out + 4 * (first_kept - engine.first_kept + token) * engine.vocab
            copy(target, plan.logits + 4 * token * plan.logits_stride, 4 * engine.vocab)
    engine.pending -= tokens
