"""The values in a record, and their text as it was written."""

import json
from typing import Any, Self

from runtime_cpu.errors import InputError

type Record = dict[str, Any]
"""A row of the user's data, under the user's own names."""


class _Number(float):
    """A number that remembers its spelling, such as 1.50 or 1e3."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _integer(spelling: str) -> int | _Number:
    python_keeps_it = spelling != "-0" and len(spelling) < 600
    return int(spelling) if python_keeps_it else _Number(spelling)


DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_integer, strict=False)


def parse_nested(value: Any) -> Any:
    """The list or object that a string spells in JSON, which is how tables hold them. Anything else is unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return DECODER.decode(value)
        except ValueError, RecursionError:
            return value
    return value


def as_text(value: Any) -> str:
    """A string as it is, a number as it was spelled, and a list or an object as JSON."""
    match value:
        case _Number():
            return value.spelling
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError as error:
                raise InputError("expected text, but it has bytes that are not UTF-8") from error
        case bool() | None:
            return json.dumps(value)
        case list() | tuple():
            return "[" + ", ".join(map(_as_json, value)) + "]"
        case dict():
            return "{" + ", ".join(f"{_as_json(key)}: {_as_json(item)}" for key, item in value.items()) + "}"
    return str(value)


def _as_json(value: Any) -> str:
    if isinstance(value, int | float | list | tuple | dict | None):
        return as_text(value)
    return json.dumps(as_text(value), ensure_ascii=False)


def is_blank(value: Any) -> bool:
    """Zero and false are answers, and so are not blank."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {})


def field_name(key: str) -> str:
    return key.strip().lower()


class Fields:
    """A record's filled fields under lower-case names. Each is taken once, so what remains was not read."""

    def __init__(self, record: Record) -> None:
        self.names = {field_name(key) for key in record}
        self.remaining: Record = {}
        for key, value in record.items():
            name = field_name(key)
            if not is_blank(value):
                self.remaining[f"{name} (again)" if name in self.remaining else name] = value

    def has(self, *names: str) -> bool:
        return any(name in self.remaining for name in names)

    def take(self, *names: str) -> Any:
        """The value of the first of these that is filled, or None."""
        return next((self.remaining.pop(name) for name in names if name in self.remaining), None)
