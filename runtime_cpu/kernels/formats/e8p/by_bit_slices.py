"""E8P with only 16-entry look-ups: compute each bit of all eight levels at once, then transpose the bits."""

import numpy as np

from quant.formats import Format, e8p
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr
from runtime_cpu.kernels.dsl.vector import Vec, view, where
from runtime_cpu.kernels.formats.base import PARTS, Unpacker, load_part
from runtime_cpu.kernels.isa import isa

_high_rank = isa.nibble_table(e8p.HIGH_RANK)
_run_base = isa.nibble_table((e8p.RUN_BASE - e8p.RUN_START) % 256)
# Offset by 128, so that one signed comparison tests both ends of a run.
_run_offset = isa.nibble_table(128 - e8p.RUN_START)
_run_limit = isa.nibble_table(128 + e8p.RUN_LENGTH)
_one_hot = isa.nibble_table(np.tile(1 << np.arange(8), 2))
_shift_bits = isa.nibble_table([0xF1 * (n.bit_count() % 2) for n in range(16)])  # bit 0 of two levels; the last sign


@kernel
def _slice(codes: Ptr, part: int, slices: Ptr) -> None:
    """Bit masks over the eight weights, one for each bit of a level. The middle two are left inverted."""
    number = load_part(codes, 0, part)
    signs = load_part(codes, 1, part)
    rank = _high_rank(number >> 4)
    has_two = view(rank + _run_offset(number), np.int8) < view(_run_limit(number), np.int8)
    place = rank + _run_base(number)  # among the patterns with a 2
    twos = where(has_two, _one_hot(place), 0)
    ones = where(has_two, _one_hot(place >> 3 & 7) & (twos ^ 255), number)
    odd = ones ^ signs
    slices[0] = _shift_bits(odd ^ odd >> 4)
    slices[1] = odd
    slices[2] = twos ^ signs
    slices[3] = signs


@kernel
def _interleave(low: Vec, high: Vec, distance: int, mask: int) -> tuple[Vec, Vec]:
    """Swap the bits of `low` outside the mask with the bits of `high` inside it: one round of a bit transpose."""
    a = view(low, np.uint16)
    b = view(high, np.uint16)
    moved = (a >> distance ^ b) & mask * 0x101
    return view(a ^ moved << distance, np.uint8), view(b ^ moved, np.uint8)


@kernel
def _transpose(_codes: Ptr, _part: int, slices: Ptr, planes: Ptr) -> None:
    shift = slices[0]
    odd = slices[1]
    top_of_even, top_of_odd = _interleave(slices[2], slices[3], 1, 0x55)
    levels_04, levels_26 = _interleave((odd + odd) & 0xAA, top_of_even, 2, 0x33)
    levels_15, levels_37 = _interleave(odd & 0xAA, top_of_odd, 2, 0x33)
    shift_and_invert = shift & 0x11 ^ 0x66
    levels_04 ^= shift_and_invert
    levels_15 ^= shift_and_invert
    levels_26 ^= shift_and_invert
    levels_37 ^= shift ^ 0x66
    planes[0] = levels_04 & 15
    planes[1] = levels_15 & 15
    planes[2] = levels_26 & 15
    planes[3] = levels_37 & 15
    planes[4] = levels_04 >> 4
    planes[5] = levels_15 >> 4
    planes[6] = levels_26 >> 4
    planes[7] = levels_37 >> 4


def unpacker(number_format: Format) -> Unpacker:
    return Unpacker(number_format, _transpose, _slice, fills_registers=PARTS > 2)
