"""Integer grids, whose levels are cut into fields of 8, 4, 2 and 1 bits. `quant.formats.grid` has the layout."""

from quant.formats import Format
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr
from runtime_cpu.kernels.formats.base import PLANES, Unpacker, byte_vector, load_part, shift_bits
from runtime_cpu.kernels.isa import isa


def reader(number_format: Format) -> Unpacker:
    bits = number_format.level_bits
    offset = 128 if isa.SIGNED_WEIGHTS and bits == 8 else 0

    @kernel
    def unpack(codes: Ptr, part: int, _stash: Ptr, planes: Ptr) -> None:
        for weight in range(PLANES):
            level = byte_vector(0)
            start = 0  # both the field's lowest bit in a level and its first line
            for field in range(4):
                width = 8 >> field
                if bits & width:
                    line = load_part(codes, start + weight * width // 8, part)
                    mask = ((1 << width) - 1) << start
                    level |= shift_bits(line, weight * width % 8 - start) & mask
                    start += width
            planes[weight] = level ^ offset

    return Unpacker(number_format, unpack, offset=offset)
