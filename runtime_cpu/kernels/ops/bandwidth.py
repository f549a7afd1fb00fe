"""Read memory as fast as possible, to measure the bandwidth that bounds decoding."""

import numpy as np

from runtime_cpu.kernels.dsl.memory import pointer, prefetch, store
from runtime_cpu.kernels.ops.floats import LANES, floats, load
from runtime_cpu.kernels.ops.tiles import PREFETCH_BYTES


def read(address: int, size: int) -> None:
    """Overwrites the first 64 bytes, so that the loads are not optimized away."""
    values = pointer(address, np.float32)
    total = floats(0)
    for i in range(0, size >> 2, LANES):
        prefetch(values + i, PREFETCH_BYTES)
        total += load(values + i)
    store(values, total)
