"""Strings that remember which of their characters a chat template wrote itself.

Only those characters may form a control token. A plain `str` has none, so text whose origin is lost stays text.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, SupportsIndex

from markupsafe import Markup

_PLACEHOLDER = "\N{FULL BLOCK}"
_SPLITS = {"split", "rsplit", "splitlines", "partition", "rpartition"}
_FORMATS = {"%", "format", "format_map"}
_STRIPS = {"strip", "lstrip", "rstrip", "trim", "removeprefix", "removesuffix"}


class Traced(str):
    _mask = b""
    """A byte for each character: 1 if the template wrote it. The underscore hides it from templates."""

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        mask = mask_of(self)[key]
        return _with_mask(super().__getitem__(key), mask if isinstance(mask, bytes) else bytes([mask]))


class _TracedMarkup(Traced, Markup):  # type: ignore[misc]
    """What the `safe` filter returns, which escapes whatever is added to it."""


def mask_of(text: str) -> bytes:
    return text._mask if isinstance(text, Traced) and text._mask else bytes(len(text))


def _with_mask(text: str, mask: bytes) -> str:
    traced = _TracedMarkup(text) if isinstance(text, Markup) else Traced(plain(text))
    traced._mask = mask
    return traced


def plain(text: str) -> str:
    return str.__str__(text)


def trusted(text: str) -> str:
    """The same text, as the template's own."""
    return _with_mask(text, b"\1" * len(text))


def is_trusted(text: str, start: int, stop: int) -> bool:
    return isinstance(text, Traced) and bool(text._mask) and 0 not in text._mask[start:stop]


def as_text(value: object) -> str:
    """What `{{ value }}` prints. A number counts as the template's, as in `<|image_{{ loop.index }}|>`."""
    if isinstance(value, str):
        return value
    return trusted(str(value)) if isinstance(value, int) else str(value)


def concatenate(parts: Sequence[str]) -> str:
    return _with_mask("".join(parts), b"".join(map(mask_of, parts)))


def trace(name: str, operation: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """`operation(*arguments, **options)` with the origins of its text. The first argument is the text worked on."""
    result = operation(*arguments, **options)
    subject = arguments[0]
    if name in _SPLITS and isinstance(subject, Traced):
        return type(result)(_locate(subject, result))
    if not isinstance(result, str) or mask_of(result).count(1):
        return result
    if isinstance(subject, int) and name == "string":
        return trusted(result)
    if not any(isinstance(value, Traced) for value in _values([*arguments, *options.values()])):
        return result
    if name in _STRIPS:
        return _locate(subject, [result])[0] if isinstance(subject, Traced) else result
    if name == "replace":
        return _trace_replace(result, *arguments)
    if name == "translate" or (name in _FORMATS and 0 in mask_of(str(subject))):
        return result  # blanking would change what they do

    # Repeat the operation with users' characters blanked out. What stays in its place came from the template.
    try:
        blanked = operation(*map(_blank, arguments), **{key: _blank(value) for key, value in options.items()})
    except LookupError, TypeError, ValueError:
        return result
    if not isinstance(blanked, str) or len(blanked) != len(result):
        return result
    return _with_mask(result, bytes(a == b != _PLACEHOLDER for a, b in zip(result, blanked, strict=True)))


def _values(arguments: Iterable[Any]) -> Iterable[Any]:
    for argument in arguments:
        if isinstance(argument, dict):
            yield from argument.values()
        elif isinstance(argument, list | tuple):
            yield from argument
        else:
            yield argument


def _blank(value: Any) -> Any:
    """Spaces stay, since they decide where lines break and end."""
    if isinstance(value, str):
        pairs = zip(value, mask_of(value), strict=True)
        text = "".join(char if is_own or char.isspace() else _PLACEHOLDER for char, is_own in pairs)
        return Markup(text) if isinstance(value, Markup) else text
    if isinstance(value, dict):
        return {key if str(key).isidentifier() else _blank(key): _blank(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_blank(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_blank(item) for item in value)
    return value if isinstance(value, int | float | None) else _blank(str(value))


def _locate(whole: str, parts: Iterable[str]) -> list[str]:
    """Consecutive parts of `whole`, with the origins that they have there."""
    located = []
    position = 0
    for part in parts:
        start = whole.find(part, position)
        position = start + len(part)
        located.append(_with_mask(part, mask_of(whole)[start:position]))
    return located


def _trace_replace(result: str, subject: object, old: object, new: object, count: int | None = None) -> str:
    text = as_text(subject)
    pattern = as_text(old)
    if not pattern:
        return result
    old_mask = mask_of(text)
    new_mask = mask_of(as_text(new))
    mask = bytearray()
    position = 0
    for match in islice(re.finditer(re.escape(pattern), text), None if count is None or count < 0 else count):
        mask += old_mask[position : match.start()] + new_mask
        position = match.end()
    mask += old_mask[position:]
    return _with_mask(result, bytes(mask)) if len(mask) == len(result) else result  # `Markup` escapes `new`
