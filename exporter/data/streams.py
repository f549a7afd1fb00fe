"""A file's bytes and characters, a little at a time, decompressed if need be."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from runtime_cpu.errors import InputError, require

CHUNK = 8192
"""Characters."""
MAX_FILE = 1 << 30
MAX_RECORD = 1 << 26
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class FileTooLongError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is over the limit of 1 GiB; give a sample of it")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, _decompressed(file) as stream:
        yield stream


def _decompressed(file: io.BufferedReader) -> Any:
    magic = file.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if re.match(rb"BZh\d1AY&SY", magic):
        return bz2.open(file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        from compression import zstd  # some builds of Python lack it

        return zstd.open(file)
    return file


def read_chunks(path: Path) -> Iterator[str]:
    """UTF-8 text in pieces of CHUNK characters, with every kind of line end as "\\n"."""
    line = 1
    characters = 0
    with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text:
        while chunk := text.read(CHUNK):
            if bad := _NOT_TEXT.search(chunk):
                line += chunk.count("\n", 0, bad.start())
                raise InputError(f"{path} is not UTF-8 text (see line {line}); save it as UTF-8")
            line += chunk.count("\n")
            characters += len(chunk)
            if characters > MAX_FILE:
                raise FileTooLongError(path)
            yield chunk


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Each line with its end."""
    unfinished: list[str] = []
    for chunk in chunks:
        *lines, rest = chunk.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
        require(len(unfinished) * CHUNK <= MAX_RECORD, f"{path} has a line over the limit of {MAX_RECORD:,} characters")
    if last := "".join(unfinished):
        yield last
