"""Run a step on several threads. They claim the tasks of the open stage, and whoever finishes its last task goes on.

A waiting thread holds no task, so helpers are optional: the caller of `run` finishes a step by itself if they are
asleep, or if the system has given their cores to someone else. `team` is the address of the memory that all share.
"""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import (
    atomic_add,
    atomic_read,
    atomic_write,
    pointer,
    prefetch,
    record,
    size_of,
    yield_core,
)
from runtime_cpu.kernels.formats.base import LINE
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.records import STEP_AT, Step, Task
from runtime_cpu.kernels.tasks import perform

_SPINS_BEFORE_YIELDING = 4000
_SPINS_BEFORE_SLEEPING = 6000
_SPINS_THAT_PREFETCH = 64
_LINES_PER_SPIN = 4

# The counters share a cache line, since a thread updates one right after the other.
_UNCLAIMED = 0
_UNFINISHED = 1
_OPEN_STAGE = 2
_DONE = 3


@routine
def _go_on(team: int, stage: int, scratch: int) -> None:
    """Open the next stage that can be shared. One of a single task is run on the spot, which saves a barrier."""
    counters = pointer(team, np.int64)
    step = record(team + STEP_AT, Step)
    while stage != step.tasks + step.count * size_of(Task):
        task = record(stage, Task)
        if task.parts > 1:
            counters[_OPEN_STAGE] = stage
            counters[_UNFINISHED] = task.parts
            atomic_write(counters + _UNCLAIMED, task.parts)
            return
        perform(task.kind, task, step, scratch)
        stage += size_of(Task)
    atomic_write(counters + _DONE, 1)


@routine
def _claim(team: int, thread: int) -> int:
    """Run a task if one is free. Returns the weights that are worth prefetching next, or 0."""
    counters = pointer(team, np.int64)
    unclaimed = atomic_add(counters + _UNCLAIMED, -1)
    if unclaimed <= 0:
        return 0
    # The stage cannot close while this task is unfinished, so until then its records are safe to read.
    step = record(team + STEP_AT, Step)
    scratch = step.scratch + thread * step.scratch_bytes
    stage = counters[_OPEN_STAGE]
    parts = record(stage, Task).parts
    task = record(stage, Task, parts - unclaimed)
    perform(task.kind, task, step, scratch)
    upcoming = task.upcoming
    if atomic_add(counters + _UNFINISHED, -1) == 1:
        _go_on(team, stage + parts * size_of(Task), scratch)
    return upcoming


@kernel
def _serve(team: int, thread: int) -> None:
    """Thread 0 until the step is done, and the others until they have been idle for long."""
    counters = pointer(team, np.int64)
    spins = upcoming = 0
    while not atomic_read(counters + _DONE) if thread == 0 else spins < _SPINS_BEFORE_SLEEPING:
        if atomic_read(counters + _UNCLAIMED) > 0:
            upcoming = _claim(team, thread)
            spins = 0
            continue
        if upcoming and spins < _SPINS_THAT_PREFETCH:  # keep memory busy while waiting
            for line in range(_LINES_PER_SPIN):
                prefetch(pointer(upcoming, np.uint8), (spins * _LINES_PER_SPIN + line) * LINE)
        elif spins < _SPINS_BEFORE_YIELDING:
            isa.pause()
        else:
            yield_core()
        spins += 1


@routine
def run(team: int) -> None:
    """Run the step, as thread 0."""
    step = record(team + STEP_AT, Step)
    pointer(team, np.int64)[_DONE] = 0
    _go_on(team, step.tasks, step.scratch)
    _serve(team, 0)


def assist(team: int, thread: int) -> None:
    """Help with steps for as long as they follow each other closely."""
    _serve(team, thread)
