"""Decode one step of a packed matrix, 32 columns, into eight planes of unsigned levels.

Plane i holds weight i of every group of eight. `codes` points into the step's first line, and lines are 64 bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from quant.formats import E8P, Format, e8p
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader, registers
from runtime_cpu.kernels.dsl.vector import Vec, Vector, constant, splat, view, where
from runtime_cpu.kernels.isa import chosen, common

SLICES = 4
_SHIFTED = chosen.SHIFTED

load_bytes = loader(chosen.WIDTH)
byte_vector = splat(Vector(types.uint8, chosen.WIDTH))
look_up = chosen.look_up


def _table(entries: Any) -> Callable[[Vec], Vec]:
    table = constant(types.uint8, np.resize(entries, chosen.WIDTH))
    return kernel(lambda indices: look_up(table(), indices))


_high_rank, _run_base = _table(e8p.HIGH_RANK), _table((e8p.RUN_BASE - e8p.RUN_START) % 256)
# Offset by 128, so that one signed comparison tests both ends of a run.
_run_offset, _run_limit = _table(128 - e8p.RUN_START), _table(128 + e8p.RUN_LENGTH)
_one_hot = _table(np.tile(1 << np.arange(8), 2))
_shift_of = _table([0xF1 * (n.bit_count() % 2) for n in range(16)])  # bit 0 of two levels, and the eighth sign


class Unpacker(NamedTuple):
    """`begin(codes, slices)` may leave SLICES vectors for `finish(codes, slices, planes)`.

    A loop that begins a few steps ahead of finishing has shorter chains of dependent instructions, and runs up to a
    third faster.
    """

    begin: Callable[[Ptr, Ptr], None]
    finish: Callable[[Ptr, Ptr, Ptr], None]

    def at_once(self) -> Callable[[Ptr, Ptr], None]:
        begin, finish = self

        @kernel
        def unpack(codes: Ptr, planes: Ptr) -> None:
            slices = registers(byte_vector(0))
            begin(codes, slices)
            finish(codes, slices, planes)

        return unpack


@kernel
def _interleave(low: Vec, high: Vec, distance: int, mask: int) -> tuple[Vec, Vec]:
    """Swap the bits of `low` outside the mask with the bits of `high` inside it: one stage of a bit transpose."""
    a, b = view(low, np.uint16), view(high, np.uint16)
    moved = (a >> distance ^ b) & mask * 0x101
    return view(a ^ moved << distance, np.uint8), view(b ^ moved, np.uint8)


@kernel
def _slice_e8p(codes: Ptr, slices: Ptr) -> None:
    """Bit masks over the eight weights, one for each bit of a level. The middle two are left inverted."""
    number, signs = load_bytes(codes), load_bytes(codes + 64)
    low, rank = number & 15, _high_rank(number >> 4)
    has_two = view(rank + _run_offset(low), np.int8) < view(_run_limit(low), np.int8)
    place = rank + _run_base(low)
    twos = where(has_two, _one_hot(place & 15), 0)
    odd = where(has_two, _one_hot(place >> 3 & 7) & (twos ^ 255), number) ^ signs
    slices[0], slices[1], slices[2], slices[3] = _shift_of((odd ^ odd >> 4) & 15), odd, twos ^ signs, signs


@kernel
def _transpose_e8p(_codes: Ptr, slices: Ptr, planes: Ptr) -> None:
    shift, odd = slices[0], slices[1]
    high_even, high_odd = _interleave(slices[2], slices[3], 1, 0x55)
    w04, w26 = _interleave((odd + odd) & 0xAA, high_even, 2, 0x33)
    w15, w37 = _interleave(odd & 0xAA, high_odd, 2, 0x33)
    fix = shift & 0x11 ^ 0x66
    w04, w15, w26, w37 = w04 ^ fix, w15 ^ fix, w26 ^ fix, w37 ^ (shift ^ 0x66)
    planes[0], planes[1], planes[2], planes[3] = w04 & 15, w15 & 15, w26 & 15, w37 & 15
    planes[4], planes[5], planes[6], planes[7] = w04 >> 4, w15 >> 4, w26 >> 4, w37 >> 4


def _grid(bits: int, lowered: int) -> Callable[[Ptr, Ptr, Ptr], None]:
    @kernel
    def unpack(codes: Ptr, _slices: Ptr, planes: Ptr) -> None:
        for weight in range(8):
            level, start = byte_vector(0), 0
            for field in range(4):
                width = 8 >> field
                if bits & width:
                    line = view(load_bytes(codes + 64 * (start + weight * width // 8)), _SHIFTED)
                    shift = weight * width % 8 - start
                    moved = line >> shift if shift >= 0 else line << -shift
                    level |= view(moved, np.uint8) & ((1 << width) - 1) << start
                    start += width
            planes[weight] = level ^ lowered

    return unpack


def unpacker(number_format: Format, lowered: int = 0) -> Unpacker:
    """With `lowered` 128, full bytes come out as signed levels that much lower."""
    if number_format is E8P:
        return Unpacker(*chosen.e8p_unpacker or (_slice_e8p, _transpose_e8p))
    return Unpacker(common.nothing, _grid(number_format.bits, lowered))
