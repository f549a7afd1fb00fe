"""Look a token up in the packed embedding."""

from collections.abc import Callable

import numpy as np

from quant.formats import FLOAT16, FORMATS, Format
from runtime_cpu.kernels.compiler import routine, switch
from runtime_cpu.kernels.floats import LANES, load, load_halves
from runtime_cpu.kernels.memory import Ptr, Record, pointer, pointer_like, record, store
from runtime_cpu.kernels.prepare import rotate
from runtime_cpu.kernels.product import WIDTH, load_scales
from runtime_cpu.kernels.unpack import byte_vector, unpacker
from runtime_cpu.kernels.vector import lane
from runtime_cpu.records import PRODUCT

_PRODUCT_BYTES = PRODUCT.itemsize


def _levels_row(number_format: Format) -> Callable[..., None]:
    bits, zero, unpack = number_format.bits, number_format.zero, unpacker(number_format).at_once()

    def read(band: Record, row: int, out: Ptr, scratch: int) -> None:
        codes = pointer(band.codes + row // LANES * band.steps * bits * 64, np.uint8)
        place, levels = row % LANES * 4, pointer(scratch, np.uint8)
        for step in range(band.steps):
            unpack(codes + (step * bits * 64 + place // WIDTH * WIDTH), pointer_like(scratch, byte_vector(0)))
            for i in range(32):
                out[32 * step + i] = levels[i % 8 * WIDTH + place % WIDTH + i // 8] - zero

    return read


def _float_row(band: Record, row: int, out: Ptr, _scratch: int) -> None:
    columns = 32 * band.steps
    tile = pointer(band.codes, np.uint16) + row // LANES * LANES * columns
    for i in range(columns):
        out[i] = lane(load_halves(tile + i * LANES), row % LANES)


_read_row = switch([_float_row if entry is FLOAT16 else _levels_row(entry) for entry in FORMATS.values()])


@routine
def embed(spec: Record, token: int, scratch: int) -> None:
    row, address, width = pointer(spec.ids, np.int64)[token], spec.bands, spec.width
    while row >= record(address, PRODUCT).tiles * LANES:
        row -= record(address, PRODUCT).tiles * LANES
        address += _PRODUCT_BYTES
    band, work, out = record(address, PRODUCT), pointer(scratch, np.float32), pointer(spec.out, np.float32)
    out = out + token * spec.stride
    _read_row(band.format, band, row, work if spec.hartley else out, scratch + 4 * width)
    if spec.hartley:
        rotate(work, out, width, spec.hartley)
    scale, gain = lane(load_scales(band, row // LANES), row % LANES), pointer(spec.gain, np.uint16)
    for i in range(0, width, LANES):
        store(out + i, load(out + i) * scale * load_halves(gain + i))
