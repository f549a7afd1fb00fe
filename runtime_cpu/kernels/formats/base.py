"""What a number format gives the matrix products.

A *tile* is 16 rows of a matrix, and a *step* is 32 of its columns. A step's codes are *lines* of 64 bytes, in which
byte 4 × row + group belongs to that row's group of eight columns. They unpack to eight *planes* of 64 integer levels:
plane i holds weight i of every group. A 32-bit lane of a plane is thus four weights of one row, as dot products want.

Where vectors are narrower than a line, each *part* of a line is one vector.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numba import types

from quant.formats import Format
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader, registers
from runtime_cpu.kernels.dsl.vector import Vec, Vector, splat, view
from runtime_cpu.kernels.isa import isa

LINE = 64
PLANES = 8
WIDTH = isa.WIDTH
PARTS = LINE // WIDTH
STASH_VECTORS = 4

load_bytes = loader(WIDTH)
byte_vector = splat(Vector(types.uint8, WIDTH))
_SHIFT_TYPE = isa.SHIFT_TYPE


@kernel
def load_part(codes: Ptr, line: int, part: int) -> Vec:
    return load_bytes(codes + (line * LINE + part * WIDTH))


@kernel
def shift_bits(v: Vec, right: int) -> Vec:
    """Shift bytes right, or for a negative count left. The vacated bits may be a neighbour's: mask them."""
    wide = view(v, _SHIFT_TYPE)
    return view(wide >> right if right >= 0 else wide << -right, np.uint8)


@kernel
def _stash_nothing(_codes: Ptr, _part: int, _stash: Ptr) -> None:
    pass


@dataclass(frozen=True)
class Unpacker:
    """The kernels that unpack one part of a step whose bytes begin at `codes`."""

    format: Format
    finish: Callable[[Ptr, int, Ptr, Ptr], None]
    """finish(codes, part, stash, planes) writes that part of the eight planes."""
    begin: Callable[[Ptr, int, Ptr], None] = _stash_nothing
    """begin(codes, part, stash) may leave STASH_VECTORS vectors for `finish`. A loop that begins a few steps ahead has
    shorter chains of dependent instructions, and runs up to a third faster."""
    offset: int = 0
    """Unpacked levels are this much below the format's. Only an instruction set with signed weights can have one."""
    fills_registers: bool = False
    """Whether its tables leave no registers for the sums of all parts at once."""

    @property
    def largest_level(self) -> int:
        """In magnitude."""
        return max(self.offset, 2**self.format.level_bits - 1 - self.offset)

    def at_once(self) -> Callable[[Ptr, int, Ptr], None]:
        """A kernel of (codes, part, planes)."""
        begin, finish = self.begin, self.finish

        @kernel
        def unpack(codes: Ptr, part: int, planes: Ptr) -> None:
            stash = registers(byte_vector(0))
            begin(codes, part, stash)
            finish(codes, part, stash, planes)

        return unpack


@dataclass(frozen=True)
class FloatReader:
    """For a format of 16-bit floats, in which a tile is [columns, 16 rows]."""

    format: Format
    load: Callable[[Ptr], Vec]
    """One column of a tile, as float32."""
    offset = 0
