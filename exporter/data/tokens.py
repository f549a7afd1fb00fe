"""Passages to token ids, in bounded memory. No BOS token is added, though a chat's template may write one."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby

from exporter.data.layouts import Chat
from exporter.data.passages import Passage
from exporter.data.summary import Tally
from exporter.data.turns import Turn
from exporter.data.values import as_text, parse_nested
from runtime_cpu.errors import InputError
from runtime_cpu.text.vocabulary import Vocabulary

_BATCH = 64  # passages
_SPAN = 1 << 16  # characters tokenized at once
_OVERLAP = 1 << 12


def encode_separately(passages: Iterable[Passage], vocabulary: Vocabulary, tally: Tally) -> Iterator[list[int]]:
    """Each passage on its own, as suits a sample."""
    for is_text, group in groupby(passages, _is_text):
        if is_text:
            for texts in batched((passage.content for passage in group), _BATCH, strict=False):
                encodings = vocabulary.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
                yield from (encoding.ids for encoding in encodings)
        else:
            yield from _encode_chats(group, vocabulary, tally)


def encode_continuously(passages: Iterable[Passage], vocabulary: Vocabulary, tally: Tally) -> Iterator[list[int]]:
    """Neighbouring passages of text as the one text that they are."""
    for is_text, group in groupby(passages, _is_text):
        if is_text:
            yield from encode_long_text((str(passage.content) for passage in group), vocabulary)
        else:
            yield from _encode_chats(group, vocabulary, tally)


def encode_long_text(pieces: Iterable[str], vocabulary: Vocabulary) -> Iterator[list[int]]:
    """The ids of the pieces joined, without the 150 bytes a character that tokenizing them at once takes.

    Tokens near a cut are wrong, so spans overlap, and one hands over to the next in the middle of their overlap. That
    is done only if both give the same ids from there on, which shows that the later one has fallen into step.
    """
    span = ""
    done = 0  # ids at the span's start that the last span has given
    wanted = _SPAN
    for piece in pieces:
        span += piece
        if len(span) < wanted:
            continue
        ids = vocabulary.encode(span, add_special_tokens=False)
        overlap = span[-_OVERLAP:]
        overlap_ids = vocabulary.encode(overlap, add_special_tokens=False)
        held = len(overlap_ids) // 2
        if held and ids[-held:] == overlap_ids[-held:]:
            yield ids[done:-held]
            span = overlap
            done = len(overlap_ids) - held
            wanted = _SPAN
        else:
            wanted = len(span) * 5 // 4
    yield vocabulary.encode(span, add_special_tokens=False)[done:]


def _is_text(passage: Passage) -> bool:
    return isinstance(passage.content, str)


def _encode_chats(passages: Iterable[Passage], vocabulary: Vocabulary, tally: Tally) -> Iterator[list[int]]:
    for passage in passages:
        assert isinstance(passage.content, Chat)
        try:
            ids = _encode_chat(passage.content, vocabulary, tally)
        except InputError as error:
            raise InputError(f"{passage.origin}: {error}") from error
        yield ids


def _encode_chat(chat: Chat, vocabulary: Vocabulary, tally: Tally) -> list[int]:
    if not vocabulary.chat_template:
        return vocabulary.encode(_as_prose(chat), add_special_tokens=False)
    for name in ("tools", "tool_calls", "reasoning_content"):
        is_given = name in chat.variables or any(turn.get(name) for turn in chat.turns)
        if is_given and name not in vocabulary.chat_template:
            tally.skip(f"`{name}` in chats, which the model's template does not read")
    # OpenAI writes a call's arguments as a string of JSON. Most templates want the object, and a few the string.
    turns = [_with_parsed_arguments(turn) for turn in chat.turns]
    try:
        return vocabulary.encode_chat(turns, reply=False, template=chat.variables)
    except InputError:
        if turns == chat.turns:
            raise
        return vocabulary.encode_chat(chat.turns, reply=False, template=chat.variables)


def _with_parsed_arguments(turn: Turn) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = parse_nested(call["function"].get("arguments", {}))
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}


def _as_prose(chat: Chat) -> str:
    """For a model with no template: everything that was said, a paragraph each."""
    paragraphs = [chat.variables.get("tools")]
    for turn in chat.turns:
        paragraphs += [turn.get("reasoning_content"), turn["content"], turn.get("tool_calls")]
    return "".join(as_text(paragraph) + "\n\n" for paragraph in paragraphs if paragraph)
