"""Float16, which gains, biases and the KV cache use as well."""

from quant.formats import Format
from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, loader
from runtime_cpu.kernels.dsl.vector import Vec
from runtime_cpu.kernels.formats.base import FloatReader
from runtime_cpu.kernels.isa import isa

_load_bits = loader(16)


@kernel
def load_halves(source: Ptr) -> Vec:
    """16 float32 values, from a pointer to uint16."""
    return isa.widen(_load_bits(source))


def reader(number_format: Format) -> FloatReader:
    return FloatReader(number_format, load_halves)
