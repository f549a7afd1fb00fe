"""Tokens to text while they are generated."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence


def stream_text(
    ids: Iterable[int],
    after: Sequence[int],
    token_bytes: Callable[[int], bytes],
    decode: Callable[[Sequence[int]], str],
) -> Iterator[str]:
    """Text as soon as it is whole characters, with U+FFFD for bytes that are not UTF-8.

    `after` is what the ids continue. At the start of a text, `decode` says whether a leading space is dropped.
    """

    def pieces(is_start: bool) -> Iterator[bytes]:
        for token in ids:
            piece = token_bytes(token)
            if is_start and piece:
                is_start = False
                if piece.startswith(b" ") and not decode([token]).startswith(piece.decode(errors="replace")):
                    piece = piece[1:]
            yield piece

    is_start = not any(token_bytes(token) for token in after)
    return codecs.iterdecode(pieces(is_start), "utf-8", "replace")
