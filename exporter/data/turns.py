"""A chat's turns, from the spellings of OpenAI, Anthropic and ShareGPT to the one that transformers' templates read."""

from typing import Any

from exporter.data.summary import Tally
from exporter.data.values import Record, as_text, field_name, parse_nested
from runtime_cpu.errors import require

type Turn = dict[str, Any]
"""`role`, `content` as a string, and whatever else a template may read, such as `tool_calls` or `tool_call_id`."""

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLE_SPELLINGS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_MEDIA = ("image", "audio", "video", "file", "document", "inline_data", "redacted_thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {field_name(key): item for key, item in value.items()}
    if fields.keys() >= {"role", "content"} or fields.keys() >= {"from", "value"}:
        return True
    return any(str(fields.get(key)).strip().lower() in _ROLES for key in _ROLE_KEYS)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(is_turn(parse_nested(item)) for item in value[:2])


def read_turns(value: Any, tally: Tally) -> list[Turn]:
    turns = parse_nested(value)
    require(isinstance(turns, list), f"expected a JSON list of turns, but it has {as_text(value)[:40]!r}")
    if turns and not is_chat(turns) and all(isinstance(turn, str) for turn in turns):
        roles = ("user", "assistant")
        return [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    return [turn for written in turns for turn in _read_turn(parse_nested(written), tally)]


def _read_turn(written: Any, tally: Tally) -> list[Turn]:
    """One turn, after any results of tools that it carries as parts."""
    require(isinstance(written, dict), f"expected a turn with a role and content, but it has {as_text(written)[:40]!r}")
    turn = {field_name(key): value for key, value in written.items() if value is not None}
    role = _pop_first(turn, _ROLE_KEYS)
    require(role is not None, f"expected a `role` in each turn, but one has only {', '.join(written)[:100]}")
    spelling = as_text(role).strip().lower()
    require(spelling in _ROLES, f"the role {as_text(role)[:40]!r} is none of {', '.join(_ROLES)}")

    content = _pop_first(turn, (*_CONTENT_KEYS, "refusal"))
    calls = _as_list(turn.pop("tool_calls", None)) + _as_list(turn.pop("function_call", None))
    if spelling in _CALLING_ROLES and isinstance(parse_nested(content), dict | list):
        calls += _as_list(content)
        content = ""
    if reasoning := turn.get("reasoning") or turn.get("thinking"):
        turn.setdefault("reasoning_content", as_text(reasoning))
    has_more = calls or turn.get("reasoning_content")
    require(content is not None or has_more, f"expected content in the {spelling} turn, but it is null or missing")

    turn |= {"role": _ROLES[spelling], "content": ""}
    if calls:
        turn["tool_calls"] = [_tool_call(call) for call in calls]
    results = _add_content(turn, content, tally)
    return results if results and not turn["content"] else [*results, turn]


def _pop_first(turn: Turn, keys: tuple[str, ...]) -> Any:
    return next((turn.pop(key) for key in keys if key in turn), None)


def _as_list(value: Any) -> list[Any]:
    parsed = parse_nested(value)
    if not parsed:
        return []
    return parsed if isinstance(parsed, list) else [parsed]


def _tool_call(written: Any) -> Record:
    """{"type": "function", "function": {"name": ..., "arguments": ...}}, with the call's id if it has one."""
    call = parse_nested(written)
    require(isinstance(call, dict), f"expected a tool call as a JSON object, but it has {as_text(written)[:40]!r}")
    if isinstance(call.get("function"), dict):
        return call
    require("name" in call, "expected a `function` or a `name` in each tool call")
    arguments: Any = next((call[key] for key in ("arguments", "parameters", "input") if key in call), {})
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def _add_content(turn: Turn, content: Any, tally: Tally) -> list[Turn]:
    """Put text, reasoning and calls into `turn`. Returns the results of tools, which are turns of their own."""
    kinds = [_part_kind(part) for part in content] if isinstance(content, list) else [None]
    returned_list = turn["role"] == "tool" and "string" in kinds
    if None in kinds or returned_list:
        turn["content"] += "" if content is None else as_text(content)
        return []
    results = []
    for kind, part in zip(kinds, content, strict=True):
        match kind:
            case "string":
                turn["content"] += part
            case "text":
                turn["content"] += as_text(_part_value(part, "text", "refusal", "content", "value"))
            case "thinking" | "reasoning":
                reasoning = as_text(_part_value(part, "thinking", "reasoning", "text"))
                turn["reasoning_content"] = as_text(turn.get("reasoning_content", "")) + reasoning
            case "tool_use":
                turn.setdefault("tool_calls", []).append(_tool_call(part))
            case "tool_result":
                result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": ""}
                results += [*_add_content(result, part.get("content"), tally), result]
            case _:
                tally.skip("parts of messages that are not text")
    return results


def _part_kind(part: Any) -> str | None:
    """None for what is no part of a message, such as an item of a list that a tool returned."""
    if isinstance(part, str):
        return "string"
    if not isinstance(part, dict):
        return None
    kind = part.get("type") or next(iter(part), None)
    if kind in _TEXT_PARTS:
        return "text"
    if kind in ("thinking", "reasoning", "tool_use", "tool_result"):
        return kind
    return "media" if any(medium in str(kind) for medium in _MEDIA) else None


def _part_value(part: Record, *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), "")
