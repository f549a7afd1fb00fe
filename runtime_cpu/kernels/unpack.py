"""Decode one step of a packed matrix, 32 columns, into eight planes of unsigned levels.

Plane i holds weight i of every group of eight. `codes` points into the step's first line, and lines are 64 bytes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from quant import e8p
from quant.formats import E8P, Format
from runtime_cpu.kernels.compiler import kernel
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.memory import Ptr, loader
from runtime_cpu.kernels.vector import Vec, Vector, constant, splat, view, where

load_bytes = loader(chosen.WIDTH)
byte_vector = splat(Vector(types.uint8, chosen.WIDTH))
look_up = chosen.look_up


def _table(entries: Any) -> Callable[[Vec], Vec]:
    table = constant(types.uint8, np.resize(entries, chosen.WIDTH))
    return kernel(lambda indices: look_up(table(), indices))


_high_rank, _run_start = _table(e8p.HIGH_RANK), _table(e8p.RUN_START)
_run_length, _run_base = _table(e8p.RUN_LENGTH), _table(e8p.RUN_BASE)
_one_hot = _table(1 << np.arange(8))
_parity = _table([255 * (n.bit_count() % 2) for n in range(16)])


@kernel
def _interleave(low: Vec, high: Vec, distance: int, mask: int) -> tuple[Vec, Vec]:
    """Swap the bits of `low` outside the mask with the bits of `high` inside it: one stage of a bit transpose."""
    a, b = view(low, np.uint16), view(high, np.uint16)
    moved = (a >> distance ^ b) & mask * 0x101
    return view(a ^ moved << distance, np.uint8), view(b ^ moved, np.uint8)


@kernel
def _unpack_e8p(codes: Ptr, planes: Ptr) -> None:
    """Work on bit masks over the eight weights, one for each bit of a level, then transpose them."""
    number, signs = load_bytes(codes), load_bytes(codes + 64)
    low = number & 15
    place = _high_rank(number >> 4) - _run_start(low)
    has_two = place < _run_length(low)
    place += _run_base(low)
    twos = where(has_two, _one_hot(place & 7), 0)
    ones = where(has_two, _one_hot(place >> 3 & 7) & (twos ^ 255), number)
    odd = ones ^ signs
    shift = _parity((odd ^ odd >> 4) & 15)
    plus = signs ^ (shift & 128)
    minus = plus ^ 255
    low_even, low_odd = _interleave(shift, ones ^ minus, 1, 0x55)
    high_even, high_odd = _interleave(twos ^ minus, plus, 1, 0x55)
    w04, w26 = _interleave(low_even, high_even, 2, 0x33)
    w15, w37 = _interleave(low_odd, high_odd, 2, 0x33)
    planes[0], planes[1], planes[2], planes[3] = w04 & 15, w15 & 15, w26 & 15, w37 & 15
    planes[4], planes[5], planes[6], planes[7] = w04 >> 4, w15 >> 4, w26 >> 4, w37 >> 4


def _grid(bits: int) -> Callable[[Ptr, Ptr], None]:
    @kernel
    def unpack(codes: Ptr, planes: Ptr) -> None:
        for weight in range(8):
            level, start = byte_vector(0), 0
            for field in range(4):
                width = 8 >> field
                if bits & width:
                    line = view(load_bytes(codes + 64 * (start + weight * width // 8)), np.uint16)
                    shift = weight * width % 8 - start
                    moved = line >> shift if shift >= 0 else line << -shift
                    level |= view(moved, np.uint8) & ((1 << width) - 1) << start
                    start += width
            planes[weight] = level

    return unpack


def unpacker(number_format: Format) -> Callable[[Ptr, Ptr], None]:
    general = _unpack_e8p if number_format is E8P else _grid(number_format.bits)
    return chosen.UNPACKERS.get(number_format.name, general)
