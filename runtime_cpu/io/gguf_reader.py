"""Parse the GGUF container.

The `gguf` library's reader trusts every count in a header, so a damaged file can hang it or exhaust memory. It also
parses a whole vocabulary before it gives the first key.
"""

import math
import mmap
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import require

MAX_ENTRIES = 1 << 17
"""Of tensors, of keys, and of items in a list."""
LEAST_ALIGNMENT = 32

_MAGIC = b"GGUF"
_CONTAINER_VERSION = 3
_MAX_DIMENSIONS = 4
_STRING = 8
_ARRAY = 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""The `struct` code of each of GGUF's other value types."""

type Scalar = bool | int | float | str
type Value = Scalar | list[Scalar]


@dataclass(frozen=True)
class Entry:
    key: str
    value: Value
    offset: int
    """Of the value in the file."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    """In NumPy's order."""
    ggml_type: int
    offset: int
    """From the start of the data, which follows the header."""


class GgufReader:
    """Reads a mapped file from front to back: first `entries`, then `tensor_infos`, then any `tensor`."""

    def __init__(self, path: Path) -> None:
        require(stat.S_ISREG(path.stat().st_mode), "it is not a regular file")
        with path.open("rb") as file:
            require(file.read(len(_MAGIC)) == _MAGIC, "it is not a GGUF file")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._position = len(_MAGIC)
        version = self._integer("I")
        require(version == _CONTAINER_VERSION, f"it is GGUF version {version}, not {_CONTAINER_VERSION}")
        self._tensor_count = self._count()
        self._entry_count = self._count()

    def entries(self) -> Iterator[Entry]:
        for _ in range(self._entry_count):
            key = self._string()
            value_type = self._integer("I")
            offset = self._position
            yield Entry(key, self._value(value_type), offset)

    def tensor_infos(self) -> list[TensorInfo]:
        return [self._tensor_info() for _ in range(self._tensor_count)]

    def tensor(self, info: TensorInfo, dtype: np.dtype, alignment: int) -> NDArray:
        """A view of the map."""
        data_start = self._position + -self._position % alignment
        start = data_start + info.offset
        count = math.prod(info.shape)
        require(start % LEAST_ALIGNMENT == 0, f"tensor {info.name} is misaligned")
        require(start + count * dtype.itemsize <= len(self._data), "it is truncated")
        return np.frombuffer(self._data, dtype, count, start).reshape(info.shape)

    def _take(self, size: int) -> bytes:
        require(size <= len(self._data) - self._position, "it is truncated")
        self._position += size
        return self._data[self._position - size : self._position]

    def _numbers(self, code: str, count: int) -> list:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _integer(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _count(self) -> int:
        count = self._integer("Q")
        require(count <= MAX_ENTRIES, f"it has a list of more than {MAX_ENTRIES} entries")
        return count

    def _string(self) -> str:
        return self._take(self._integer("Q")).decode()

    def _scalars(self, value_type: int, count: int) -> list[Scalar]:
        if value_type == _STRING:
            return [self._string() for _ in range(count)]
        require(value_type in _NUMBER_CODES, "it has metadata that is nested or of an unknown type")
        return self._numbers(_NUMBER_CODES[value_type], count)

    def _value(self, value_type: int) -> Value:
        if value_type != _ARRAY:
            return self._scalars(value_type, 1)[0]
        item_type = self._integer("I")
        return self._scalars(item_type, self._count())

    def _tensor_info(self) -> TensorInfo:
        name = self._string()
        dimensions = self._integer("I")
        require(dimensions <= _MAX_DIMENSIONS, f"a tensor has {dimensions} dimensions")
        shape = tuple(reversed(self._numbers("Q", dimensions)))
        ggml_type = self._integer("I")
        return TensorInfo(name, shape, ggml_type, offset=self._integer("Q"))


def leading_entries(path: Path) -> dict[str, Entry]:
    """The first three metadata entries, by key. In our files they tell the target and hold the checksum."""
    return {entry.key: entry for entry in islice(GgufReader(path).entries(), 3)}
