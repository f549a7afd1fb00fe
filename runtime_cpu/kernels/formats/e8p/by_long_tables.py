"""E8P with ARM's look-ups in up to 64 bytes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from quant.formats import Format, e8p
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr
from runtime_cpu.kernels.dsl.vector import Vec, where
from runtime_cpu.kernels.formats.base import Unpacker, byte_vector, load_part
from runtime_cpu.kernels.isa import isa


def _size_table(sizes: NDArray) -> Callable[..., Vec]:
    """From a row's index to its four sizes, at two bits each."""
    return isa.long_table((sizes << [0, 2, 4, 6]).sum(1))


def _sign_table(first: int, second: int, ends_group: bool = False) -> Callable[..., Vec]:
    """From the inverted shift and four signs to the levels that two of those weights have at size 0, a nibble each."""
    inverted_shift, signs = np.divmod(np.arange(32), 16)
    shift = 1 - inverted_shift
    if ends_group:  # the last sign is stored XORed with the shift
        signs ^= shift << 3
    low = np.where(signs >> first & 1, 8, 6) + shift
    high = np.where(signs >> second & 1, 8, 6) + shift
    return isa.long_table(high << 4 | low)


_high_rank = isa.long_table(e8p.HIGH_RANK)
_run_start = isa.long_table(e8p.RUN_START)
_run_length = isa.long_table(e8p.RUN_LENGTH)
_run_base = isa.long_table(e8p.RUN_BASE)
_mask_sizes = _size_table(np.arange(16)[:, None] >> np.arange(4) & 1)
_front_sizes = _size_table(e8p.SIZES[e8p.WITH_A_TWO, :4])
_back_sizes = _size_table(e8p.SIZES[e8p.WITH_A_TWO, 4:])
_even_levels = _sign_table(0, 2)
_odd_levels = _sign_table(1, 3)
_last_levels = _sign_table(1, 3, ends_group=True)


@kernel
def _unpack(codes: Ptr, part: int, _stash: Ptr, planes: Ptr) -> None:
    number = load_part(codes, 0, part)
    signs = load_part(codes, 1, part)
    low = number & 15
    high = number >> 4
    along_run = _high_rank(high) - _run_start(low)
    is_mask = where(along_run < _run_length(low), byte_vector(0), 255)
    place = along_run + _run_base(low) | is_mask  # among the patterns with a 2, or past their end
    front = _front_sizes(_mask_sizes(low), place)
    back = _back_sizes(_mask_sizes(high), place)
    inverted_shift = isa.count_bits(front ^ back ^ signs) + is_mask & 1  # counting bits takes a 2 for odd
    front_signs = isa.join_nibbles(signs, inverted_shift)
    back_signs = isa.join_nibbles(signs >> 4, inverted_shift)
    # Sizes count up from a positive level and down from a negative one, which is an XOR in both cases.
    levels_02 = _even_levels(front_signs) ^ (front + front) & 0x66
    levels_13 = _odd_levels(front_signs) ^ front >> 1 & 0x66
    levels_46 = _even_levels(back_signs) ^ (back + back) & 0x66
    levels_57 = _last_levels(back_signs) ^ back >> 1 & 0x66
    planes[0] = levels_02 & 15
    planes[1] = levels_13 & 15
    planes[2] = levels_02 >> 4
    planes[3] = levels_13 >> 4
    planes[4] = levels_46 & 15
    planes[5] = levels_57 & 15
    planes[6] = levels_46 >> 4
    planes[7] = levels_57 >> 4


def unpacker(number_format: Format) -> Unpacker:
    return Unpacker(number_format, _unpack, fills_registers=True)
