"""Queue the matrix products of a group of layers, then share them out among threads, stage by stage."""

from quant.formats import TILE_ROWS
from runtime_cpu.kernels.dsl.compiler import fallible, kernel, routine
from runtime_cpu.kernels.dsl.memory import address_of, copy, record, size_of
from runtime_cpu.kernels.formats.base import LINE
from runtime_cpu.kernels.ops.activations import HEADER_BYTES
from runtime_cpu.kernels.ops.floats import greater, smaller
from runtime_cpu.kernels.ops.panel import SPARE_ROWS
from runtime_cpu.kernels.ops.tiles import PANEL_AT, PANEL_COLUMN_BYTES
from runtime_cpu.kernels.plan.directory import read_matrix
from runtime_cpu.kernels.plan.memory import Purpose, allocate, reserve_scratch, round_up, shared_bytes
from runtime_cpu.kernels.plan.stages import add_stage, add_stage_over_tokens, join_stages
from runtime_cpu.kernels.records import Engine, Input, Matmul, Plan, TaskKind

MAX_TASKS_PER_THREAD = 4
"""In one stage. With several each, fast cores take more of them."""
_DECODE_TASK_BYTES = 2 << 20  # a thread gets another task for each so many bytes of codes
_UNSHARED_BYTES = 12 << 10  # in decoding, one thread reads so many in about the time that sharing them out takes


@fallible
def queue_matmul(plan: Plan, name: int, rows: int, spec: Input, out: int, out_stride: int) -> Matmul:
    """The named matrix times an input, as soon as that is ready. The caller may change it until `flush_matmuls`."""
    matmul = record(plan.queue, Matmul, plan.queued)
    plan.queued += 1
    read_matrix(record(plan.engine, Engine), name, rows, spec.columns, matmul)
    matmul.input = address_of(spec)
    matmul.bias = 0
    matmul.out = out
    matmul.out_stride = out_stride
    matmul.accumulate = False
    matmul.stage = spec.stage
    return matmul


@routine
def keep_tiles(matmul: Matmul, first: int, tiles: int) -> None:
    """Narrow a product to some of its tiles."""
    first_row = first * TILE_ROWS
    matmul.tiles = tiles
    matmul.codes += first * matmul.tile_bytes
    matmul.scales += 2 * first_row
    matmul.out += 4 * first_row
    if matmul.bias:
        matmul.bias += 2 * first_row


@kernel
def _index_of_input(inputs: int, count: int, matmul: Matmul) -> int:
    """Among `count` inputs, the one that gives the rows that this product needs; or `count`."""
    wanted = record(matmul.input, Input)
    for index in range(count):
        spec = record(inputs, Input, index)
        if spec.source == wanted.source and spec.is_float == matmul.is_float:
            return index
    return count


@fallible
def _plan_inputs(plan: Plan, stage: int) -> bool:
    """Give each distinct input of the stage a record of its own. Returns whether they got a stage that prepares them:
    a batch needs one, and so do pivots, which must be written just once."""
    engine = record(plan.engine, Engine)
    inputs = allocate(engine, plan.queued * size_of(Input))
    count = rows_bytes = 0
    is_prepared = plan.tokens > 1
    for queued in range(plan.queued):
        matmul = record(plan.queue, Matmul, queued)
        if matmul.stage != stage:
            continue
        index = _index_of_input(inputs, count, matmul)
        spec = record(inputs, Input, index)
        if index == count:
            count += 1
            copy(address_of(spec), matmul.input, size_of(Input))
            spec.is_float = matmul.is_float
            spec.row_stride = HEADER_BYTES + round_up(spec.columns * (4 if spec.is_float else 1), LINE)
            spec.rows = rows_bytes  # an offset, until the buffer is known
            rows_bytes += (plan.tokens + SPARE_ROWS) * spec.row_stride
            reserve_scratch(engine, PANEL_AT + PANEL_COLUMN_BYTES * spec.width, 4 * spec.width + spec.row_stride)
        matmul.input = address_of(spec)
        if spec.permutation:
            is_prepared = True
    if is_prepared and count:
        rows = shared_bytes(plan, Purpose.ROWS, rows_bytes)
        for index in range(count):
            record(inputs, Input, index).rows += rows
        add_stage_over_tokens(plan, TaskKind.PREPARE, inputs, count)
    return is_prepared


@kernel
def _task_count(plan: Plan, stage_bytes: int) -> int:
    threads = record(plan.engine, Engine).threads
    if threads == 1:
        return 1
    if plan.tokens > 1:
        return threads * MAX_TASKS_PER_THREAD
    if stage_bytes <= _UNSHARED_BYTES:
        return 1
    return threads * smaller(greater(stage_bytes // (threads * _DECODE_TASK_BYTES), 1), MAX_TASKS_PER_THREAD)


@routine
def _tile_near(matmul: Matmul, offset: int, unit: int) -> int:
    """The multiple of `unit` tiles that is nearest to this byte of the codes, or else their start or end."""
    if offset >= matmul.tiles * matmul.tile_bytes:
        return matmul.tiles
    unit_bytes = unit * matmul.tile_bytes
    return smaller((greater(offset, 0) + unit_bytes // 2) // unit_bytes * unit, matmul.tiles)


@fallible
def _share_out(plan: Plan, stage: int, is_prepared: bool) -> None:
    """Lay the stage's codes end to end, and cut them into tasks of about equal bytes."""
    stage_bytes = 0
    for queued in range(plan.queued):
        matmul = record(plan.queue, Matmul, queued)
        if matmul.stage == stage:
            stage_bytes += matmul.tiles * matmul.tile_bytes
    tasks = _task_count(plan, stage_bytes)
    kind = TaskKind.MATMUL if is_prepared else TaskKind.PREPARE_AND_MATVEC
    unit = 1 if plan.tokens == 1 else 2
    pieces = allocate(record(plan.engine, Engine), (plan.queued + tasks) * size_of(Matmul))
    first_task = plan.count
    for task in range(tasks):
        count = bytes_before = 0
        for queued in range(plan.queued):
            matmul = record(plan.queue, Matmul, queued)
            if matmul.stage != stage:
                continue
            first = _tile_near(matmul, stage_bytes * task // tasks - bytes_before, unit)
            stop = _tile_near(matmul, stage_bytes * (task + 1) // tasks - bytes_before, unit)
            bytes_before += matmul.tiles * matmul.tile_bytes
            if first < stop:
                piece = record(pieces, Matmul, count)
                copy(address_of(piece), address_of(matmul), size_of(Matmul))
                keep_tiles(piece, first, stop - first)
                count += 1
        if count:
            add_stage(plan, kind, pieces, count, 1)
            pieces += count * size_of(Matmul)
    join_stages(plan, first_task)


@fallible
def flush_matmuls(plan: Plan) -> None:
    """Add the stages of all the queued products, and then of their scatters."""
    stages = 0
    for queued in range(plan.queued):
        stages = greater(stages, record(plan.queue, Matmul, queued).stage + 1)
    for stage in range(stages):
        is_prepared = _plan_inputs(plan, stage)
        _share_out(plan, stage, is_prepared)
    if plan.scatters:
        add_stage_over_tokens(plan, TaskKind.SCATTER, plan.scatters, 1)
    plan.queued = 0
    plan.scatters = 0
    plan.latent_bytes = 0
