"""The permutation of compact factors, which parts a vector's channels into pivots and the rest.

Pivots come in runs, so they move 16 floats at a time. A move that passes the end of its run is put right by those
after it, and the last may touch up to 15 floats past either array.
"""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import routine
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, record, store
from runtime_cpu.kernels.formats.float16 import load_halves
from runtime_cpu.kernels.ops.floats import LANES, floats, load
from runtime_cpu.kernels.records import Permutation, Scatter


@routine
def split(permutation: Permutation, x: Ptr, pivots_out: Ptr, rest_out: Ptr) -> None:
    """pivots_out = x[pivots] and rest_out = x[rest]"""
    moves = pointer(permutation.moves, np.int32)
    for move in range(permutation.move_count):
        channel = moves[2 * move]
        pivot = moves[2 * move + 1]
        store(pivots_out + pivot, load(x + channel))
    rest = pointer(permutation.rest, np.int32)
    for i in range(permutation.width - permutation.rank):
        rest_out[i] = x[rest[i]]


@routine
def scatter(spec: Scatter, token: int, scratch: int) -> None:
    """y[pivots] = z and y[rest] = A z, and then out = y + bias."""
    permutation = record(spec.permutation, Permutation)
    source = pointer(spec.source, np.float32) + token * spec.stride
    y = pointer(scratch, np.float32)
    moves = pointer(permutation.moves, np.int32)
    for move in range(permutation.move_count):
        channel = moves[2 * move]
        pivot = moves[2 * move + 1]
        store(y + channel, load(source + pivot))
    rest = pointer(permutation.rest, np.int32)
    rest_values = source + permutation.rank
    for i in range(permutation.width - permutation.rank):
        y[rest[i]] = rest_values[i]

    out = pointer(spec.out, np.float32) + token * spec.out_stride
    for i in range(0, permutation.width, LANES):
        addend = load_halves(pointer(spec.bias, np.uint16) + i) if spec.bias else floats(0)
        if spec.accumulate:
            addend += load(out + i)
        store(out + i, load(y + i) + addend)
