"""bfloat16 numbers in NumPy. ml_dtypes has them too, but importing it would be a third of a command's start-up."""

import numpy as np
from numpy.typing import NDArray

DTYPE = np.dtype("V2")
"""Opaque, so that using such an array as numbers is an error."""


def encode(values: NDArray) -> NDArray:
    """The upper half of each float32, rounded to nearest with ties to even."""
    bits = np.where(np.isnan(values), np.nan, values).astype(np.float32).view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16).view(DTYPE)


def decode(stored: NDArray) -> NDArray[np.float32]:
    return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
