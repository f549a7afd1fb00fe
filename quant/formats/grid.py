"""Evenly spaced integer grids: eight levels of b bits in b bytes.

A level is cut into fields of 8, 4, 2 or 1 bits, so that no field crosses a byte. The widest holds the lowest bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quant.formats.base import Bytes, GroupFormat


def fields(bits: int) -> Iterator[tuple[int, int]]:
    """Each field's width and start. The start is both its lowest bit in a level and its first byte in a group."""
    start = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, start
            start += width


def decode(codes: Bytes) -> Bytes:
    """Bytes [..., bits] to levels [..., 8]."""
    levels = np.zeros((*codes.shape[:-1], 8), np.uint8)
    for width, start in fields(codes.shape[-1]):
        for weight in range(8):
            byte, shift = divmod(weight * width, 8)
            levels[..., weight] |= (codes[..., start + byte] >> shift & (1 << width) - 1) << start
    return levels


def encode(levels: Bytes, bits: int) -> Bytes:
    """Levels [..., 8] to bytes [..., bits]."""
    codes = np.zeros((*levels.shape[:-1], bits), np.uint8)
    for width, start in fields(bits):
        for weight in range(8):
            byte, shift = divmod(weight * width, 8)
            codes[..., start + byte] |= (levels[..., weight] >> start & (1 << width) - 1) << shift
    return codes


@dataclass(frozen=True, kw_only=True)
class Grid(GroupFormat):
    kernel = "grid"
    rounder = "quant.solvers.scalar:ScalarRounder"

    def encode_groups(self, levels: Bytes) -> Bytes:
        return encode(levels, self.bits)

    def decode_groups(self, codes: Bytes) -> Bytes:
        return decode(codes)


# Stock runtimes want an integer zero. Only the coarsest grids gain enough from symmetry to pay for a correction.
GRID_FORMATS = (
    Grid(name="int2", bits=2, level_bits=2, zero=1.5, step=0.996, error=0.119),
    Grid(name="int3", bits=3, level_bits=3, zero=3.5, step=0.586, error=0.0374),
    Grid(name="int4", bits=4, level_bits=4, zero=8, step=0.339, error=0.0118),
    Grid(name="int5", bits=5, level_bits=5, zero=16, step=0.189, error=0.00352),
    Grid(name="int6", bits=6, level_bits=6, zero=32, step=0.104, error=0.00104),
    Grid(name="int8", bits=8, level_bits=8, zero=128, step=0.031, error=0.000088),
)
