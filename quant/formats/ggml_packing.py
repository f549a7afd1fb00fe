"""Lay levels and scales out as llama.cpp's blocks. The gguf package's decoders are the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import quants
from numpy.typing import NDArray

type Fields = list[NDArray]


@dataclass(frozen=True)
class Packing:
    """A weight is grid[level] × its run's scale, less its run's minimum if there is one."""

    grid: tuple[int, ...]
    run: int
    """How many adjacent weights share a scale."""
    steps: range | None
    """The multiples of a block's float16 scale that a run may have. None where a block is one run."""
    fields: Callable[[NDArray, NDArray, NDArray], Fields]
    """From levels [blocks, width], steps [2, blocks, runs] and float16 bytes [2, blocks, 2]. Minimums come second."""
    minimums: bool = False


def _bits(values: NDArray, low: int, width: int, length: int) -> NDArray:
    """`width` bits of each value from bit `low`. Rows of `length` values share bytes, the first in the lowest bits."""
    rows = (values >> low & (1 << width) - 1).reshape(len(values), -1, 8 // width, length)
    return (rows << np.arange(0, 8, width)[:, None]).sum(2).reshape(len(values), -1)


def _q2_k(levels: NDArray, steps: NDArray, halves: NDArray) -> Fields:
    return [steps[0] | steps[1] << 4, _bits(levels, 0, 2, 32), *halves]


def _q3_k(levels: NDArray, steps: NDArray, halves: NDArray) -> Fields:
    scales = steps[0] + 32
    return [_bits(levels, 2, 1, 32), _bits(levels, 0, 2, 32), _bits(scales, 0, 4, 8), _bits(scales, 4, 2, 4), halves[0]]


def _iq4_xs(levels: NDArray, steps: NDArray, halves: NDArray) -> Fields:
    return [halves[0], _bits(steps[0] + 32, 4, 2, 1), _bits(steps[0] + 32, 0, 4, 1), _bits(levels, 0, 4, 16)]


def _q6_k(levels: NDArray, steps: NDArray, halves: NDArray) -> Fields:
    return [_bits(levels, 0, 4, 64), _bits(levels, 4, 2, 32), steps[0], halves[0]]


def _iq4_nl(levels: NDArray, _steps: NDArray, halves: NDArray) -> Fields:
    return [halves[0], _bits(levels, 0, 4, 16)]


def _q5_0(levels: NDArray, _steps: NDArray, halves: NDArray) -> Fields:
    return [halves[0], _bits(levels, 4, 1, 1), _bits(levels, 0, 4, 16)]


def _q8_0(levels: NDArray, _steps: NDArray, halves: NDArray) -> Fields:
    return [halves[0], levels - 127]


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(1 << bits - 1), 1 << bits - 1))


PACKINGS = {
    "Q2_K": Packing((0, 1, 2, 3), 16, range(16), _q2_k, minimums=True),
    "Q3_K": Packing(_signed(3), 16, range(-32, 32), _q3_k),
    "IQ4_XS": Packing(quants.IQ4_NL.kvalues, 32, range(-32, 32), _iq4_xs),
    "IQ4_NL": Packing(quants.IQ4_NL.kvalues, 32, None, _iq4_nl),
    "Q5_0": Packing(_signed(5), 32, None, _q5_0),
    "Q6_K": Packing(_signed(6), 16, range(-128, 128), _q6_k),
    # Without -128, which llama.cpp's x86 kernels cannot negate.
    "Q8_0": Packing(_signed(8)[1:], 32, None, _q8_0),
}
