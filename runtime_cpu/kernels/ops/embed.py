"""What a token starts a step with: its row of the packed embedding, and its position."""

from collections.abc import Callable

import numpy as np

from quant.formats import FLOAT16, FORMATS, Format
from runtime_cpu.kernels.dsl.compiler import routine, switch
from runtime_cpu.kernels.dsl.memory import Ptr, Record, pointer, pointer_like, record, store
from runtime_cpu.kernels.dsl.vector import lane, multiply_add
from runtime_cpu.kernels.ops.floats import LANES, cosine_and_sine, load, load_halves
from runtime_cpu.kernels.ops.prepare import rotate
from runtime_cpu.kernels.ops.sums import WIDTH, load_scales
from runtime_cpu.kernels.ops.unpack import byte_vector, unpacker
from runtime_cpu.kernels.records import ENGINE, PRODUCT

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
def _turns(out: Ptr, frequencies: int, pairs: int, position: int, amplitude: float) -> None:
    """RoPE's complex factors. Angles are rounded to float32, as transformers rounds them."""
    for pair in range(pairs):
        frequency = np.float32(pointer(frequencies, np.float64)[pair])
        cosine, sine = cosine_and_sine(np.float64(np.float32(position) * frequency))
        size = amplitude if frequency > 0 else 1.0
        out[2 * pair], out[2 * pair + 1] = size * cosine, size * sine


@routine
def embed(spec: Record, token: int, position: int, scratch: int) -> None:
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
    if spec.positions:
        band = record(spec.positions, PRODUCT)
        _read_row(band.format, band, position, work, scratch + 4 * width)
        scale = lane(load_scales(band, position // LANES), position % LANES)
        for i in range(0, width, LANES):
            store(out + i, multiply_add(load(work + i), scale, load(out + i)))
    engine = record(spec.engine, ENGINE)
    turns, pairs = pointer(spec.turns, np.float32) + token * 2 * engine.head_dim, engine.head_dim >> 1
    _turns(turns, engine.long_frequencies if engine.is_long else engine.frequencies, pairs, position, engine.amplitude)
    if engine.local_frequencies:
        _turns(turns + engine.head_dim, engine.local_frequencies, pairs, position, 1.0)
