"""QuIP#'s E8P lattice. `quant.formats.e8p` has the layout: a line of pattern numbers, then a line of signs.

A level is 2 (4 + m) + shift for a plus sign and 2 (3 - m) + shift for a minus, where m is the pattern's size there.
The fastest way to it depends on the instructions at hand, so there are three.
"""

from importlib import import_module

from quant.formats import Format
from runtime_cpu.kernels.formats.base import Unpacker
from runtime_cpu.kernels.isa import isa


def reader(number_format: Format) -> Unpacker:
    if hasattr(isa, "bit_matrix"):
        method = "by_bit_matrices"
    elif hasattr(isa, "long_table"):
        method = "by_long_tables"
    else:
        method = "by_bit_slices"
    return import_module(f"{__name__}.{method}").unpacker(number_format)
