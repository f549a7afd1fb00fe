"""Evenly spaced integer grids: eight levels of b bits in b bytes.

A level is cut into fields of 8, 4, 2 or 1 bits, so that no field crosses a byte. The widest holds the lowest bits.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def fields(bits: int) -> Iterator[tuple[int, int]]:
    """Each field's width and start. The start is both its lowest bit in a level and its first byte in a group."""
    start = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, start
            start += width


def decode(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Bytes [..., bits] to levels [..., 8]."""
    levels = np.zeros((*codes.shape[:-1], 8), np.uint8)
    for width, start in fields(codes.shape[-1]):
        for weight in range(8):
            byte, shift = divmod(weight * width, 8)
            levels[..., weight] |= (codes[..., start + byte] >> shift & (1 << width) - 1) << start
    return levels


def encode(levels: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Levels [..., 8] to bytes [..., bits]."""
    codes = np.zeros((*levels.shape[:-1], bits), np.uint8)
    for width, start in fields(bits):
        for weight in range(8):
            byte, shift = divmod(weight * width, 8)
            codes[..., start + byte] |= (levels[..., weight] >> start & (1 << width) - 1) << shift
    return codes
