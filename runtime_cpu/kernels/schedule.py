"""The entry points: threads take a step's tasks in order and wait for each task's stage to open.

Helpers are optional. The caller of `run` finishes a step by itself if none of them is awake.
"""

import numpy as np

from runtime_cpu.kernels.compiler import kernel, routine
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.memory import Ptr, atomic_add, atomic_read, atomic_write, pointer, prefetch, record, yield_core
from runtime_cpu.kernels.tasks import perform
from runtime_cpu.records import FINISHED_AT, STEP, STEP_AT, TASK, UNCLAIMED_AT

SPINS_BEFORE_YIELDING = 4000
YIELDS_BEFORE_SLEEPING = 2000
WARM_BYTES = 16384

_TASK_BYTES = TASK.itemsize
pause = chosen.pause


@kernel
def _wait(finished: Ptr, count: int, upcoming: int) -> None:
    """Fetch the weights that come next while waiting, so that memory stays busy."""
    spins = 0
    while atomic_read(finished) < count:
        if upcoming and spins * 256 < WARM_BYTES:
            for line in range(4):
                prefetch(pointer(upcoming, np.uint8), spins * 256 + line * 64)
        elif spins < SPINS_BEFORE_YIELDING:
            pause()
        else:
            yield_core()
        spins += 1


@routine
def _work(team: int, thread: int) -> None:
    step, finished = record(team + STEP_AT, STEP), pointer(team + FINISHED_AT, np.int64)
    while True:
        unclaimed = atomic_add(pointer(team + UNCLAIMED_AT, np.int64), -1)
        if unclaimed <= 0:
            return
        # The step cannot end while this task is unfinished, so from here on its record is safe to read.
        index = step.count - unclaimed
        task = record(step.tasks + index * _TASK_BYTES, TASK)
        _wait(finished, index - task.part, task.upcoming)
        perform(task.kind, task, step, step.scratch + thread * step.scratch_bytes)
        atomic_add(finished, 1)


def run(team: int) -> None:
    count, finished = record(team + STEP_AT, STEP).count, pointer(team + FINISHED_AT, np.int64)
    atomic_write(finished, 0)
    atomic_write(pointer(team + UNCLAIMED_AT, np.int64), count)
    _work(team, 0)
    _wait(finished, count, 0)


def assist(team: int, thread: int) -> None:
    """Help with steps for as long as they follow each other closely."""
    idle = 0
    while idle < SPINS_BEFORE_YIELDING + YIELDS_BEFORE_SLEEPING:
        idle += 1
        if atomic_read(pointer(team + UNCLAIMED_AT, np.int64)) > 0:
            _work(team, thread)
            idle = 0
        elif idle < SPINS_BEFORE_YIELDING:
            pause()
        else:
            yield_core()
