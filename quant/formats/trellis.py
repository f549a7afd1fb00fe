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
        a, b = np.indices((16, 16))
        tables = np.array(self.tables, np.uint8)
        if planes == 1:
            return (tables[0][a] + tables[1][b])[None]
        return np.stack([table[index] for table, index in zip(tables, (a, b, a ^ b)[:planes], strict=False)])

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
        parts = [nibbles[:, :, low] | nibbles[:, :, low + 1] << 4 for low in range(0, streams - 1, 2)]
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
        zero=7.5,
        step=0.28,
        error=0.078,
        tables=(
            (7, 12, 3, 9, 0, 8, 5, 10, 15, 6, 2, 11, 7, 4, 13, 8),
            (10, 4, 8, 0, 13, 7, 6, 11, 2, 9, 15, 5, 8, 12, 3, 7),
        ),
    ),
    Trellis(
        name="trellis3",
        bits=3,
        stream_planes=(2, 2, 2, 2),
        signed=True,
        level_bits=5,
        zero=15.5,
        step=0.18,
        error=0.022,
        tables=(
            (19, 24, 16, 21, 31, 17, 22, 18, 27, 16, 20, 23, 17, 25, 19, 18),
            (22, 17, 27, 16, 19, 24, 18, 31, 16, 21, 18, 25, 20, 17, 23, 19),
        ),
    ),
    Trellis(
        name="trellis4",
        bits=4,
        stream_planes=(1, 1, 1, 1, 1, 1, 1, 1),
        level_bits=7,
        zero=63,
        step=0.05,
        error=0.0059,
        tables=(
            (30, 50, 13, 38, 0, 33, 22, 41, 63, 25, 8, 45, 28, 18, 55, 35),
            (41, 18, 33, 0, 55, 30, 25, 45, 8, 38, 63, 22, 35, 50, 13, 28),
        ),
    ),
    Trellis(
        name="trellis1.5",
        bits=1.5,
        stream_planes=(3, 3, 2),
        level_bits=4,
        zero=7.5,
        step=0.24,
        error=0.172,
        tables=(
            (7, 12, 3, 9, 0, 8, 5, 10, 15, 6, 2, 11, 7, 4, 13, 8),
            (10, 4, 8, 0, 13, 7, 6, 11, 2, 9, 15, 5, 8, 12, 3, 7),
            (3, 9, 15, 6, 11, 7, 0, 8, 12, 5, 8, 2, 10, 13, 7, 4),
        ),
    ),
    Trellis(
        name="trellis2.5",
        bits=2.5,
        stream_planes=(3, 3, 2),
        signed=True,
        level_bits=5,
        zero=15.5,
        step=0.16,
        error=0.05,
        tables=(
            (19, 24, 16, 21, 31, 17, 22, 18, 27, 16, 20, 23, 17, 25, 19, 18),
            (22, 17, 27, 16, 19, 24, 18, 31, 16, 21, 18, 25, 20, 17, 23, 19),
            (17, 21, 25, 18, 16, 31, 19, 23, 20, 18, 24, 16, 27, 19, 17, 22),
        ),
    ),
)
