"""Lay out stages of work as the flat list of tasks that the threads share."""

from runtime_cpu.kernels.dsl.compiler import ensure, fallible, kernel, routine
from runtime_cpu.kernels.dsl.memory import Record, copy, record
from runtime_cpu.kernels.ops.floats import LANES, greater, smaller
from runtime_cpu.kernels.plan.arena import PREPARED, buffer, rounded, small
from runtime_cpu.kernels.plan.directory import DAMAGED, FLOAT_FORMAT, read_matrix
from runtime_cpu.kernels.records import (
    ENGINE,
    HEADER_BYTES,
    INPUT,
    PANEL_ROWS,
    PRODUCT,
    SPARE_ROWS,
    SUMS_BYTES,
    TASK,
    Kind,
)

INPUT_BYTES, PRODUCT_BYTES, TASK_BYTES = INPUT.itemsize, PRODUCT.itemsize, TASK.itemsize
ROUNDS = 4  # large stages get several tasks a thread, so that fast cores take more of them
_ROUND_BYTES = 1 << 20
_PREPARE, _MULTIPLY, _BOTH = int(Kind.PREPARE), int(Kind.MULTIPLY), int(Kind.PREPARE_AND_MULTIPLY)


@routine
def reserve(engine: Record, work_bytes: int, private_bytes: int) -> None:
    engine.work_bytes = greater(engine.work_bytes, work_bytes)
    engine.private_bytes = greater(engine.private_bytes, private_bytes)


@kernel
def task_at(plan: Record, index: int) -> Record:
    return record(plan.tasks + index * TASK_BYTES, TASK)


@fallible
def stage(plan: Record, kind: int, spec: int, count: int, parts: int) -> None:
    ensure(plan.count + parts <= plan.capacity, DAMAGED)
    for part in range(parts):
        task = task_at(plan, plan.count)
        task.kind, task.spec, task.count, task.part, task.parts = kind, spec, count, part, parts
        plan.count += 1


@fallible
def over_tokens(plan: Record, kind: int, spec: int, count: int) -> None:
    stage(plan, kind, spec, count, smaller(record(plan.engine, ENGINE).threads, plan.tokens))


@fallible
def source(plan: Record, values: int, stride: int, width: int) -> int:
    """An INPUT that takes a buffer as it is."""
    address = small(record(plan.engine, ENGINE), INPUT_BYTES)
    spec = record(address, INPUT)
    spec.source, spec.stride, spec.width = values, stride, width
    return address


@kernel
def _queued(plan: Record, index: int) -> Record:
    return record(plan.products + index * PRODUCT_BYTES, PRODUCT)


@fallible
def queue(plan: Record, name: int, rows: int, spec: int, out: int, out_stride: int) -> Record:
    """A product of the named matrix and an INPUT, for the next `flush`. The caller may still change it."""
    engine, product = record(plan.engine, ENGINE), _queued(plan, plan.product_count)
    read_matrix(engine, name, rows, record(spec, INPUT).width, plan.products + plan.product_count * PRODUCT_BYTES)
    product.input, product.out, product.out_stride = spec, out, out_stride
    product.bias = product.accumulate = product.turn = 0
    plan.product_count += 1
    return product


@routine
def cut(product: Record, first: int, tiles: int) -> None:
    """Narrow a product to some of its tiles."""
    product.codes += first * product.tile_bytes
    product.scales += 2 * LANES * first
    product.bias += 2 * LANES * first if product.bias else 0
    product.out += 4 * LANES * first
    product.tiles = tiles


@fallible
def _prepare_inputs(plan: Record, turn: int) -> None:
    """Give each distinct input, a source as floats or as int8, a record of its own. Prepares them for a batch."""
    engine, count, total = record(plan.engine, ENGINE), 0, 0
    inputs = small(engine, plan.product_count * INPUT_BYTES)
    for index in range(plan.product_count):
        product = _queued(plan, index)
        if product.turn != turn:
            continue
        floats, at = product.format == FLOAT_FORMAT, inputs
        while at < inputs + count * INPUT_BYTES:
            if record(at, INPUT).source == record(product.input, INPUT).source and record(at, INPUT).floats == floats:
                break
            at += INPUT_BYTES
        if at == inputs + count * INPUT_BYTES:
            copy(at, product.input, INPUT_BYTES)
            spec = record(at, INPUT)
            spec.floats, spec.rows = floats, total * (plan.tokens + SPARE_ROWS)
            spec.row_stride = HEADER_BYTES + rounded(spec.width * (4 if floats else 1), 64)
            reserve(engine, SUMS_BYTES + PANEL_ROWS * spec.width, spec.row_stride)
            count, total = count + 1, total + spec.row_stride
        product.input = at
    if plan.tokens > 1 and count:
        rows = buffer(plan, PREPARED, total >> 2)
        for index in range(count):
            record(inputs + index * INPUT_BYTES, INPUT).rows += rows
        over_tokens(plan, _PREPARE, inputs, count)


@routine
def _tile_near(product: Record, offset: int, unit: int) -> int:
    if offset >= product.tiles * product.tile_bytes:
        return product.tiles
    size = unit * product.tile_bytes
    return smaller((greater(offset, 0) + size // 2) // size * unit, product.tiles)


@fallible
def _share_out(plan: Record, turn: int) -> None:
    """One stage: the turn's products, cut into runs of about equal bytes."""
    engine, total, opening, single = record(plan.engine, ENGINE), 0, plan.count, plan.tokens == 1
    for index in range(plan.product_count):
        product = _queued(plan, index)
        total += product.tiles * product.tile_bytes if product.turn == turn else 0
    rounds = smaller(greater(total // (engine.threads * _ROUND_BYTES), 1), ROUNDS) if single else ROUNDS
    parts, unit = engine.threads * rounds if engine.threads > 1 else 1, 1 if single else 2
    at = small(engine, (plan.product_count + parts) * PRODUCT_BYTES)
    for part in range(parts):
        start, before = at, 0
        for index in range(plan.product_count):
            product = _queued(plan, index)
            if product.turn == turn:
                first = _tile_near(product, total * part // parts - before, unit)
                stop = _tile_near(product, total * (part + 1) // parts - before, unit)
                before += product.tiles * product.tile_bytes
                if first < stop:
                    copy(at, plan.products + index * PRODUCT_BYTES, PRODUCT_BYTES)
                    cut(record(at, PRODUCT), first, stop - first)
                    at += PRODUCT_BYTES
        if at > start:
            stage(plan, _BOTH if single else _MULTIPLY, start, (at - start) // PRODUCT_BYTES, 1)
    for index in range(opening, plan.count):
        task_at(plan, index).part, task_at(plan, index).parts = index - opening, plan.count - opening


@fallible
def flush(plan: Record) -> None:
    """A stage for each turn of the queued products."""
    turns = 0
    for index in range(plan.product_count):
        turns = greater(turns, _queued(plan, index).turn + 1)
    for turn in range(turns):
        _prepare_inputs(plan, turn)
        _share_out(plan, turn)
    plan.product_count = 0


@routine
def note_upcoming(plan: Record) -> None:
    """A thread that has to wait is likely to get the last part of the next product."""
    following, own = 0, 0
    for index in range(plan.count - 1, -1, -1):
        task = task_at(plan, index)
        if task.part == task.parts - 1:
            following = own
            if task.kind == (_BOTH if plan.tokens == 1 else _MULTIPLY):
                own = record(task.spec, PRODUCT).codes
        task.upcoming = following
