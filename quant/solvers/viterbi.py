"""The Viterbi search for the streams of `quant.formats.trellis`.

Before lane p the state is (older, last) = (n[p - 2], n[p - 1]). The nibble `new` leads to the state (last, new) at a
cost that depends on a = new ^ older and on last, so

    total'[last, new] = min over a of total[new ^ a, last] + cost[a, last]

Costs are 16-bit integers, which doubles the lanes of a vector. The two inner steps treat all 256 states as one LLVM
vector, which LLVM cuts to fit any processor. They live in this file because Numba's cache watches no other.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

STATES = 256
MOST_COST = 16383
"""Costs are cut off here. Any state is two steps from the best one, so totals stay within twice this of the least."""

_LANES = 64
_EXCLUDED = 2 * MOST_COST + 1  # a total that no path from the start reaches; two more costs still fit in 16 bits
_LOOKAHEAD = 6  # lanes on either side of the seam that decide its state

_FLOATS = ir.VectorType(ir.FloatType(), STATES)
_TOTALS = ir.VectorType(ir.IntType(16), STATES)
_FLOAT_ROWS = numba.float32[:, ::1]
_TOTAL_ROWS = numba.uint16[:, ::1]


def _load(builder: ir.IRBuilder, array: Any, row: ir.Value, kind: ir.VectorType) -> ir.Value:
    start = builder.bitcast(array.data, kind.as_pointer())
    return builder.load(builder.gep(start, [row]), align=2)


def _store(builder: ir.IRBuilder, array: Any, row: ir.Value, vector: ir.Value) -> None:
    start = builder.bitcast(array.data, vector.type.as_pointer())
    builder.store(vector, builder.gep(start, [row]), align=2)


def _shuffle(builder: ir.IRBuilder, vector: ir.Value, places: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(places))(list(places)))


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, single, [0] * STATES)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value, **flags: Any) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **flags)


def _unpack(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> list[Any]:
    """Arrays as structures with `data` and `shape`, and integers as they are."""
    return [
        context.make_array(kind)(context, builder, value) if isinstance(kind, numba.types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


@intrinsic
def _fill_costs(_typing, costs, lane, codebook, targets, gains, planes):  # type: ignore[no-untyped-def]
    """costs[lane] = Σ (gains[p, lane] × (codebook[p] - targets[p, lane]))² over planes p, less its least entry.

    Without the subtraction, a target far outside the codebook would cut every cost off at the same value.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        costs, lane, codebook, targets, gains, planes = _unpack(context, builder, signature, arguments)
        squares = cgutils.alloca_once_value(builder, _FLOATS(None))
        with cgutils.for_range(builder, planes) as loop:
            place = builder.add(builder.mul(loop.index, lane.type(_LANES)), lane)
            gain = builder.load(builder.gep(gains.data, [place]))
            offset = builder.fneg(builder.fmul(gain, builder.load(builder.gep(targets.data, [place]))))
            points = _load(builder, codebook, loop.index, _FLOATS)
            operands = points, _broadcast(builder, gain), _broadcast(builder, offset)
            errors = _call(builder, "llvm.fmuladd.v256f32", _FLOATS, *operands)
            builder.store(
                _call(builder, "llvm.fmuladd.v256f32", _FLOATS, errors, errors, builder.load(squares)), squares
            )
        exact = builder.load(squares)
        least = _call(builder, "llvm.vector.reduce.fmin.v256f32", ir.FloatType(), exact, fastmath=["nnan", "nsz"])
        excess = builder.fsub(exact, _broadcast(builder, least))
        most = _FLOATS(float(MOST_COST))
        limited = builder.select(builder.fcmp_ordered("<", excess, most), excess, most)
        _store(builder, costs, lane, builder.fptosi(limited, _TOTALS))

    return numba.void(_TOTAL_ROWS, numba.intp, _FLOAT_ROWS, _FLOAT_ROWS, _FLOAT_ROWS, numba.intp), generate


