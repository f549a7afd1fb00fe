"""Find a file's tensors and metadata by name. Kernels have no strings, so a name is its key, built part by part."""

from typing import Any

import numpy as np
from llvmlite import ir

from quant.formats import FLOAT16, FORMATS, STEP_COLUMNS, TILE_ROWS
from runtime_cpu.ir.validation import MAX_WIDTH
from runtime_cpu.kernels.dsl.compiler import ensure, fallible, kernel, routine
from runtime_cpu.kernels.dsl.memory import Record, pointer, record
from runtime_cpu.kernels.dsl.vector import primitive
from runtime_cpu.kernels.records import ENTRY, KEY_BASE, PRODUCT, Status, key_of

Part = tuple[int, int]
DAMAGED = int(Status.DAMAGED)
FLOAT_FORMAT = list(FORMATS.values()).index(FLOAT16)
_ENTRY_BYTES, _DOT, _DIGIT = ENTRY.itemsize, ord("."), ord("0")


def part(text: str) -> Part:
    """What `named` needs to append this text."""
    return key_of(b"\1" + bytes(len(text))), key_of(text.encode())


SCALE = part(".scale")
_FORMATS = tuple((*part(f".{entry.name}"), entry.bits, int(2 * entry.zero)) for entry in FORMATS.values())


@primitive()
def extend(builder: ir.IRBuilder, key: ir.Value, multiplier: ir.Value, addend: ir.Value) -> ir.Value:
    """Wraps, which Numba's own arithmetic need not."""
    return builder.add(builder.mul(key, multiplier), addend)


@kernel
def named(key: int, text: Any) -> int:
    return extend(key, text[0], text[1])


@routine
def numbered(key: int, number: int) -> int:
    """Append a dot and the number."""
    key, place = extend(key, KEY_BASE, _DOT), 1
    while place * 10 <= number:
        place *= 10
    while place:
        key, place = extend(key, KEY_BASE, _DIGIT + number // place % 10), place // 10
    return key


@routine
def find(engine: Record, key: int) -> tuple[int, int]:
    """An entry's address and size, or zeros."""
    low, high = 0, engine.entries
    while low < high:
        middle = (low + high) >> 1
        entry = record(engine.directory + middle * _ENTRY_BYTES, ENTRY)
        if entry.key == key:
            entry.unread = 0
            return entry.address, entry.size
        low, high = (middle + 1, high) if entry.key < key else (low, middle)
    return 0, 0


@fallible
def optional(engine: Record, key: int, size: int) -> int:
    address, found = find(engine, key)
    ensure(address == 0 or found == size, DAMAGED)
    return address


@fallible
def required(engine: Record, key: int, size: int) -> int:
    address = optional(engine, key, size)
    ensure(address, DAMAGED)
    return address


@fallible
def ensure_all_read(engine: Record) -> None:
    for index in range(engine.entries):
        ensure(record(engine.directory + index * _ENTRY_BYTES, ENTRY).unread == 0, DAMAGED)


@kernel
def rows_of(engine: Record, name: int) -> int:
    """Of a matrix, or 0 if there is none."""
    return find(engine, named(name, SCALE))[1] >> 1


@fallible
def read_matrix(engine: Record, name: int, rows: int, columns: int, address: int) -> None:
    """Fill in the part of a PRODUCT that describes its matrix."""
    ensure(rows > 0 and rows % TILE_ROWS == 0 and 0 < columns <= MAX_WIDTH and columns % STEP_COLUMNS == 0, DAMAGED)
    product = record(address, PRODUCT)
    product.scales, product.codes = required(engine, named(name, SCALE), 2 * rows), 0
    product.tiles, product.steps = rows // TILE_ROWS, columns // STEP_COLUMNS
    for number in range(len(_FORMATS)):
        entry = _FORMATS[number]
        if not product.codes:
            product.format, product.tile_bytes, product.twice_zero = number, 2 * columns * entry[2], entry[3]
            product.codes = optional(engine, named(name, entry), product.tiles * product.tile_bytes)
    ensure(product.codes, DAMAGED)


@kernel
def integer_at(address: int, index: int) -> int:
    return pointer(address, np.int64)[index]
