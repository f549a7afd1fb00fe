"""The integers that MatMulNBits reads: 2, 4 or 8 bits wide, with a zero of 2^(bits - 1)."""

from dataclasses import dataclass
from typing import cast

from quant.formats.base import AnyFormat, Bytes, Format


@dataclass(frozen=True)
class Container:
    """A weight is (stored - 2^(bits - 1) + ½ × halved) × unit × scale, with stored = level / unit + lift."""

    bits: int
    unit: float
    lift: int
    halved: bool
    """The grid is symmetric and fills the container, so the product lacks ½ Σx."""

    @classmethod
    def of(cls, number_format: AnyFormat) -> Container:
        level_bits = cast(Format, number_format).level_bits
        bits = next(bits for bits in (2, 4, 8) if bits >= level_bits)
        spread = 2 ** (bits - level_bits)
        lift = 2 ** (bits - 1) - number_format.zero * spread
        return cls(bits, 1 / spread, int(lift), lift % 1 > 0)

    @property
    def zero(self) -> int:
        return 2 ** (self.bits - 1)

    def widened(self) -> Container:
        """For a halved container, one of 8 bits that holds the same weights exactly and needs no sum."""
        zero_level = self.zero - 0.5 - self.lift
        return Container(8, self.unit / 2, round(128 - 2 * zero_level), halved=False)

    def stored(self, levels: Bytes) -> Bytes:
        return levels * round(1 / self.unit) + self.lift
