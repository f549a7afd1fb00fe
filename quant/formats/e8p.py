"""QuIP#'s E8P codebook: eight weights in two bytes.

A codeword is s ⊙ a ± ¼. The pattern a = m + ½ has sizes m in {0, 1, 2}, and the signs s make Σ sᵢaᵢ even.

Byte 0 numbers the pattern. A pattern without a 2 has its own bit mask as its number. The 64 other numbers go to the
patterns with a 2, in an order that 16-entry tables can compute, since AVX2 looks up no more than that at once.

Byte 1 holds the signs (1 is plus), with the shift (1 is +¼) XORed into the top bit. The eighth sign follows from the
other seven, so the parity of the sizes and this byte gives the shift back.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from quant.formats.base import Bytes, GroupFormat

ZERO = 7.5
"""A level is 2 × codeword + ZERO, an integer from 2 to 13."""

# The 29 patterns of squared norm 12 have five 1s. These are the places of their three 0s.
_GAPS = [
    *combinations(range(4), 3),
    *((i, *pair) for i in range(4) for pair in combinations(range(4, 8), 2) if (i, *pair) != (1, 4, 5)),
    (0, 1, 4),
    (2, 3, 7),
]
_MASKS = {n for n in range(256) if n.bit_count() <= 4} | {255 - sum(1 << i for i in gaps) for gaps in _GAPS}

# In this order of high nibbles, the numbers that are no masks form one run for each low nibble.
_HIGH_ORDER = [14, 15, 13, 11, 7, 12, 3, 5, 6, 9, 10, 1, 2, 4, 8, 0]
_RUNS = [[rank for rank, high in enumerate(_HIGH_ORDER) if high << 4 | low not in _MASKS] for low in range(16)]
HIGH_RANK = np.argsort(_HIGH_ORDER)
RUN_START = np.array([run[0] if run else 0 for run in _RUNS])
RUN_LENGTH = np.array([len(run) for run in _RUNS])
RUN_BASE = np.cumsum(RUN_LENGTH) - RUN_LENGTH

_PLACES = np.arange(8)


def _pattern(number: int) -> NDArray[np.int64]:
    if number in _MASKS:
        return number >> _PLACES & 1
    high, low = divmod(number, 16)
    place_of_one, place_of_two = divmod(RUN_BASE[low] + HIGH_RANK[high] - RUN_START[low], 8)
    return np.where(place_of_two == _PLACES, 2, place_of_one == _PLACES)


SIZES = np.array([_pattern(number) for number in range(256)])
"""The sizes m of each pattern, [256, 8]."""
WITH_A_TWO = [_HIGH_ORDER[rank] << 4 | low for low, run in enumerate(_RUNS) for rank in run]
"""The numbers of the 64 patterns that are no masks, run after run."""


def _all_levels() -> Bytes:
    sizes = SIZES.astype(np.uint8)
    plus = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None, None], axis=-1, bitorder="little").repeat(256, 1)
    shift = (plus.sum(-1, dtype=np.uint8) + sizes.sum(-1, dtype=np.uint8)) & 1
    plus[..., 7] ^= shift
    return (2 * np.where(plus, 4 + sizes, 3 - sizes) + shift[..., None]).reshape(-1, 8)


LEVELS = _all_levels()
"""The levels of each code, read as a little-endian 16-bit number: [65536, 8]."""

_TERNARY = (3**_PLACES).astype(np.uint16)
_NUMBERS = np.zeros(3**8, np.uint8)
_NUMBERS[SIZES @ _TERNARY] = np.arange(256)


@dataclass(frozen=True, kw_only=True)
class Lattice(GroupFormat):
    kernel = "e8p"
    rounder = "quant.solvers.e8p:E8PRounder"
    digit_bytes = 2

    def encode_groups(self, levels: Bytes) -> Bytes:
        plus = levels >= 8
        sizes = np.where(plus, levels, 15 - levels) >> 1 & 3
        signs = np.packbits(plus, axis=-1, bitorder="little")[..., 0] ^ (levels[..., 0] << 7)
        return np.stack([_NUMBERS[sizes @ _TERNARY], signs], -1)

    def decode_groups(self, codes: Bytes) -> Bytes:
        return LEVELS.take(np.ascontiguousarray(codes).view("<u2")[..., 0], axis=0)


E8P = Lattice(name="e8p", bits=2, level_bits=4, zero=ZERO, step=0.485, error=0.091)
