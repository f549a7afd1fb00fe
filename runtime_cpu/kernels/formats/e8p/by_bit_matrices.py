"""E8P with GFNI. A level is linear over GF(2) in a size, a sign and the shift, so it is one instruction once those
are in one byte."""

from collections.abc import Callable

from quant.formats import Format, e8p
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr
from runtime_cpu.kernels.dsl.vector import Vec
from runtime_cpu.kernels.formats.base import Unpacker, byte_vector, load_part
from runtime_cpu.kernels.isa import isa


def _size_table(weights: list[int]) -> Callable[[Vec], Vec]:
    """From pattern numbers to 3 - m of four weights, at two bits each."""
    return isa.byte_table(((3 - e8p.SIZES[:, weights]) << [0, 2, 4, 6]).sum(1))


def _level(size_at: int, sign_at: int, shift_at: int) -> Callable[[Vec], Vec]:
    """From a byte that has a weight's size, its sign and the shift at these bits, to its level."""
    sign = 1 << sign_at
    if sign_at == 7:  # the last sign is stored XORed with the shift
        sign |= 1 << shift_at
    return isa.bit_matrix(1 << shift_at, (1 << size_at) ^ sign, (2 << size_at) ^ sign, sign)


_sizes_4501 = _size_table([4, 5, 0, 1])
_sizes_6723 = _size_table([6, 7, 2, 3])
_parity = isa.bit_matrix(*[0xFF] * 8)
_level0 = _level(size_at=4, sign_at=0, shift_at=2)
_level1 = _level(size_at=6, sign_at=1, shift_at=2)
_level2 = _level(size_at=4, sign_at=2, shift_at=0)
_level3 = _level(size_at=6, sign_at=3, shift_at=0)
_level4 = _level(size_at=0, sign_at=4, shift_at=6)
_level5 = _level(size_at=2, sign_at=5, shift_at=6)
_level6 = _level(size_at=0, sign_at=6, shift_at=4)
_level7 = _level(size_at=2, sign_at=7, shift_at=4)


@kernel
def _gather_pairs(codes: Ptr, part: int, pairs: Ptr) -> None:
    """A byte for each pair of weights, with its two sizes, its two signs and the shift."""
    number = load_part(codes, 0, part)
    signs = load_part(codes, 1, part)
    sizes_4501 = _sizes_4501(number)
    sizes_6723 = _sizes_6723(number)
    shift = _parity(signs ^ ((sizes_4501 ^ sizes_6723) & 0x55))
    signs_0145 = isa.select_bits(byte_vector(0x33), signs, shift)
    signs_2367 = isa.select_bits(byte_vector(0xCC), signs, shift)
    pairs[0] = isa.select_bits(byte_vector(0xF0), sizes_4501, signs_0145)
    pairs[1] = isa.select_bits(byte_vector(0xF0), sizes_6723, signs_2367)
    pairs[2] = isa.select_bits(byte_vector(0x0F), sizes_4501, signs_0145)
    pairs[3] = isa.select_bits(byte_vector(0x0F), sizes_6723, signs_2367)


@kernel
def _levels(_codes: Ptr, _part: int, pairs: Ptr, planes: Ptr) -> None:
    planes[0] = _level0(pairs[0])
    planes[1] = _level1(pairs[0])
    planes[2] = _level2(pairs[1])
    planes[3] = _level3(pairs[1])
    planes[4] = _level4(pairs[2])
    planes[5] = _level5(pairs[2])
    planes[6] = _level6(pairs[3])
    planes[7] = _level7(pairs[3])


def unpacker(number_format: Format) -> Unpacker:
    return Unpacker(number_format, _levels, _gather_pairs)
