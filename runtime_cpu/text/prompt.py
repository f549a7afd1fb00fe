"""Tokenize a rendered chat so that only the template's own characters become control tokens."""

import json
import secrets
from collections.abc import Callable
from functools import cached_property

from tokenizers import Tokenizer

from runtime_cpu.errors import require
from runtime_cpu.text.provenance import is_trusted, plain
from runtime_cpu.text.tokenizer import load_tokenizer, tokenize


class PromptEncoder:
    """A chat that spells no control token gets exactly the tokenizer's ids.

    Any other goes through a copy of the tokenizer whose control tokens have secret spellings, which are put where the
    template wrote the real ones. The text is still tokenized in one piece, so spaces and merges come out as usual.
    """

    def __init__(self, tokenizer: Tokenizer, is_mark: Callable[[str], bool]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._controls = {
            index: token.content for index, token in added.items() if token.special or is_mark(token.content)
        }
        self._secret = secrets.token_hex(16)

    def encode(self, prompt: str) -> list[int]:
        text = plain(prompt)
        encoding = tokenize(self._tokenizer, text, add_special_tokens=False)  # the template writes its own BOS
        parts = []
        position = 0
        is_clean = True
        for index, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if index not in self._controls:
                continue
            start, stop = _own_span(text, start, stop, self._controls[index])
            if is_trusted(prompt, start, stop):
                parts += [text[position:start], self._secret_spelling(index)]
                position = stop
            else:
                is_clean = False
        if is_clean:
            return encoding.ids
        return self._encode_respelled("".join([*parts, text[position:]]))

    def _secret_spelling(self, index: int) -> str:
        return f"<{self._secret}{index}>"

    @cached_property
    def _respelled(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The copy, and the original id of each of its added tokens."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            if token["id"] in self._controls:
                token["content"] = self._secret_spelling(token["id"])
        copy = load_tokenizer(json.dumps(description))
        return copy, {copy.token_to_id(token["content"]): token["id"] for token in description["added_tokens"]}

    def _encode_respelled(self, text: str) -> list[int]:
        copy, original_ids = self._respelled
        encoding = tokenize(copy, text, add_special_tokens=False)
        ids = []
        for index, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in original_ids:
                ids.append(original_ids[index])
            elif index in self._controls and self._is_spelled(index, text[start:stop]):
                ids += self._letter_by_letter(index)  # it is also an ordinary piece of the vocabulary
            else:
                ids.append(index)
        return ids

    def _is_spelled(self, index: int, text: str) -> bool:
        """As opposed to the unknown token, standing for a character that the vocabulary lacks."""
        normalizer = self._tokenizer.normalizer
        return self._controls[index] in (normalizer.normalize_str(text) if normalizer else text)

    def _letter_by_letter(self, index: int) -> list[int]:
        spelling = self._controls[index]
        require(len(spelling) > 1, f"a message holds {spelling}, which this model reads only as a control token")
        return [token.id for char in spelling for token in self._tokenizer.model.tokenize(char)]


def _own_span(text: str, start: int, stop: int, spelling: str) -> tuple[int, int]:
    """A token's span without the spaces around it that it absorbed, whoever wrote those."""
    exact = text.find(spelling, start, stop)
    if exact >= 0:
        return exact, exact + len(spelling)
    span = text[start:stop]  # it matched only after normalization
    if not span.strip():
        return start, stop
    return stop - len(span.lstrip()), start + len(span.rstrip())
