"""Text to token ids and back: the tokenizer, the chat template and the ids that end a turn."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from runtime_cpu.errors import InputError
from runtime_cpu.text.messages import Message
from runtime_cpu.text.prompt import PromptEncoder
from runtime_cpu.text.provenance import plain
from runtime_cpu.text.streaming import stream_text
from runtime_cpu.text.tokenizer import TokenBytes, load_tokenizer, tokenize

if TYPE_CHECKING:
    from runtime_cpu.text.template import ChatTemplate


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str = field(repr=False)
    stop_ids: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """What the template means by `bos_token` and the like."""

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties, since a compiled template cannot be copied."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_json)

    @cached_property
    def compressed_tokenizer(self) -> bytes:
        return zlib.compress(self.tokenizer_json.encode(), 9)

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes that each token adds to a text, for runtimes with no tokenizer. Special tokens add none."""
        if not self.tokenizer_json:
            return []
        count = max(self.tokenizer.get_vocab().values()) + 1
        return [self._token_bytes(index) for index in range(count)]

    @cached_property
    def prefix(self) -> list[int]:
        """The ids that the tokenizer puts before any text: a BOS token, or none."""
        encoding = self.tokenizer.encode("a")
        if 0 not in encoding.sequence_ids:
            return []
        return encoding.ids[: encoding.sequence_ids.index(0)]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The spelling of a special token becomes that token here. Users' messages go through `encode_chat`."""
        return tokenize(self.tokenizer, text, add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Text as soon as it is whole characters. `after` is the context, which decides on a leading space."""
        return stream_text(ids, after, self._token_bytes, self.decode)

    def render(self, messages: Sequence[Message], reply: bool = True, template: Mapping[str, Any] | None = None) -> str:
        """A chat in the model's own format, followed by the start of the assistant's turn if `reply`.

        `template` holds the template's variables, such as `tools` or `enable_thinking`.
        """
        return plain(self._template.render(messages, reply, template))

    def encode_chat(
        self, messages: Sequence[Message], reply: bool = True, template: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of `render`'s text, in which a control token that a message or a variable spells stays text."""
        return self._encode_prompt(self._template.render(messages, reply, template))

    def _encode_prompt(self, prompt: str) -> list[int]:
        return self._prompt_encoder.encode(prompt)

    @cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self.tokenizer)

    @cached_property
    def _prompt_encoder(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self._template.uses_as_mark)

    @cached_property
    def _template(self) -> ChatTemplate:
        from runtime_cpu.text.template import ChatTemplate  # raw text starts faster without Jinja

        if not self.chat_template:
            raise InputError("this model has no chat template")
        return ChatTemplate(self.chat_template, self.special_tokens)
