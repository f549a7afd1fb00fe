"""Memory that NumPy shares with native code."""

import mmap

import numpy as np
from numpy.typing import DTypeLike, NDArray


def pages(count: int, dtype: DTypeLike = np.uint8) -> NDArray:
    """Aligned zeros that take RAM only where they are written."""
    return np.frombuffer(mmap.mmap(-1, max(1, count) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


def address(array: NDArray | None) -> int:
    return 0 if array is None else array.ctypes.data
