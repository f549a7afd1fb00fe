"""Trellis codes that decode with two XORs and 16-entry look-ups, with no dependence between lanes.

A stream is 64 nibbles n[p], one for each lane of a step. Lane p has two indices,

    a = n[p] ^ n[p - 2]        b = a ^ n[p - 1]

where p - 1 and p - 2 wrap round. From them the stream gives one to three planes of levels; plane i is weight i of
every group. Each nibble bears on three lanes, so the encoder searches a whole stream at once.

A step's bytes are, in order:

    lines        streams 2i and 2i + 1 are the low and the high nibbles of line i
    half a line  if a stream is left over: lanes 0 to 31 in the low nibbles, and lanes 32 to 63 in the high ones
    signs        if the format is signed: bit i of a lane's byte is set where plane i is negative
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quant.formats.base import GROUP, LANES, Bytes, Format, lines_to_groups


@dataclass(frozen=True, kw_only=True)
class Trellis(Format):
    tables: tuple[tuple[int, ...], ...]
    """A and B, and C where a stream gives three planes. Each has 16 entries."""
    stream_planes: tuple[int, ...]
    """How many planes each stream gives. One is A[a] + B[b]; two are A[a] and B[b]; a third is C[a ^ b]."""
    signed: bool = False
    """Whether the tables hold positive levels only. A negative level is the positive one XOR `sign_mask`."""

    kernel = "trellis"
    rounder = "quant.solvers.trellis:TrellisRounder"

    @property
    def sign_mask(self) -> int:
        return 2**self.level_bits - 1

    def codebook(self, planes: int) -> Bytes:
        """What a stream of so many planes gives before the signs: [planes, a, b]."""
        return codebook(np.array(self.tables, np.uint8), planes)

    def streams(self, codes: Bytes) -> Bytes:
        """The nibbles [tiles, steps, streams, 64]."""
        data = codes.reshape(*codes.shape[:2], -1)
        lines = len(self.stream_planes) // 2
        full = data[..., : lines * LANES].reshape(*codes.shape[:2], lines, LANES)
        nibbles = np.empty((*codes.shape[:2], len(self.stream_planes), LANES), np.uint8)
        nibbles[:, :, 0 : 2 * lines : 2] = full & 15
        nibbles[:, :, 1 : 2 * lines : 2] = full >> 4
        if len(self.stream_planes) % 2:
            half = data[..., lines * LANES :][..., : LANES // 2]
            nibbles[:, :, -1] = np.concatenate([half & 15, half >> 4], -1)
        return nibbles

    def signs(self, codes: Bytes) -> Bytes:
        """The line of signs of a signed format, [tiles, steps, 64]."""
        return codes.reshape(*codes.shape[:2], -1)[..., -LANES:]

    def pack_streams(self, nibbles: Bytes, signs: Bytes) -> Bytes:
        """The codes for nibbles [tiles, steps, streams, 64] and, if the format has them, signs [tiles, steps, 64]."""
        tiles, steps, streams, _ = nibbles.shape
        parts: list[NDArray] = [nibbles[:, :, low] | nibbles[:, :, low + 1] << 4 for low in range(0, streams - 1, 2)]
        if streams % 2:
            first, second = np.split(nibbles[:, :, -1], 2, -1)
            parts.append(first | second << 4)
        if self.signed:
            parts.append(signs)
        return np.concatenate(parts, -1).reshape(tiles, steps, *self.codes_shape(0, 0)[2:])

    def decode(self, codes: Bytes) -> Bytes:
        a, b = indices(self.streams(codes))
        pairs = a << 4 | b
        planes = np.empty((*codes.shape[:2], GROUP, LANES), np.uint8)
        plane = 0
        for stream, count in enumerate(self.stream_planes):
            for levels in self.codebook(count):
                planes[:, :, plane] = levels.take(pairs[:, :, stream])
                plane += 1
        if self.signed:
            negative = self.signs(codes)[:, :, None] >> np.arange(GROUP, dtype=np.uint8)[:, None] & 1
            planes ^= negative * np.uint8(self.sign_mask)
        groups = lines_to_groups(planes)
        return groups.reshape(len(groups), -1)


def codebook(tables: NDArray, planes: int) -> NDArray:
    """`Trellis.codebook` for tables of any type."""
    a, b = np.indices((16, 16))
    if planes == 1:
        return (tables[0][a] + tables[1][b])[None]
    return np.stack([tables[plane][index] for plane, index in enumerate((a, b, a ^ b)[:planes])])


def indices(nibbles: Bytes) -> tuple[Bytes, Bytes]:
    """a and b of streams [..., 64]."""
    a = nibbles ^ np.roll(nibbles, 2, -1)
    return a, a ^ np.roll(nibbles, 1, -1)


# benchmarks/trellis_tables.py trains the tables, and measures the step and the error.
TRELLIS_FORMATS = (
    Trellis(
        name="trellis2",
        bits=2,
        stream_planes=(2, 2, 2, 2),
        level_bits=4,
        zero=8,
        step=0.2942,
        error=0.0789,
        tables=(
            (1, 3, 5, 6, 5, 7, 7, 9, 7, 9, 10, 11, 9, 12, 13, 15),
            (1, 7, 12, 6, 8, 15, 10, 4, 3, 8, 11, 6, 9, 13, 9, 5),
        ),
    ),
    Trellis(
        name="trellis3",
        bits=3,
        stream_planes=(2, 2, 2, 2),
        signed=True,
        level_bits=4,
        zero=7.5,
        step=0.3682,
        error=0.0222,
        tables=(
            (8, 9, 8, 8, 8, 9, 9, 10, 9, 10, 11, 11, 10, 12, 13, 15),
            (8, 13, 8, 10, 11, 9, 9, 10, 9, 11, 8, 15, 10, 9, 12, 8),
        ),
    ),
    Trellis(
        name="trellis4",
        bits=4,
        stream_planes=(1, 1, 1, 1, 1, 1, 1, 1),
        level_bits=6,
        zero=32,
        step=0.1126,
        error=0.00568,
        tables=(
            (0, 7, 10, 11, 13, 13, 15, 16, 16, 17, 19, 19, 21, 22, 25, 32),
            (2, 30, 13, 19, 25, 6, 20, 11, 9, 23, 15, 18, 22, 10, 17, 15),
        ),
    ),
    Trellis(
        name="trellis1.5",
        bits=1.5,
        stream_planes=(3, 3, 2),
        level_bits=4,
        zero=8,
        step=0.2663,
        error=0.164,
        tables=(
            (1, 2, 4, 5, 6, 6, 10, 7, 9, 8, 8, 10, 11, 12, 13, 15),
            (1, 6, 11, 8, 8, 5, 10, 13, 5, 2, 7, 11, 5, 10, 15, 8),
            (1, 9, 11, 6, 7, 15, 10, 5, 3, 9, 11, 7, 7, 13, 10, 5),
        ),
    ),
    Trellis(
        name="trellis2.5",
        bits=2.5,
        stream_planes=(3, 3, 2),
        signed=True,
        level_bits=5,
        zero=15.5,
        step=0.1805,
        error=0.0478,
        tables=(
            (17, 18, 17, 17, 17, 19, 17, 20, 20, 22, 19, 21, 23, 26, 24, 29),
            (17, 29, 19, 20, 18, 24, 22, 17, 19, 20, 17, 26, 21, 17, 17, 23),
            (17, 21, 18, 26, 21, 23, 17, 18, 18, 20, 19, 29, 22, 24, 17, 17),
        ),
    ),
)
