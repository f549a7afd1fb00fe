"""Trellis codes. `quant.formats.trellis` has the layout and the tables.

A stream's nibbles n[p] lie along the 64 lanes of a line, and wrap round at its ends. Lane p looks up

    a = n[p] ^ n[p - 2]        b = a ^ n[p - 1]

The XORs work on whole bytes, so the two streams of a line share them.
"""

import numpy as np

from quant.formats.trellis import Trellis
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import Vec, shuffle
from runtime_cpu.kernels.formats.base import LINE, PARTS, PLANES, WIDTH, Unpacker, load_bytes, load_part, shift_bits
from runtime_cpu.kernels.isa import isa

_HALF_LINE = LINE // 2

# Of two consecutive vectors, the lanes that lie one or two before those of the second.
_one_behind = shuffle(range(WIDTH - 1, 2 * WIDTH - 1))
_two_behind = shuffle(range(WIDTH - 2, 2 * WIDTH - 2))
_load_half_line = loader(_HALF_LINE)
_concatenate = shuffle(range(LINE))


@kernel
def _shuffle_behind(start: Ptr, end: Ptr) -> tuple[Vec, Vec, Vec]:
    last = load_bytes(end + -WIDTH)
    first = load_bytes(start)
    return first, _one_behind(last, first), _two_behind(last, first)


_load_behind = getattr(isa, "load_behind", _shuffle_behind)


@kernel
def _line_indices(line: Ptr, part: int) -> tuple[Vec, Vec]:
    """a and b of both streams. Away from the seam, unaligned loads do the shifting and spare the vector units."""
    if part > 0:
        start = line + part * WIDTH
        a = load_bytes(start) ^ load_bytes(start + -2)
        return a, a ^ load_bytes(start + -1)
    nibbles, one_behind, two_behind = _load_behind(line, line + LINE)
    a = nibbles ^ two_behind
    return a, a ^ one_behind


@kernel
def _whole_half_line(half_line: Ptr, _part: int) -> Vec:
    both = _load_half_line(half_line)
    return _concatenate(both, shift_bits(both, 4))


@kernel
def _part_of_half_line(half_line: Ptr, part: int) -> Vec:
    both = load_bytes(half_line + part * WIDTH % _HALF_LINE)
    return both if part * WIDTH < _HALF_LINE else shift_bits(both, 4)


_half_line_stream = _whole_half_line if PARTS == 1 else _part_of_half_line


@kernel
def _stream_indices(codes: Ptr, stream: int, streams: int, part: int) -> tuple[Vec, Vec]:
    """a and b, in the low nibbles."""
    line = codes + stream // 2 * LINE
    if stream % 2 == 0 and stream + 1 == streams:
        nibbles = _half_line_stream(line, part)
        before = _half_line_stream(line, (part + PARTS - 1) % PARTS)
        a = nibbles ^ _two_behind(before, nibbles)
        return a, a ^ _one_behind(before, nibbles)
    a, b = _line_indices(line, part)
    return shift_bits(a, stream % 2 * 4), shift_bits(b, stream % 2 * 4)


def reader(number_format: Trellis) -> Unpacker:
    stream_planes = number_format.stream_planes
    streams = len(stream_planes)
    is_signed = number_format.signed
    signs_at = number_format.step_bytes - LINE
    # Centred levels let more products fit 16 bits, and then a negative level is the positive one with all bits flipped.
    offset = 2 ** (number_format.level_bits - 1) if isa.SIGNED_WEIGHTS else 0
    sign_mask = 0xFF if isa.SIGNED_WEIGHTS else number_format.sign_mask

    tables = np.array(number_format.tables) - offset
    if max(stream_planes) == 1:  # a level is the sum of two entries, and takes the offset once
        tables[1] += offset
    table_a, table_b, table_c = (isa.nibble_table(tables[index] % 256) for index in (0, 1, -1))

    @kernel
    def unpack(codes: Ptr, part: int, _stash: Ptr, planes: Ptr) -> None:
        first_plane = 0
        for stream in range(streams):
            a, b = _stream_indices(codes, stream, streams, part)
            count = stream_planes[stream]
            if count == 1:
                planes[first_plane] = table_a(a) + table_b(b)
            else:
                planes[first_plane] = table_a(a)
                planes[first_plane + 1] = table_b(b)
            if count == 3:
                planes[first_plane + 2] = table_c(a ^ b)
            first_plane += count
        if is_signed:
            signs = load_part(codes + signs_at, 0, part)
            for plane in range(PLANES):
                planes[plane] ^= isa.test_bit(signs, plane, sign_mask)

    return Unpacker(number_format, unpack, offset=offset)
