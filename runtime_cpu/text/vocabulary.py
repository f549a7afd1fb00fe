"""Text to token ids and back: the tokenizer, the chat template and the ids that end a turn."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from runtime_cpu.errors import InputError, require

Message = Mapping[str, Any]
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# Byte-level tokenizers spell a visible byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str = field(repr=False)
    stop_ids: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """What the template means by `bos_token` and the like."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_str(self.tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the tokenizer cannot be read: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def compressed_tokenizer(self) -> bytes:
        return zlib.compress(self.tokenizer_json.encode(), 9)

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes that each token adds to a text, for runtimes with no tokenizer. Special tokens add none."""
        if not self.tokenizer_json:
            return []
        tokenizer, decoding = self.tokenizer, json.dumps(json.loads(self.tokenizer_json)["decoder"])
        added, ids = tokenizer.get_added_tokens_decoder(), tokenizer.get_vocab()
        pieces = [b""] * (max(ids.values()) + 1)
        for token, index in ids.items():
            if "ByteFallback" in decoding and (byte := BYTE_TOKEN.fullmatch(token)):
                pieces[index] = bytes.fromhex(byte[1])
            elif index in added and added[index].special:
                continue
            elif "ByteLevel" in decoding and all(char in _BYTE_OF for char in token):
                pieces[index] = bytes(_BYTE_OF[char] for char in token)
            else:  # after another token, since a decoder may strip the first one's space
                pieces[index] = tokenizer.decode([index] * 2).removeprefix(tokenizer.decode([index])).encode()
        return pieces

    @cached_property
    def prefix(self) -> list[int]:
        """The ids that the tokenizer puts before any text: a BOS token, or none."""
        encoding = self.tokenizer.encode("a")
        return encoding.ids[: encoding.sequence_ids.index(0)] if 0 in encoding.sequence_ids else []

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except TypeError as error:
            raise InputError("the text is not valid Unicode") from error

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Text as soon as it is whole characters. `after` is the context, which decides on a leading space."""
        stream = DecodeStream(list(after[-4:]), skip_special_tokens=True)
        return (piece for token in ids if (piece := stream.step(self.tokenizer, token)))

    def render(self, messages: Sequence[Message], reply: bool = True, template: Mapping[str, Any] | None = None) -> str:
        """A chat in the model's own format, followed by the start of the assistant's turn if `reply`."""
        require(self.chat_template, "this model has no chat template")
        try:
            variables = {**self.special_tokens, "add_generation_prompt": reply, **(template or {})}
            return self._template.render(messages=messages, **variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template failed: {error}") from error

    def encode_chat(
        self, messages: Sequence[Message], reply: bool = True, template: Mapping[str, Any] | None = None
    ) -> list[int]:
        text = self.render(messages, reply, template)
        return self.encode(text, add_special_tokens=False)  # the template writes its own BOS

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def raise_exception(message: str) -> NoReturn:
            raise InputError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
        # `generation` tags only mark the assistant's text for training.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", self.chat_template or "")
        return sandbox.from_string(source)