@intrinsic
def _advance(_typing, totals, time, costs, lane):  # type: ignore[no-untyped-def]
    """totals[time + 1] from totals[time] and costs[lane], less its least entry."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        totals, time, costs, lane = _unpack(context, builder, signature, arguments)
        before = _load(builder, totals, time, _TOTALS)
        cost = _load(builder, costs, lane, _TOTALS)
        best = None  # [new, last]
        for a in range(16):
            origins = _shuffle(builder, before, [state ^ a << 4 for state in range(STATES)])
            paths = builder.add(origins, _shuffle(builder, cost, [a << 4 | state & 15 for state in range(STATES)]))
            best = paths if best is None else _call(builder, "llvm.umin.v256i16", _TOTALS, best, paths)
        least = _call(builder, "llvm.vector.reduce.umin.v256i16", _TOTALS.element, best)
        transposed = _shuffle(builder, best, [(state & 15) << 4 | state >> 4 for state in range(STATES)])
        _store(builder, totals, builder.add(time, time.type(1)), builder.sub(transposed, _broadcast(builder, least)))

    return numba.void(_TOTAL_ROWS, numba.intp, _TOTAL_ROWS, numba.intp), generate


def _compiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    dispatcher = numba.njit(function, nogil=True)
    with suppress(RuntimeError):  # without a writable cache, every process compiles
        dispatcher.enable_caching()
    return dispatcher


@_compiled
def _aligned_rows(count: int) -> NDArray[np.uint16]:
    """[count, 256] from the start of a cache line, so that no vector straddles two."""
    space = np.empty(count * STATES + 32, np.uint16)
    start = 32 - np.int64(space.ctypes.data % 64) // 2
    return space[start : start + count * STATES].reshape(count, STATES)


@_compiled
def _earlier_state(totals: NDArray, time: int, costs: NDArray, lane: int, state: int) -> int:
    """The state at `time` on the best path to `state` one lane later. Redoing this is cheaper than recording it."""
    last, new = state >> 4, state & 15
    best = 1 << 30
    for older in range(16):
        total = totals[time, older << 4 | last] + costs[lane, ((new ^ older) & 15) << 4 | last & 15]
        best = min(best, int(total) << 4 | older)
    return (best & 15) << 4 | last


@_compiled
def _search(costs: NDArray, totals: NDArray, nibbles: NDArray) -> None:
    """A stream must end in the state that it starts from. A free search across the seam picks that state."""
    totals[0] = 0
    for time in range(2 * _LOOKAHEAD):
        _advance(totals, time, costs, (time - _LOOKAHEAD) % _LANES)
    state = int(totals[2 * _LOOKAHEAD].argmin())
    for lane in range(_LOOKAHEAD - 1, -1, -1):
        state = _earlier_state(totals, _LOOKAHEAD + lane, costs, lane, state)

    totals[0] = _EXCLUDED
    totals[0, state] = 0
    for lane in range(_LANES):
        _advance(totals, lane, costs, lane)
    for lane in range(_LANES - 1, -1, -1):
        nibbles[lane] = state & 15
        state = _earlier_state(totals, lane, costs, lane, state)


@_compiled
def encode(
    values: NDArray[np.float32],
    row_gains: NDArray[np.float32],
    column_gains: NDArray[np.float32],
    codebooks: NDArray[np.float32],
    plane_counts: NDArray[np.int64],
    streams: NDArray[np.int64],
    signed: bool,
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """The nearest code to each block of values [k, 16 rows, planes × 4 groups]: its values, and its nibbles [k, 64].

    An error is multiplied by row_gains [k, 16] and column_gains [k, planes × 4], then squared to give a cost. Block i
    is stream s = streams[i] of its step, which gives plane_counts[s] planes from codebooks[s] [planes, 16 a + last].
    """
    rounded = np.zeros_like(values)
    nibbles = np.empty((len(values), _LANES), np.uint8)
    costs = _aligned_rows(_LANES)
    totals = _aligned_rows(_LANES + 1)
    targets = np.empty((codebooks.shape[1], _LANES), np.float32)
    gains = np.empty_like(targets)
    for block in range(len(values)):
        codebook = codebooks[streams[block]]
        planes = plane_counts[streams[block]]
        for plane in range(planes):
            for lane in range(_LANES):
                row, column = lane >> 2, 4 * plane + (lane & 3)
                value = values[block, row, column]
                targets[plane, lane] = abs(value) if signed else value
                gains[plane, lane] = row_gains[block, row] * column_gains[block, column]
        for lane in range(_LANES):
            _fill_costs(costs, lane, codebook, targets, gains, planes)
        stream = nibbles[block]
        _search(costs, totals, stream)
        for plane in range(planes):
            for lane in range(_LANES):
                row, column = lane >> 2, 4 * plane + (lane & 3)
                point = codebook[plane, (stream[lane] ^ stream[lane - 2]) << 4 | stream[lane - 1]]
                rounded[block, row, column] = -point if signed and values[block, row, column] < 0 else point
    return rounded, nibbles
