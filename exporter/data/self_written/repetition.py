"""Find text that repeats itself, or repeats an earlier document."""

from collections.abc import Sequence

import numpy as np

LOOP_TOKENS = 40
_LOOP_NGRAM = 4
_LOOP_NOVELTY = 0.15  # above zero, since a loop may count its rounds
_SHINGLE = 8
_DUPLICATE_SHARE = 0.6
_SLOTS_PER_TOKEN = 8


def _ngrams(ids: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(ids[start:] for start in range(size)), strict=False))


def ends_in_loop(ids: Sequence[int]) -> bool:
    """Whether the last LOOP_TOKENS bring almost no new n-grams."""
    ngrams = _ngrams(ids, _LOOP_NGRAM)
    if len(ngrams) <= LOOP_TOKENS:
        return False
    new = set(ngrams[-LOOP_TOKENS:]).difference(ngrams[:-LOOP_TOKENS])
    return len(new) <= _LOOP_NOVELTY * LOOP_TOKENS


class DuplicateFilter:
    """A Bloom filter, with one hash, of the n-grams in about `tokens` tokens of documents."""

    def __init__(self, tokens: int) -> None:
        self._seen = np.zeros(_SLOTS_PER_TOKEN * tokens + 1, bool)

    def admit(self, ids: Sequence[int]) -> bool:
        """Remember the document, unless most of its n-grams have been seen. Returns whether it was new."""
        slots = [hash(shingle) % len(self._seen) for shingle in _ngrams(ids, _SHINGLE)]
        if self._seen[slots].sum() > _DUPLICATE_SHARE * len(slots):
            return False
        self._seen[slots] = True
        return True
