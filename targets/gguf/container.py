"""Put a GGUF header and its tensors on disk, one tensor in memory at a time."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from quant.formats.matrix import round_up
from runtime_cpu.io.checksums import CHECKSUM_BYTES, CHECKSUM_KEY, file_crc
from runtime_cpu.io.gguf_reader import leading_entries


def reserve_checksum(header: GGUFWriter) -> None:
    """Add the entry that `write` fills in. It must be the third, since readers look no further for it."""
    header.add_uint32(CHECKSUM_KEY, 0)


def _write_checksum(path: Path) -> None:
    offset = leading_entries(path)[CHECKSUM_KEY].offset
    crc = file_crc(path, offset)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(crc.to_bytes(CHECKSUM_BYTES, "little"))


def _write_header(header: GGUFWriter, path: Path) -> None:
    try:
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()


def write(header: GGUFWriter, tensors: Iterable[Iterable[NDArray]], alignment: int, path: Path) -> None:
    """Each tensor comes as consecutive pieces."""
    _write_header(header, path)
    with path.open("ab") as file:  # not the library's `tofile`, whose error for a full disk does not say so
        file.write(bytes(-file.tell() % alignment))
        for pieces in tensors:
            for piece in pieces:
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
            file.write(bytes(-file.tell() % alignment))
    _write_checksum(path)


def size(header: GGUFWriter, alignment: int) -> int:
    """The bytes that `write` would take."""
    tensor_sizes = [info.nbytes for info in header.tensors[0].values()]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "header")
        _write_header(header, path)
        header_size = path.stat().st_size
    return sum(round_up(part, alignment) for part in (header_size, *tensor_sizes))
