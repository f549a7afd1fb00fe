"""Plan linear layers. A layer is a sum of segments, each of which is two factors or one whole matrix."""

from runtime_cpu.ir.validation import MAX_SEGMENTS
from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import address_of, record, size_of
from runtime_cpu.kernels.ops.floats import greater
from runtime_cpu.kernels.plan.directory import optional, required, rows_of
from runtime_cpu.kernels.plan.inputs import plain_input
from runtime_cpu.kernels.plan.matmuls import flush_matmuls, queue_matmul
from runtime_cpu.kernels.plan.memory import Purpose, allocate, buffer, latent_buffer, stride_of
from runtime_cpu.kernels.plan.names import child, numbered
from runtime_cpu.kernels.plan.stages import add_stage_over_tokens
from runtime_cpu.kernels.records import Engine, Input, Matmul, Plan, PostNorm, Status, TaskKind


@fallible
def _queue_factor(plan: Plan, name: int, rows: int, spec: Input, out: int, out_stride: int) -> Matmul:
    matmul = queue_matmul(plan, name, rows, spec, out, out_stride)
    if not matmul.is_float:
        record(plan.engine, Engine).is_quantized = True
    return matmul


@fallible
def _queue_segment(plan: Plan, name: int, rows: int, spec: Input, out: int, out_stride: int) -> Matmul:
    """Returns the product that writes `out`."""
    engine = record(plan.engine, Engine)
    first = numbered(name, 0)
    second = numbered(name, 1)
    if not rows_of(engine, second):
        return _queue_factor(plan, first, rows, spec, out, out_stride)
    rank = rows_of(engine, first)
    latent = plain_input(plan, latent_buffer(plan, rank), stride_of(rank), rank)
    latent.stage = _queue_factor(plan, first, rank, spec, latent.source, latent.stride).stage + 1
    return _queue_factor(plan, second, rows, latent, out, out_stride)


@fallible
def queue_linear(plan: Plan, name: int, rows: int, spec: Input, out: int, out_stride: int) -> None:
    """Write the named layer's outputs to `out`, or where that is the residual, add them to it."""
    engine = record(plan.engine, Engine)
    free_stage = 0  # segments add to the same output, so each has a stage of its own
    for index in range(MAX_SEGMENTS):
        segment = numbered(name, index)
        if not rows_of(engine, numbered(segment, 0)):
            ensure(index > 0, Status.DAMAGED)
            break
        last = _queue_segment(plan, segment, rows, spec, out, out_stride)
        last.accumulate = index > 0 or out == plan.hidden
        last.stage = greater(last.stage, free_stage)
        free_stage = last.stage + 1
        if index == 0:
            last.bias = optional(engine, child(name, "bias"), 2 * rows)


@fallible
def plan_residual_update(plan: Plan, name: int, spec: Input) -> None:
    """Add the named layer's outputs to the residual, through their norm if the model has post-norms."""
    engine = record(plan.engine, Engine)
    stride = stride_of(engine.hidden)
    out = buffer(plan, Purpose.UPDATE, engine.hidden) if engine.post_norms else plan.hidden
    queue_linear(plan, name, engine.hidden, spec, out, stride)
    flush_matmuls(plan)
    if engine.post_norms:
        norm = record(allocate(engine, size_of(PostNorm)), PostNorm)
        norm.update = out
        norm.residual = plan.hidden
        norm.stride = stride
        norm.width = engine.hidden
        norm.gain = required(engine, child(name, "norm"), 2 * engine.hidden)
        norm.epsilon = engine.norm_epsilon
        add_stage_over_tokens(plan, TaskKind.ADD_NORMED, address_of(norm), 1)
