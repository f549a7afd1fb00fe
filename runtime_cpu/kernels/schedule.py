"""A step is a list of stages; threads claim the tasks of the open one, and whoever finishes its last task opens the
next.

A waiting thread holds no task, so helpers are optional: the caller of `run` finishes a step by itself if they are
asleep, or if the system has given their cores to someone else.
"""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import atomic_add, atomic_read, atomic_write, pointer, prefetch, record, yield_core
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.ops.tasks import perform
from runtime_cpu.kernels.records import STEP, STEP_AT, TASK

SPINS_BEFORE_YIELDING = 4000
YIELDS_BEFORE_SLEEPING = 2000
WARM_BYTES = 16384

# The team's counters share a cache line, since a thread updates one right after the other.
_UNCLAIMED, _UNFINISHED, _STAGE, _DONE = 0, 1, 2, 3
_TASK_BYTES = TASK.itemsize
pause = chosen.pause


@kernel
def _open(team: int, stage: int) -> None:
    counters, parts = pointer(team, np.int64), record(stage, TASK).parts
    counters[_STAGE], counters[_UNFINISHED] = stage, parts
    atomic_write(counters + _UNCLAIMED, parts)


@routine
def _claim(team: int, thread: int) -> int:
    """Run a task if one is free. Returns the memory that is worth fetching next, or -1 if there was no task."""
    counters, step = pointer(team, np.int64), record(team + STEP_AT, STEP)
    unclaimed = atomic_add(counters + _UNCLAIMED, -1)
    if unclaimed <= 0:
        return -1
    # The stage cannot close while this task is unfinished, so until then its records are safe to read.
    following = counters[_STAGE] + record(counters[_STAGE], TASK).parts * _TASK_BYTES
    task = record(following - unclaimed * _TASK_BYTES, TASK)
    perform(task.kind, task, step, step.scratch + thread * step.scratch_bytes)
    upcoming = task.upcoming
    if atomic_add(counters + _UNFINISHED, -1) == 1:
        if following == step.tasks + step.count * _TASK_BYTES:
            atomic_write(counters + _DONE, 1)
        else:
            _open(team, following)
    return upcoming


@kernel
def _serve(team: int, thread: int) -> None:
    counters, idle, upcoming = pointer(team, np.int64), 0, 0
    while not atomic_read(counters + _DONE) if thread == 0 else idle < SPINS_BEFORE_YIELDING + YIELDS_BEFORE_SLEEPING:
        if atomic_read(counters + _UNCLAIMED) > 0:
            idle, upcoming = 0, _claim(team, thread)
            continue
        if upcoming > 0 and idle * 256 < WARM_BYTES:  # keep memory busy while waiting
            for line in range(4):
                prefetch(pointer(upcoming, np.uint8), idle * 256 + line * 64)
        elif idle < SPINS_BEFORE_YIELDING:
            pause()
        else:
            yield_core()
        idle += 1


@routine
def run(team: int) -> None:
    pointer(team, np.int64)[_DONE] = 0
    _open(team, record(team + STEP_AT, STEP).tasks)
    _serve(team, 0)


def assist(team: int, thread: int) -> None:
    """Help with steps for as long as they follow each other closely."""
    _serve(team, thread)
