"""Texts and chats on which to compare a stock runtime with the original tokenizer, and words for what differs."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from runtime_cpu.errors import InputError
from runtime_cpu.text.tokenizer import BYTE_TOKEN
from runtime_cpu.text.vocabulary import Vocabulary

_SAMPLED_PIECES = 200
_SAMPLED_ADDED_TOKENS = 24
_SHOWN_CHARACTERS = 40
_SHOWN_TOKENS = 6

_TEXTS = {
    "ordinary prose": [
        "the fox",
        "Hello, world!",
        "The teacher's robot paints bridges (and maps). Isn't it? WE'LL see; they'd've gone.",
    ],
    "spaces and line breaks": [
        " the",
        "the ",
        *(f"the{' ' * count}{word}" for count in (2, 3, 4, 5, 8, 17) for word in ("fox", "1999", "(", "\n")),
        "a\n\nb\n\n\n c.\n\n",
        "a\r\nb \r\n\r\n",
        "\ta\t\tb \t",
        "the roads:\n    and (maps).\n\n",
        "a\u00a0b\u00a0 c\u3000d\u2009e\u2028f",
    ],
    "numbers": ["1999", "in 2024, 007 and 1234567890", "3.14 -2e10 $1,000.50 x86_64", "٣٤٥ ２０ ½ x² Ⅷ", "0" * 20],
    "code and symbols": [
        "def f(x):\n    return x**2  # ok\n",
        '{"a": [1, null], "b": "c\\n"}',
        "https://example.com/a/b.html?c=d&e=%20#f",
        "getHTTPResponse snake_case",
        "</p>\n//\n/* ... */ ---->",
        "the ▁fox ▁▁ Ġ",
    ],
    "other scripts and emoji": [
        "naïve Übergröße ÉCOLE İstanbul Tiếng Việt",
        "Привет, МирТруд! Γειά σου",
        "مَرْحَبًا שלום",
        "नमस्ते दुनिया สวัสดีครับ",
        "猫が好きです。안녕하세요 abc中文",
        "今天天气很好，我们一起去公园散步，然后回家吃晚饭。" * 12,
        "🙂 👩‍💻🇫🇷 ❤️ “a” — it’s…",
    ],
    "unnormalized Unicode": ["cafe\u0301", "\u212b \u2126", "\u1112\u1161\u11ab", "ﬁne Ａｂ ①", "a\u200bb\ufeff\u00ad"],
}


@dataclass(frozen=True)
class Chat:
    kind: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    reply: bool = True

    def render(self, vocabulary: Vocabulary, variables: Mapping[str, Any] = {}) -> str | None:
        """The prompt that transformers makes of it, or None if the template refuses it."""
        try:
            return vocabulary.render(self.messages, self.reply, {"tools": self.tools, "documents": None, **variables})
        except InputError:
            return None


_QUESTION = {"role": "user", "content": "the fox"}
_ANSWER = {"role": "assistant", "content": "It paints bridges."}
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's °C", "parameters": _PARAMETERS}}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
_TOOL_TURNS: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "21"},
]
CHATS = (
    Chat("a question", [_QUESTION]),
    Chat("a chat with a system message", [{"role": "system", "content": "Be brief."}, _QUESTION]),
    Chat("a chat of several turns", [_QUESTION, _ANSWER, {"role": "user", "content": ' Why\'s "猫" <b>?\n\n'}]),
    Chat("a finished chat", [_QUESTION, _ANSWER], reply=False),
    Chat("a chat with tools", [_QUESTION], [_TOOL]),
    Chat("a chat with a tool call", [_QUESTION, *_TOOL_TURNS], [_TOOL]),
)


def probe_texts(tokenizer: Tokenizer, size: int) -> dict[str, list[str]]:
    """By their kind. They hold no token beyond the model's `size` rows, and no control character but whitespace."""
    chooser = random.Random(0)
    return _TEXTS | {
        "pieces of its own vocabulary": _vocabulary_texts(tokenizer, chooser),
        "text next to special or added tokens": _added_token_texts(tokenizer, size, chooser),
    }


def _sample[T](items: Sequence[T], count: int, chooser: random.Random) -> list[T]:
    return chooser.sample(items, min(count, len(items)))


