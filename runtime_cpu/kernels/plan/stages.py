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
    """A thread that has to wait is likely to get the last task of the next product that is shared."""
    upcoming = latest_weights = 0
    for index in range(plan.count - 1, -1, -1):
        task = record(plan.tasks, Task, index)
        if task.part == task.parts - 1:
            upcoming = latest_weights
            if task.parts > 1 and (task.kind == TaskKind.MATMUL or task.kind == TaskKind.PREPARE_AND_MATVEC):
                latest_weights = record(task.operands, Matmul).codes
        task.upcoming = upcoming
