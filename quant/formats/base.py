"""What a number format is. A stored weight is (level - zero) × its row's scale."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]

TILE_ROWS = 16
STEP_COLUMNS = 32
GROUP = 8
"""Adjacent weights of one row, which share a lane."""
LANES = TILE_ROWS * STEP_COLUMNS // GROUP


@dataclass(frozen=True, kw_only=True)
class AnyFormat(ABC):
    """A format of ours or of llama.cpp's. Codes are [rows / 16, columns / step_columns, ...] bytes."""

    name: str
    bits: float
    """For each weight, without the row's scale."""
    error: float
    """The mean squared error of our rounding on a unit Gaussian."""
    zero: float = 0
    step_columns: int = STEP_COLUMNS

    is_float: ClassVar[bool] = False
    """Whether weights are kept as they are, so that inputs are neither rotated nor rounded for it."""
    rounder: ClassVar[str]
    """Its `quant.solvers.rounder.Rounder` as module:class, since reading a format must not import PyTorch.
    A float format needs none."""

    @abstractmethod
    def codes_shape(self, rows: int, columns: int) -> tuple[int, ...]: ...

    @abstractmethod
    def row_bytes(self, columns: int) -> int:
        """What a row takes in a file."""

    @abstractmethod
    def decode(self, codes: Bytes) -> NDArray:
        """Codes to levels [rows, columns]."""


@dataclass(frozen=True, kw_only=True)
class Format(AnyFormat):
    """A format that our kernels run.

    A step is 16 rows × 32 columns. Its codes are lines of 64 bytes, in which byte 4 × row + group is the lane of one
    group of eight columns, so that an int8 dot product leaves one row's sum in each 32 bits of its result.
    """

    level_bits: int
    """Levels are below 2 ** level_bits."""
    step: float
    """The scale that suits a unit Gaussian best."""

    kernel: ClassVar[str]
    """The module of runtime_cpu/kernels/formats that decodes it."""

    @property
    def step_bytes(self) -> int:
        return int(self.bits * LANES)

    def codes_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        line = LANES // 2 if self.step_bytes % LANES else LANES
        return rows // TILE_ROWS, columns // STEP_COLUMNS, self.step_bytes // line, line

    def row_bytes(self, columns: int) -> int:
        return int(columns * self.bits) // 8 + 2


@dataclass(frozen=True, kw_only=True)
class PackableFormat(Format):
    """A format whose codes follow from the levels without a search."""

    @abstractmethod
    def pack(self, values: NDArray) -> Bytes:
        """Values of level - zero [rows, columns] to codes."""


@dataclass(frozen=True, kw_only=True)
class GroupFormat(PackableFormat):
    """Each group of eight weights has a code of its own, `bits` bytes long. Line i holds byte i of each code."""

    bits: int

    digit_bytes: ClassVar[int] = 1
    """A code is digits of this many bytes. Each decodes alone, and a level is the bitwise OR of what they give."""

    @abstractmethod
    def encode_groups(self, levels: Bytes) -> Bytes:
        """Levels [..., 8] to bytes [..., bits]."""

    @abstractmethod
    def decode_groups(self, codes: Bytes) -> Bytes:
        """Bytes [..., bits] to levels [..., 8]."""

    def pack(self, values: NDArray) -> Bytes:
        levels = (values + self.zero).astype(np.uint8).reshape(len(values), -1, GROUP)
        return groups_to_lines(self.encode_groups(levels))

    def decode(self, codes: Bytes) -> Bytes:
        levels = self.decode_groups(lines_to_groups(codes))
        return levels.reshape(len(levels), -1)


def lines_to_groups(lines: NDArray) -> NDArray:
    """[tiles, steps, count, 64 lanes] to [rows, columns / 8, count]."""
    tiles, steps, count, _ = lines.shape
    lanes = lines.reshape(tiles, steps, count, TILE_ROWS, -1)
    return np.ascontiguousarray(lanes.transpose(0, 3, 1, 4, 2)).reshape(tiles * TILE_ROWS, -1, count)


def groups_to_lines(groups: NDArray) -> NDArray:
    """[rows, columns / 8, count] to [tiles, steps, count, 64 lanes]."""
    rows, _, count = groups.shape
    lanes = groups.reshape(rows // TILE_ROWS, TILE_ROWS, -1, STEP_COLUMNS // GROUP, count)
    return np.ascontiguousarray(lanes.transpose(0, 2, 4, 1, 3)).reshape(len(lanes), -1, count, LANES)