def _vocabulary_texts(tokenizer: Tokenizer, chooser: random.Random) -> list[str]:
    """Random pieces, alone and in runs, and those that the model itself would split: a runtime may take them whole."""
    added = tokenizer.get_added_tokens_decoder()
    pieces = {
        token_id: piece
        for piece, token_id in tokenizer.get_vocab(with_added_tokens=False).items()
        if token_id not in added and not BYTE_TOKEN.fullmatch(piece)
    }
    ids = sorted(pieces)
    unreachable = [token_id for token_id in ids if _is_split(tokenizer, pieces[token_id])]
    chosen = _sample(ids, _SAMPLED_PIECES, chooser) + _sample(unreachable, _SAMPLED_PIECES, chooser)
    printable = [token_id for token_id in chosen if _is_printable(tokenizer.decode([token_id]))]
    runs = [[token_id] for token_id in printable] + [_sample(printable, 12, chooser) for _ in range(_SAMPLED_PIECES)]
    return [text for run in runs if (text := tokenizer.decode(run))]


def _is_split(tokenizer: Tokenizer, piece: str) -> bool:
    try:
        return len(tokenizer.model.tokenize(piece)) > 1
    except Exception:  # as in `Differences.compare_ids`
        return True


def _is_printable(text: str) -> bool:
    """A piece that ends inside a character decodes to U+FFFD."""
    return "\ufffd" not in text and all(char.isprintable() or char in "\t\n\r" for char in text)


def _added_token_texts(tokenizer: Tokenizer, size: int, chooser: random.Random) -> list[str]:
    """Some tokens of each combination of settings, since a vocabulary may have thousands."""
    by_settings = defaultdict(list)
    for token_id, added in sorted(tokenizer.get_added_tokens_decoder().items()):
        if token_id < size:
            settings = added.special, added.lstrip, added.rstrip, added.single_word, added.normalized
            by_settings[settings].append(added.content)
    texts = []
    for tokens in by_settings.values():
        for token in _sample(tokens, _SAMPLED_ADDED_TOKENS, chooser):
            texts += [
                f"{token}the",
                f"the{token}fox",
                f"the {token} fox",
                f"the\n{token}\nfox",
                f"{token}{token}  {token}",
            ]
    return texts


@dataclass
class Differences:
    """What a runtime does otherwise than the original, in sentences for an export's summary."""

    runtime: str
    tokenizer: Tokenizer
    sentences: list[str] = field(default_factory=list)

    def add(self, what: str) -> None:
        self.sentences.append(f"{self.runtime} {what}")

    def compare_ids(self, kind: str, results: Iterable[tuple[str, list[int]]], special_tokens: bool = False) -> None:
        """Of texts with the runtime's ids, note the shortest that the original tokenizes otherwise."""
        for text, ids in sorted(results, key=lambda result: len(result[0])):
            try:
                expected = self.tokenizer.encode(text, add_special_tokens=special_tokens).ids
            except Exception:  # the library's only error, here for an unknown character where there is no unknown token
                continue
            if ids != expected:
                start = _common_length(ids, expected)
                theirs = self._spell(ids[start:])
                original = self._spell(expected[start:])
                self.add(f"tokenizes {kind} differently: in {_excerpt(text)} it reads {theirs}, not {original}")
                return

    def add_prompt(self, chat: Chat, prompt: str, expected: str, cause: str = "") -> None:
        start = max(_common_length(prompt, expected) - _SHOWN_CHARACTERS // 4, 0)
        self.add(f"renders {chat.kind} differently{cause}: {_excerpt(prompt, start)}, not {_excerpt(expected, start)}")

    def _spell(self, ids: list[int]) -> str:
        """A runtime's id for a character that it does not know may be negative."""
        shown = [self.tokenizer.id_to_token(token) if token >= 0 else None for token in ids[:_SHOWN_TOKENS]]
        return f"{shown}…" if len(ids) > _SHOWN_TOKENS else str(shown)


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that they share."""
    mismatches = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def _excerpt(text: str, start: int = 0) -> str:
    end = start + _SHOWN_CHARACTERS
    return repr(("…" if start else "") + text[start:end] + ("…" if end < len(text) else ""))
