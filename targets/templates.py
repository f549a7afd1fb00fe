"""Rewrite a chat template so that other Jinja engines render it as transformers does.

transformers turns on `trim_blocks` and `lstrip_blocks`, and gives a template every special token as a variable. Other
engines differ in both, and lack `raw` blocks and most escapes in strings. A template that depends on none of this is
kept as it is.
"""

import re
from collections.abc import Collection

from jinja2 import Environment, TemplateSyntaxError

from runtime_cpu.text.vocabulary import Vocabulary

type Token = tuple[str, str]
"""A kind, such as "data", "string" or "block_begin", and its text."""

_GIVEN_EVERYWHERE = ("bos_token", "eos_token")
_NONE_BY_DEFAULT = ("tools", "documents")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_DELIMITERS = {"block_begin": "{%", "block_end": "-%}\n", "variable_begin": "{{", "variable_end": "}}"}
_DROPPED = ("comment_begin", "comment", "comment_end", "raw_begin", "raw_end")


def portable_template(vocabulary: Vocabulary, misread: Collection[str] = ()) -> str | None:
    """`misread` names the special tokens to which the runtime gives another value than transformers."""
    source = vocabulary.chat_template
    if not source:
        return None
    tokens = lex(source)
    if any(map(_depends_on_engine, lex(source, trim=False))):
        source = "".join(map(_portable_text, tokens))

    names = {text for kind, text in tokens if kind == "name"}
    prelude = [_assignment(name, _quote(vocabulary.special_tokens.get(name, ""))) for name in misread if name in names]
    for name, token in vocabulary.special_tokens.items():
        if name in names and name not in _GIVEN_EVERYWHERE:
            prelude.append(_default(name, _quote(token)))
    for name in _NONE_BY_DEFAULT:
        if name in names and re.search(rf"\b{name}\s*(is\b|==|!=)", source):  # only a test tells none from undefined
            prelude.append(_default(name, "none"))
    return "".join(prelude) + source


def lex(source: str, trim: bool = True) -> list[Token]:
    """Data comes without the whitespace that tags strip. A malformed template has no tokens: no engine renders it."""
    try:
        return [(kind, text) for _, kind, text in Environment(trim_blocks=trim, lstrip_blocks=trim).lex(source)]
    except TemplateSyntaxError:
        return []


def _depends_on_engine(token: Token) -> bool:
    kind, text = token
    if kind == "data":
        return text != text.strip()
    if kind == "string":
        return _has_rare_escape(text)
    return kind == "raw_begin" or (kind in _DELIMITERS and "+" in text)


def _portable_text(token: Token) -> str:
    """No data begins or ends with whitespace afterwards, so a tag may strip the line break that follows it."""
    kind, text = token
    if kind in _DROPPED:
        return ""
    if kind == "data" and (text != text.strip() or "{" in text):
        return "{{ " + _quote(text) + " }}"
    if kind == "string" and _has_rare_escape(text):
        return _quote(text[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape"))  # as Jinja reads it
    return _DELIMITERS.get(kind, text)


def _has_rare_escape(literal: str) -> bool:
    return any(escaped not in "nrt\\'\"" for escaped in re.findall(r"\\(.)", literal, re.DOTALL))


def _quote(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def _assignment(name: str, value: str) -> str:
    return f"{{% set {name} = {value} %}}"


def _default(name: str, value: str) -> str:
    return f"{{% if {name} is not defined %}}{_assignment(name, value)}{{% endif %}}"
