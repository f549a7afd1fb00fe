"""Read and check the permutation of a thin factor."""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import address_of, pointer, record, size_of
from runtime_cpu.kernels.ops.floats import LANES
from runtime_cpu.kernels.plan.directory import find
from runtime_cpu.kernels.plan.memory import allocate
from runtime_cpu.kernels.plan.names import child
from runtime_cpu.kernels.records import Engine, Permutation, Status


@fallible
def read_permutation(engine: Engine, thin: int, width: int) -> int:
    """The address of the named thin factor's `Permutation`, or 0 if the file has no such factor."""
    stored, size = find(engine, child(thin, "rest"))
    if not stored:
        return 0
    count = size >> 2
    ensure(size % 4 == 0 and 0 < count < width, Status.DAMAGED)
    permutation = record(allocate(engine, size_of(Permutation)), Permutation)
    permutation.width = width
    permutation.rank = width - count
    permutation.rest = allocate(engine, size)  # a copy, since the checked indices must not change under us
    permutation.moves = allocate(engine, 8 * (width // LANES + count + 1))  # each run may end in a short move

    rest = pointer(permutation.rest, np.int32)
    moves = pointer(permutation.moves, np.int32)
    run_start = 0
    for i in range(count + 1):  # the run of pivots before rest[i], and at last the one after them all
        run_stop = width
        if i < count:
            run_stop = pointer(stored, np.int32)[i]
            ensure(run_start <= run_stop < width, Status.DAMAGED)
            rest[i] = run_stop
        for channel in range(run_start, run_stop, LANES):
            moves[2 * permutation.move_count] = channel
            moves[2 * permutation.move_count + 1] = channel - i
            permutation.move_count += 1
        run_start = run_stop + 1
    return address_of(permutation)
