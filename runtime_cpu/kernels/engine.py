"""The entry points that Python and C both call: load a model, begin a request, and advance it step by step."""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import ensure, routine
from runtime_cpu.kernels.dsl.memory import Record, copy, pointer, record
from runtime_cpu.kernels.ops.floats import greater, smaller
from runtime_cpu.kernels.plan.arena import pages, rounded, stride_of
from runtime_cpu.kernels.plan.attention import place_cache
from runtime_cpu.kernels.plan.config import read_config
from runtime_cpu.kernels.plan.decoder import plan_decoder
from runtime_cpu.kernels.plan.directory import ensure_all_read
from runtime_cpu.kernels.plan.stages import TASK_BYTES
from runtime_cpu.kernels.records import BATCH, DEFAULT_CONTEXT, ENGINE, PLAN, STEP, STEP_AT, TEAM_BYTES, Status
from runtime_cpu.kernels.schedule import run

_ARGUMENT, _CONTEXT_FULL = int(Status.ARGUMENT), int(Status.CONTEXT_FULL)
_PAGE, _MAX_THREADS = 4096, 1024


def load(address: int) -> None:
    """A context of 0 asks for the default."""
    engine = record(address, ENGINE)
    read_config(engine)
    ensure(0 <= engine.context <= engine.max_positions and 0 < engine.threads <= _MAX_THREADS, _ARGUMENT)
    engine.context = engine.context or smaller(engine.max_positions, DEFAULT_CONTEXT)
    engine.single, engine.batch = plan_decoder(address, 1), plan_decoder(address, BATCH)
    ensure_all_read(engine)
    place_cache(engine)
    engine.logits, engine.history = record(engine.single, PLAN).logits, pages(engine, 4 * engine.context)
    engine.team = pages(engine, TEAM_BYTES)
    step = record(engine.team + STEP_AT, STEP)
    step.private = rounded(engine.work_bytes, _PAGE)
    step.scratch_bytes = step.private + rounded(engine.private_bytes, _PAGE)
    step.scratch = pages(engine, engine.threads * step.scratch_bytes)


def begin(address: int, ids: int, count: int, position: int, keep: int, out: int) -> None:
    """Ask for int32 ids to be cached from `position` on, and for the logits of the last `keep` to be copied to `out`.
    With no `out`, the last token's logits are at `logits` in the engine."""
    engine = record(address, ENGINE)
    ensure(0 < keep <= count and position >= 0 and (out != 0 or keep == 1), _ARGUMENT)
    ensure(count <= engine.context - position, _CONTEXT_FULL)
    for index in range(count):
        ensure(0 <= pointer(ids, np.int32)[index] < engine.vocab, _ARGUMENT)
    copy(engine.history + 4 * position, ids, 4 * count)
    start = smaller(position, engine.stop - engine.pending)  # an interrupted request cached no more than that
    is_long = 0 < engine.long_threshold < position + count
    if is_long != engine.is_long:  # the cached keys were turned at the other frequencies
        engine.is_long, start = is_long, 0
    engine.stop, engine.wanted, engine.out = position + count, position + count - keep, out
    engine.pending = engine.stop - start


@routine
def _step(engine: Record, plan: Record, first: int, stop: int, tokens: int, position: int) -> None:
    step = record(engine.team + STEP_AT, STEP)
    step.tasks, step.count, step.tokens, step.position = plan.tasks + first * TASK_BYTES, stop - first, tokens, position
    run(engine.team)


def advance(address: int) -> None:
    """Run up to a batch of the `pending` tokens. Helpers should be woken before each call."""
    engine = record(address, ENGINE)
    start, count, single = engine.stop - engine.pending, smaller(engine.pending, BATCH), record(engine.single, PLAN)
    plan, first = single if count == 1 else record(engine.batch, PLAN), greater(start, engine.wanted)
    for index in range(count):
        pointer(plan.ids, np.int64)[index] = pointer(engine.history, np.int32)[start + index]
    _step(engine, plan, 0, plan.count if count == 1 else plan.body, count, start)
    kept, row = start + count - first, 4 * stride_of(engine.hidden)
    if count > 1 and kept > 0:
        hidden, plan = plan.hidden + (first - start) * row, single if kept == 1 else plan
        copy(plan.hidden, hidden, kept * row)
        _step(engine, plan, plan.body, plan.count, kept, 0)
    for index in range(kept if engine.out else 0):
        target = engine.out + 4 * (first - engine.wanted + index) * engine.vocab
        copy(target, plan.logits + 4 * index * plan.logits_stride, 4 * engine.vocab)
    engine.pending -= count
