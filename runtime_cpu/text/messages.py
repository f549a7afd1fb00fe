"""Check a chat's messages, and bring them into the form that templates read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime_cpu.errors import InputError, require

type Message = Mapping[str, Any]
"""`role` and `content`, and whatever else the template reads, such as `tool_calls`."""

_ROLE = re.compile(r"\w[\w .-]{0,63}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def read_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, with content that was given as parts joined into its text."""
    is_list = isinstance(messages, Sequence) and not isinstance(messages, str | bytes)
    require(is_list, f"a chat must be a list of messages, not {type(messages).__name__}")
    return [_read_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _read_message(message: Message, name: str) -> dict[str, Any]:
    require(isinstance(message, Mapping), f"{name} must have a role and content, but it is {type(message).__name__}")
    role = message.get("role")
    if not (isinstance(role, str) and _ROLE.fullmatch(role)):
        raise InputError(f"the role of {name} must be a word such as user or assistant, not {role!r:.80}")

    copy = dict(message)
    content = message.get("content")
    if isinstance(content, list | tuple):
        copy["content"] = "".join(_read_part(part, name) for part in content)
    elif content is None:
        has_other_fields = any(value for key, value in message.items() if key != "role")
        require(role != "user" and has_other_fields, f"{name} has no content")
    elif not (role in {"tool", "ipython"} and isinstance(content, Mapping)):  # templates print such a result as JSON
        require(isinstance(content, str), f"the content of {name} must be text, not {type(content).__name__}")

    # Templates know reasoning under different names, and transformers fills in these two.
    reasoning = next((message[key] for key in _REASONING_FIELDS if message.get(key) is not None), None)
    if reasoning is not None:
        copy = {"thinking": reasoning, **copy, "reasoning_content": reasoning}
    return copy


def _read_part(part: object, name: str) -> str:
    if not isinstance(part, Mapping):
        raise InputError(f"a part of the content of {name} must have a type and text, but it is {type(part).__name__}")
    kind = part.get("type")
    require(kind == "text", f"the content of {name} has a part of type {kind!r:.80}, but the model reads only text")
    text = part.get("text")
    if not isinstance(text, str):
        raise InputError(f"a text part in the content of {name} has no text")
    return text
