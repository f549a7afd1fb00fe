"""Plan linear layers.

A layer is a sum of segments, each of which is two factors or one whole matrix. With compact factors it is one matrix B,
and a thin factor A either before it, which its group shares, or after it.
"""

from runtime_cpu.ir.validation import MAX_SEGMENTS
from runtime_cpu.kernels.dsl.compiler import fallible
from runtime_cpu.kernels.dsl.memory import address_of, record, size_of
from runtime_cpu.kernels.ops.floats import greater
from runtime_cpu.kernels.plan.directory import optional, required, rows_of
from runtime_cpu.kernels.plan.inputs import plain_input
from runtime_cpu.kernels.plan.matmuls import flush_matmuls, queue_matmul
from runtime_cpu.kernels.plan.memory import Purpose, allocate, buffer, latent_buffer, reserve_scratch, stride_of
from runtime_cpu.kernels.plan.names import child, numbered
from runtime_cpu.kernels.plan.permutation import read_permutation
from runtime_cpu.kernels.plan.stages import add_stage_over_tokens
from runtime_cpu.kernels.records import Engine, Input, Matmul, Permutation, Plan, PostNorm, Scatter, TaskKind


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
def _queue_segments(plan: Plan, name: int, rows: int, spec: Input, out: int, out_stride: int) -> Matmul:
    """Segments add to the same output, so each has a stage of its own. Returns the product that writes it first."""
    engine = record(plan.engine, Engine)
    first = _queue_segment(plan, numbered(name, 0), rows, spec, out, out_stride)
    stage = first.stage
    for index in range(1, MAX_SEGMENTS):
        segment = numbered(name, index)
        if not rows_of(engine, numbered(segment, 0)):
            break
        matmul = _queue_segment(plan, segment, rows, spec, out, out_stride)
        stage = greater(matmul.stage, stage + 1)
        matmul.stage = stage
        matmul.accumulate = True
    return first


@fallible
def queue_thin_input(plan: Plan, group: int, x: Input) -> Input:
    """What the named group's layers read: z = x[pivots] + A x[rest] if it has a thin factor, and otherwise x."""
    thin = child(group, "thin")
    x.permutation = read_permutation(record(plan.engine, Engine), thin, x.width)
    if not x.permutation:
        return x
    rank = record(x.permutation, Permutation).rank
    z = plain_input(plan, latent_buffer(plan, rank), stride_of(rank), rank)
    x.columns = x.width - rank
    x.pivots = z.source
    x.pivots_stride = z.stride
    matmul = _queue_factor(plan, thin, rank, x, z.source, z.stride)
    matmul.accumulate = True
    z.stage = matmul.stage + 1
    return z


@fallible
def _queue_thin_output(plan: Plan, name: int, permutation: Permutation, x: Input, out: int, out_stride: int) -> Scatter:
    """z = B x and A (gain ⊙ z), side by side in one buffer, from which a scatter takes them to `out`."""
    engine = record(plan.engine, Engine)
    rows = permutation.width
    rank = permutation.rank
    z = plain_input(plan, latent_buffer(plan, rows), stride_of(rows), rank)
    z.stage = _queue_factor(plan, child(name, "0.0"), rank, x, z.source, z.stride).stage + 1
    z.gain = optional(engine, child(name, "thin.gain"), 2 * rank)
    _queue_factor(plan, child(name, "thin"), rows - rank, z, z.source + 4 * rank, z.stride)
    scatter = record(allocate(engine, size_of(Scatter)), Scatter)
    scatter.permutation = address_of(permutation)
    scatter.source = z.source
    scatter.stride = z.stride
    scatter.out = out
    scatter.out_stride = out_stride
    scatter.following = plan.scatters
    plan.scatters = address_of(scatter)
    reserve_scratch(engine, 4 * stride_of(rows), 0)
    return scatter


@fallible
def queue_linear(plan: Plan, name: int, rows: int, spec: Input, out: int, out_stride: int) -> None:
    """Write the named layer's outputs to `out`, or where that is the residual, add them to it."""
    engine = record(plan.engine, Engine)
    bias = optional(engine, child(name, "bias"), 2 * rows)
    accumulate = out == plan.hidden
    if spec.stage > 0:  # after the group's thin factor; any further factors stay unread, so the file is refused
        matmul = _queue_factor(plan, child(name, "0.0"), rows, spec, out, out_stride)
    else:
        permutation = read_permutation(engine, child(name, "thin"), rows)
        if permutation:
            scatter = _queue_thin_output(plan, name, record(permutation, Permutation), spec, out, out_stride)
            scatter.bias = bias
            scatter.accumulate = accumulate
            return
        matmul = _queue_segments(plan, name, rows, spec, out, out_stride)
    matmul.bias = bias
    matmul.accumulate = accumulate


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
