"""What a token starts a step with: its row of the packed embedding, and RoPE's factors for its position."""

from collections.abc import Callable

import numpy as np

from quant.formats import STEP_COLUMNS, TILE_ROWS
from runtime_cpu.kernels.dsl.compiler import kernel, routine, switch
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, record, store
from runtime_cpu.kernels.dsl.vector import lane, multiply_add
from runtime_cpu.kernels.formats import READERS, twice_zero
from runtime_cpu.kernels.formats.base import PLANES, WIDTH, FloatReader
from runtime_cpu.kernels.formats.float16 import load_halves
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.ops.epilogue import load_scales
from runtime_cpu.kernels.ops.floats import LANES, cosine_and_sine, load
from runtime_cpu.kernels.ops.rotation import rotate
from runtime_cpu.kernels.ops.tiles import PANEL_AT, PANEL_VECTORS, unpack_tile
from runtime_cpu.kernels.records import Embedding, Engine, Matmul

_LEVEL = np.int8 if isa.SIGNED_WEIGHTS else np.uint8


def _quantized_row(matrix: Matmul, row: int, out: Ptr, scratch: int) -> None:
    unpack_tile(matrix.format, matrix, row // TILE_ROWS, scratch, 0)
    zero = twice_zero(matrix.format) / 2
    in_line = 4 * (row % TILE_ROWS)
    part = in_line // WIDTH
    for step in range(matrix.steps):
        planes = scratch + PANEL_AT + (step * PANEL_VECTORS + part) * PLANES * WIDTH
        levels = pointer(planes + in_line % WIDTH, _LEVEL)
        for column in range(STEP_COLUMNS):
            out[step * STEP_COLUMNS + column] = levels[column % PLANES * WIDTH + column // PLANES] - zero


def _float_row(reader: FloatReader) -> Callable[..., None]:
    load_column = reader.load

    def read_row(matrix: Matmul, row: int, out: Ptr, _scratch: int) -> None:
        tile = pointer(matrix.codes + row // TILE_ROWS * matrix.tile_bytes, np.uint16)
        for column in range(matrix.steps * STEP_COLUMNS):
            out[column] = lane(load_column(tile + column * TILE_ROWS), row % TILE_ROWS)

    return read_row


_unscaled_row = switch([_float_row(each) if isinstance(each, FloatReader) else _quantized_row for each in READERS])


@kernel
def _row_scale(matrix: Matmul, row: int) -> float:
    return lane(load_scales(matrix, row // TILE_ROWS), row % TILE_ROWS)


@routine
def _rope_factors(out: Ptr, frequencies: int, pairs: int, position: int, amplitude: float) -> None:
    """amplitude × exp(i × position × frequency). Angles are rounded to float32, as transformers rounds them."""
    for pair in range(pairs):
        frequency = np.float32(pointer(frequencies, np.float64)[pair])
        cosine, sine = cosine_and_sine(np.float64(np.float32(position) * frequency))
        size = amplitude if frequency > 0 else 1.0
        out[2 * pair] = size * cosine
        out[2 * pair + 1] = size * sine


@routine
def embed(spec: Embedding, token: int, position: int, private: int, scratch: int) -> None:
    """`private` has room for a row of floats."""
    engine = record(spec.engine, Engine)
    width = engine.hidden
    unscaled = pointer(private, np.float32)
    out = pointer(spec.out, np.float32) + token * spec.out_stride

    row = pointer(spec.ids, np.int64)[token]
    index = 0
    while row >= record(spec.bands, Matmul, index).tiles * TILE_ROWS:
        row -= record(spec.bands, Matmul, index).tiles * TILE_ROWS
        index += 1
    band = record(spec.bands, Matmul, index)
    _unscaled_row(band.format, band, row, unscaled if spec.rotation else out, scratch)
    if spec.rotation:
        rotate(unscaled, out, width, spec.rotation)
    scale = _row_scale(band, row)
    gain = pointer(spec.gain, np.uint16)
    for i in range(0, width, LANES):
        store(out + i, load(out + i) * scale * load_halves(gain + i))

    if spec.positions:
        positions = record(spec.positions, Matmul)
        _unscaled_row(positions.format, positions, position, unscaled, scratch)
        scale = _row_scale(positions, position)
        for i in range(0, width, LANES):
            store(out + i, multiply_add(load(unscaled + i), scale, load(out + i)))

    rope = pointer(spec.rope, np.float32) + token * 2 * engine.head_dim
    pairs = engine.head_dim >> 1
    frequencies = engine.long_frequencies if engine.is_long else engine.frequencies
    _rope_factors(rope, frequencies, pairs, position, engine.amplitude)
    if engine.local_frequencies:
        _rope_factors(rope + engine.head_dim, engine.local_frequencies, pairs, position, 1.0)
