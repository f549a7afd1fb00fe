"""Find a file's tensors and metadata by name, and check their sizes."""

from typing import NamedTuple

import numpy as np

from quant.formats import FORMATS, STEP_COLUMNS, TILE_ROWS
from runtime_cpu.ir.validation import MAX_WIDTH
from runtime_cpu.kernels.dsl.compiler import ensure, fallible, kernel, routine
from runtime_cpu.kernels.dsl.memory import pointer, record
from runtime_cpu.kernels.plan.names import child, extend, suffix
from runtime_cpu.kernels.records import Engine, Entry, Matmul, Status


class _StoredFormat(NamedTuple):
    suffix_multiplier: int
    suffix_addend: int
    step_bytes: int
    is_float: int


_FORMATS = tuple(
    _StoredFormat(
        *suffix(number_format.name),
        step_bytes=number_format.step_bytes,
        is_float=int(number_format.is_float),
    )
    for number_format in FORMATS.values()
)


@routine
def find(engine: Engine, name: int) -> tuple[int, int]:
    """An entry's address and size, or zeros."""
    low = 0
    high = engine.entries
    while low < high:
        middle = (low + high) >> 1
        entry = record(engine.directory, Entry, middle)
        if entry.key == name:
            entry.unread = False
            return entry.address, entry.size
        if entry.key < name:
            low = middle + 1
        else:
            high = middle
    return 0, 0


@fallible
def optional(engine: Engine, name: int, size: int) -> int:
    address, stored_size = find(engine, name)
    ensure(address == 0 or stored_size == size, Status.DAMAGED)
    return address


@fallible
def required(engine: Engine, name: int, size: int) -> int:
    address = optional(engine, name, size)
    ensure(address, Status.DAMAGED)
    return address


@fallible
def ensure_all_read(engine: Engine) -> None:
    for index in range(engine.entries):
        ensure(not record(engine.directory, Entry, index).unread, Status.DAMAGED)


@kernel
def integer_at(address: int, index: int) -> int:
    return pointer(address, np.int64)[index]


@kernel
def rows_of(engine: Engine, name: int) -> int:
    """Of a matrix, or 0 if there is none."""
    _, scale_bytes = find(engine, child(name, "scale"))
    return scale_bytes >> 1


@fallible
def read_matrix(engine: Engine, name: int, rows: int, columns: int, matrix: Matmul) -> None:
    """Fill in the fields that describe the matrix. The name of its codes tells its format."""
    ensure(rows > 0 and rows % TILE_ROWS == 0, Status.DAMAGED)
    ensure(0 < columns <= MAX_WIDTH and columns % STEP_COLUMNS == 0, Status.DAMAGED)
    matrix.tiles = rows // TILE_ROWS
    matrix.steps = columns // STEP_COLUMNS
    matrix.scales = required(engine, child(name, "scale"), 2 * rows)
    for index in range(len(_FORMATS)):
        stored = _FORMATS[index]
        matrix.format = index
        matrix.is_float = stored.is_float != 0
        matrix.tile_bytes = matrix.steps * stored.step_bytes
        codes_name = extend(name, stored.suffix_multiplier, stored.suffix_addend)
        matrix.codes = optional(engine, codes_name, matrix.tiles * matrix.tile_bytes)
        if matrix.codes:
            break
    ensure(matrix.codes, Status.DAMAGED)
