"""The records of a JSON file, one at a time: JSON Lines, an array, or an object that wraps the data."""

import re
from collections.abc import Iterator
from itertools import islice
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from exporter.data.layouts import KNOWN_FIELDS, is_known_layout
from exporter.data.streams import CHUNK, MAX_RECORD
from exporter.data.summary import Tally
from exporter.data.turns import is_chat, is_turn
from exporter.data.values import DECODER, Record, field_name
from runtime_cpu.errors import InputError

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
_LONGEST_LITERAL = 16  # an error this near the end of the buffer may only mean that the value goes on


def looks_like_json(start: str) -> bool:
    """Whether a file that begins so is JSON objects throughout, rather than prose that opens with one."""
    opens_with_key = re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start)
    return bool(opens_with_key) and not re.search(r'^[^\s{}\[\]",]', start, re.MULTILINE)


def has_known_field(start: str) -> bool:
    return bool(re.search(rf'" *({"|".join(KNOWN_FIELDS)}) *"\s*:', start, re.IGNORECASE))


class _Scanner:
    """JSON values from a stream of text, holding little more than one of them."""

    def __init__(self, chunks: Iterator[str], path: Path) -> None:
        self._chunks = chunks
        self._path = path
        self._buffer = ""
        self._position = 0
        self._lines_dropped = 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match[0]

    def accept(self, mark: str) -> bool:
        is_next = self.peek() == mark
        if is_next:
            self._position += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._position = DECODER.raw_decode(self._buffer, self._position)
                return value
            except RecursionError as error:
                raise self.error("the JSON is nested too deeply") from error
            except JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if may_go_on and len(self._buffer) - self._position > MAX_RECORD:
                    problem = f"a JSON value is over the limit of {MAX_RECORD:,} characters; save it as JSON Lines"
                    raise self.error(problem) from error
                if not (may_go_on and self._read_more()):
                    raise self.error(f"the value that starts here is not valid JSON ({error.msg})") from error

    def error(self, problem: str) -> InputError:
        line = 1 + self._lines_dropped + self._buffer.count("\n", 0, self._position)
        return InputError(f"{self._path}, line {line}: {problem}")

    def _read_more(self) -> bool:
        """Doubles what is unread, so that parsing a long value again and again takes linear time in all."""
        unread = self._buffer[self._position :]
        wanted = min(len(unread), MAX_RECORD - len(unread))
        more = "".join(islice(self._chunks, max(0, wanted) // CHUNK + 1))
        self._lines_dropped += self._buffer.count("\n", 0, self._position)
        self._buffer = unread + more
        self._position = 0
        return bool(more)


def read_json_records(chunks: Iterator[str], path: Path, tally: Tally) -> Iterator[Any]:
    scanner = _Scanner(chunks, path)
    is_first = True
    while scanner.peek():
        if scanner.accept("["):
            yield from _array_records(scanner)
        else:
            value = scanner.value()
            is_whole_file = is_first and not scanner.peek()
            yield from _unwrap(value, tally) if is_whole_file and isinstance(value, dict) else [value]
        scanner.accept(",")
        is_first = False


def _array_records(scanner: _Scanner) -> Iterator[Any]:
    """An array of turns is one record. Any other array is a list of records."""
    items = _array_items(scanner)
    for first in islice(items, 1):
        if is_turn(first):
            yield [first, *items]
        else:
            yield first
            yield from items


def _array_items(scanner: _Scanner) -> Iterator[Any]:
    while not scanner.accept("]"):
        yield scanner.value()
        if not scanner.accept(",") and scanner.peek() != "]":
            raise scanner.error("the JSON array lacks a comma or its closing bracket")


def _unwrap(whole: Record, tally: Tally) -> list[Any]:
    """The records in a file's only object: its columns, the lists or the records that it holds, or else itself."""
    is_record = is_known_layout({field_name(key) for key in whole})
    if is_record and (rows := _rows_of_columns(whole)):
        return rows
    lists = {key: value for key, value in whole.items() if _is_record_list(value)}
    if is_record and not any(field_name(key) in KNOWN_FIELDS for key in lists):
        return [whole]
    if lists:
        tally.skip_fields(key for key in whole if key not in lists)
        return [record for records in lists.values() for record in records]
    if all(map(_is_record, whole.values())):  # by id
        return list(whole.values())
    only, *others = whole.values()
    return only if isinstance(only, list) and not others else [whole]


def _is_record(value: Any) -> bool:
    if isinstance(value, dict):
        return not is_turn(value) and is_known_layout({field_name(key) for key in value})
    return is_chat(value)


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and not is_chat(value) and any(map(_is_record, value))


def _rows_of_columns(whole: Record) -> list[Record]:
    """From {"text": ["a", "b"]}, or pandas' {"text": {"0": "a", "1": "b"}}. Empty for any other object."""
    columns = []
    for column in whole.values():
        if isinstance(column, dict) and all(key.isdigit() for key in column):
            columns.append(list(column.values()))
        elif isinstance(column, list) and not any(isinstance(cell, dict) for cell in column):
            columns.append(column)
        else:
            return []
    if len({len(column) for column in columns}) != 1:
        return []
    return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
