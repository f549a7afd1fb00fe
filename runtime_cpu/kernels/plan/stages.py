"""Append stages to a plan's flat list of tasks."""

from runtime_cpu.kernels.dsl.compiler import ensure, fallible, routine
from runtime_cpu.kernels.dsl.memory import record
from runtime_cpu.kernels.ops.floats import smaller
from runtime_cpu.kernels.records import Engine, Matmul, Plan, Status, Task, TaskKind


@fallible
def add_stage(plan: Plan, kind: int, operands: int, count: int, parts: int) -> None:
    """`parts` tasks that share `count` operands."""
    ensure(plan.count + parts <= plan.capacity, Status.DAMAGED)
    for part in range(parts):
        task = record(plan.tasks, Task, plan.count)
        task.kind = kind
        task.operands = operands
        task.count = count
        task.part = part
        task.parts = parts
        plan.count += 1


@fallible
def add_stage_over_tokens(plan: Plan, kind: int, operands: int, count: int) -> None:
    add_stage(plan, kind, operands, count, smaller(record(plan.engine, Engine).threads, plan.tokens))


@routine
def join_stages(plan: Plan, first_task: int) -> None:
    """Make all the tasks from this one on a single stage."""
    for index in range(first_task, plan.count):
        task = record(plan.tasks, Task, index)
        task.part = index - first_task
        task.parts = plan.count - first_task


@routine
def mark_upcoming_weights(plan: Plan) -> None:
    """A thread that has to wait is likely to get the last task of the next product that is shared. One that runs a
    stage alone goes straight on to the next product."""
    next_weights = next_shared_weights = 0
    stop = plan.count
    while stop:  # stage by stage, backwards
        last = record(plan.tasks, Task, stop - 1)
        for index in range(stop - last.parts, stop):
            record(plan.tasks, Task, index).upcoming = next_shared_weights if last.parts > 1 else next_weights
        if last.kind == TaskKind.MATMUL or last.kind == TaskKind.PREPARE_AND_MATVEC:
            next_weights = record(last.operands, Matmul).codes
            if last.parts > 1:
                next_shared_weights = next_weights
        stop -= last.parts
