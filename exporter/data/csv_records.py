"""The rows of a CSV or TSV file as records. Every cell stays the string that it is."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from exporter.data.layouts import EXPECTED, KNOWN_FIELDS, is_known_layout
from exporter.data.streams import MAX_RECORD, split_lines
from exporter.data.summary import Tally
from exporter.data.values import Record, field_name
from runtime_cpu.errors import InputError

_ONE_COLUMN = "\0"  # no text has this separator, so each line stays whole
_SEPARATORS = _ONE_COLUMN + ",\t;|"
_HEADER_WITHIN = 100  # lines


@dataclass(frozen=True)
class _Header:
    line: int
    """Counted from 0."""
    names: list[str]
    separator: str
    padded: bool
    """Whether spaces follow each separator. Only then are they no part of a cell."""


def read_csv_records(chunks: Iterator[str], path: Path, tally: Tally) -> Iterator[Record | InputError]:
    """A row that fits no header comes as the error that says so."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = split_lines(chunks, path)
    start = list(islice(lines, _HEADER_WITHIN))
    if not "".join(start).strip():
        return
    header = _find_header(start, path)
    titles = [line for line in start[: header.line] if line.strip(_SEPARATORS + ' "\n') and not _declared(line)]
    tally.skip("lines above the header", len(titles))
    width = len(header.names)
    keys = _unique(header.names)
    for row in _rows(chain(start[header.line + 1 :], lines), header, path):
        if not "".join(row).strip():
            continue
        if [cell.strip() for cell in row] == header.names:
            tally.skip("repeats of the header")
        elif "".join(row[width:]).strip():
            yield InputError(f"expected {width} cells, but it has {len(row)}; quote cells that hold the separator")
        elif any(field_name(name) in KNOWN_FIELDS for name in header.names[len(row) :]):
            yield InputError(f"expected {width} cells, but it has {len(row)}")
        else:
            yield dict.fromkeys(keys, "") | dict(zip(keys, row, strict=False))


def _declared(line: str) -> str | None:
    """The separator, if this is Excel's line `sep=;`."""
    match = re.match(r'"?sep=(.)', line, re.IGNORECASE)
    return match[1] if match else None


def _find_header(lines: list[str], path: Path) -> _Header:
    """The first line that names a known layout, split by the separator that gives it the most columns."""
    declared = _declared(lines[0])
    separators = declared or _SEPARATORS
    headers = [_split_header(index, line, separators) for index, line in enumerate(lines)]
    for header in headers:
        if is_known_layout({field_name(name) for name in header.names if name}):
            return header
    likeliest = max(headers[bool(declared) :][:5], key=lambda header: sum(map(bool, header.names)), default=headers[0])
    raise InputError(f"{path}: expected a header with {EXPECTED}, but it has {', '.join(likeliest.names)[:200]}")


def _split_header(index: int, line: str, separators: str) -> _Header:
    splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in separators}
    separator = max(splits, key=lambda each: len(splits[each]))
    names = [name.strip() for name in splits[separator]]
    return _Header(index, names, separator, padded=f"{separator} " in line)


def _unique(names: list[str]) -> list[str]:
    """A column with no name, or with an earlier one's, goes by its number."""
    keys: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        keys[name if name and name not in keys else f"column {number}"] = None
    return list(keys)


def _rows(lines: Iterator[str], header: _Header, path: Path) -> Iterator[list[str]]:
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    while True:
        row_lines.clear()
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(row_lines) > 1 or "expected after" not in str(error):
                line = header.line + 2 + reader.line_num - len(row_lines)
                raise InputError(f"{path}, line {line}: a quoted cell is not closed properly ({error})") from error
            # A cell such as `"Yes," she said` was written with no quoting at all, so its quotes are text.
            yield row_lines[0].removesuffix("\n").split(header.separator)
