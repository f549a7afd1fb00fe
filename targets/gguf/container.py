"""Put a GGUF header and its tensors on disk, one tensor in memory at a time."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from quant.formats.matrix import round_up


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


def size(header: GGUFWriter, alignment: int) -> int:
    sizes = [info.nbytes for info in header.tensors[0].values()]
    with tempfile.TemporaryDirectory() as scratch:
        _write_header(header, path := Path(scratch, "header"))
        return sum(round_up(part, alignment) for part in (path.stat().st_size, *sizes))
