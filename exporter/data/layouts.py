"""What a record says, in each of the layouts that datasets use: plain text, or a chat."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from exporter.data.summary import Tally
from exporter.data.turns import Turn, is_chat, is_turn, read_turns
from exporter.data.values import Fields, Record, as_text, parse_nested
from runtime_cpu.errors import require

# Where a record has several fields of one kind, the first here is read.
_CHAT = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns")
_PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user")
_CONTEXT = ("input", "context")
_ANSWER = ("output", "completion", "response", "chosen", "solution", "answer", "target", "targets", "assistant")
_TEXT = ("text", "content", "document", "article", "body", "sentence", "passage", "paragraph", "story")
KNOWN_FIELDS = (*_CHAT, *_PROMPT, *_ANSWER, *_TEXT)
EXPECTED = "`text`, `messages`, ShareGPT's `conversations`, or a pair such as `instruction` and `output`"


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    variables: Record
    """For the template, such as `tools`."""


def is_known_layout(names: Collection[str]) -> bool:
    """Whether a record with these lower-case field names can be read."""
    if any(name in names for name in (*_CHAT, *_TEXT, "chosen")):
        return True
    has_prompt = any(name in names for name in _PROMPT)
    return has_prompt and (len(names) == 1 or any(name in names for name in _ANSWER))


def read_record(record: Any, tally: Tally) -> str | Chat | None:
    """None if the record is empty. Raises InputError if it is in no known layout."""
    if not isinstance(record, dict):
        require(isinstance(record, str | list | None), f"expected an object, but it is {as_text(record)[:40]}")
        record = {"text": record}
    fields = Fields(record)
    if not fields.remaining:
        return None
    require(is_known_layout(fields.names), f"expected {EXPECTED}, but it has {', '.join(record)[:200]}")
    if fields.has("chosen") and not fields.has(*_CHAT, *_PROMPT):
        content = _read_text(fields.take("chosen"), fields, tally)
    elif fields.has(*_CHAT):
        content = _read_chat(fields.take(*_CHAT), fields, tally)
    elif fields.has(*_TEXT) and not (fields.has(*_PROMPT) and fields.has(*_ANSWER)):
        content = _read_text(fields.take(*_TEXT), fields, tally)
    elif fields.has(*_PROMPT):
        content = _complete(_read_prompt(fields, tally), fields, tally)
    elif fields.has(*_ANSWER):
        content = _read_text(fields.take(*_ANSWER), fields, tally)
    else:
        content = None
    tally.skip_fields(fields.remaining)
    return content


def _read_text(value: Any, fields: Fields, tally: Tally) -> str | Chat:
    if is_chat(parse_nested(value)):
        return _read_chat(value, fields, tally)
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    text = "\n".join(value) if is_lines else as_text(value)
    return text if text.endswith("\n") else text + "\n\n"


def _read_chat(value: Any, fields: Fields, tally: Tally) -> str | Chat:
    if isinstance(value, str) and not value.lstrip().startswith(("[{", "[\n", "[ ", '["')):
        return _read_text(value, fields, tally)  # a transcript
    return _complete(read_turns(value, tally), fields, tally)


def _read_prompt(fields: Fields, tally: Tally) -> list[Turn]:
    prompt = fields.take(*_PROMPT)
    if is_chat(parse_nested(prompt)):
        return read_turns(prompt, tally)
    paragraphs = [prompt, *(fields.take(name) for name in _CONTEXT if fields.has(name))]
    return [{"role": "user", "content": "\n\n".join(map(as_text, paragraphs))}]


def _complete(turns: list[Turn], fields: Fields, tally: Tally) -> Chat:
    """Add what a record keeps beside its turns: the answer, earlier exchanges, the system prompt and the tools."""
    require(turns, "expected turns, but its chat has none")
    if turns[-1]["role"] != "assistant" and fields.has(*_ANSWER):
        answer = _read_answer(fields, tally)
        repeats_prompt = answer[0]["role"] in ("system", "user")  # as `chosen` often does
        turns = answer if repeats_prompt else turns + answer
    system = turns[:1] if turns[0]["role"] == "system" else []
    turns = turns[len(system) :]
    if not system and fields.has("system", "system_prompt"):
        system = read_turns([{"role": "system", "content": fields.take("system", "system_prompt")}], tally)
    history = _read_history(fields.take("history"), tally)
    return Chat(system + history + turns, _read_variables(fields))


def _read_answer(fields: Fields, tally: Tally) -> list[Turn]:
    answer = fields.take(*_ANSWER)
    if is_chat(parse_nested(answer)):
        return read_turns(answer, tally)
    if is_turn(answer):
        return read_turns([answer], tally)
    turn = {"role": "assistant", "content": as_text(answer)}
    if fields.has("reasoning_content", "reasoning"):
        turn["reasoning_content"] = as_text(fields.take("reasoning_content", "reasoning"))
    return [turn]


def _read_history(value: Any, tally: Tally) -> list[Turn]:
    """Alpaca's pairs of a question and an answer, or turns."""
    history = parse_nested(value)
    if history is None:
        return []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_turns(history, tally)


def _read_variables(fields: Fields) -> Record:
    variables = parse_nested(fields.take("chat_template_kwargs")) or {}
    require(isinstance(variables, dict), "expected `chat_template_kwargs` to be a JSON object")
    tools = parse_nested(fields.take("tools", "functions"))
    if not tools:
        return variables
    require(isinstance(tools, list | dict), f"expected `tools` to be a JSON list, but it is {as_text(tools)[:40]!r}")
    return variables | {"tools": [_read_tool(tool) for tool in (tools if isinstance(tools, list) else [tools])]}


def _read_tool(written: Any) -> Any:
    """ShareGPT lists bare functions, where templates expect each under the key `function`."""
    tool = parse_nested(written)
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool
