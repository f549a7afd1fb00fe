"""How each number format's codes become weights in registers.

A format's `kernel` names a module here, whose `reader(number_format)` returns an `Unpacker` or a `FloatReader`.
"""

from importlib import import_module

from quant.formats import FORMATS
from runtime_cpu.kernels.dsl.memory import integer_table
from runtime_cpu.kernels.formats.base import FloatReader, Unpacker

READERS: list[Unpacker | FloatReader] = [
    import_module(f"{__name__}.{number_format.kernel}").reader(number_format) for number_format in FORMATS.values()
]
"""In the order of FORMATS, which `Matmul.format` indexes."""

twice_zero = integer_table([int(2 * (reader.format.zero - reader.offset)) for reader in READERS])
"""twice_zero(matrix.format) is twice the unpacked level that stands for a weight of 0."""
