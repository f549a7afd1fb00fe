"""A tokenizer.json: text to ids, and the bytes of each id."""

import re

from tokenizers import Encoding, Tokenizer

from runtime_cpu.errors import InputError

BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# Byte-level tokenizers spell a visible byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}


def load_tokenizer(tokenizer_json: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the tokenizer cannot be read: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def to_utf8(text: str) -> bytes:
    if not isinstance(text, str):
        raise InputError(f"expected text, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeError as error:
        raise InputError("the text is not valid Unicode") from error


def tokenize(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    to_utf8(text)  # the library's own error names no cause
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


class TokenBytes:
    """The bytes that a token adds to a text. Special tokens, and ids that the tokenizer lacks, add none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        decoder = tokenizer.decoder.__getstate__().decode() if tokenizer.decoder else ""  # its JSON
        self._has_byte_tokens = "ByteFallback" in decoder
        self._is_byte_level = "ByteLevel" in decoder

    def __call__(self, index: int) -> bytes:
        token = self._tokenizer.id_to_token(index)
        if token is None:
            return b""
        byte = BYTE_TOKEN.fullmatch(token)
        if byte and self._has_byte_tokens:
            return bytes.fromhex(byte[1])
        if index in self._special:
            return b""
        if self._is_byte_level and all(char in _BYTE_OF for char in token):
            return bytes(_BYTE_OF[char] for char in token)
        # Decoded after another token, since a decoder may strip the first one's space.
        alone = self._tokenizer.decode([index])
        return self._tokenizer.decode([index, index]).removeprefix(alone).encode()
