"""Choose the next token from logits."""

import math
import random
from collections import deque

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import require

_STRIPES = 32
_RECENT = 64


class Sampler:
    """At temperature 0, the likeliest token. Otherwise: the penalty off the logits of tokens drawn lately, the
    temperature, the `top_k` likeliest tokens (0 for all), then the fewest of those that reach `top_p`."""

    def __init__(self, temperature: float, top_k: int, top_p: float, repeat_penalty: float, seed: int | None) -> None:
        require(0 <= temperature < math.inf, f"the temperature must be 0 or more, not {temperature}")
        require(top_k >= 0, f"top-k must be 0 or more, not {top_k}")
        require(0 < top_p <= 1, f"top-p must be above 0 and at most 1, not {top_p}")
        require(0 <= repeat_penalty < math.inf, f"the repeat penalty must be 0 or more, not {repeat_penalty}")
        require(seed is None or seed >= 0, f"the seed must be 0 or more, not {seed}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._penalty, self._recent, self._counts = repeat_penalty, deque[int](), np.zeros(0, np.int8)
        self._random = random.Random(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        """This runs between tokens with cold caches, so it reads all the logits as seldom as it can."""
        if self._temperature == 0:
            token = int(logits.argmax())
            _require_finite(logits[token])
            return token
        ids = self._candidates(logits)
        scores = logits[ids].astype(np.float64)
        if self._penalty:
            if len(self._counts) != len(logits):
                self._counts = np.zeros(len(logits), np.int8)
            scores[self._counts[ids] > 0] -= self._penalty
        order = scores.argsort()[::-1][: self._top_k or None]
        scores = scores[order]
        _require_finite(scores[0] if len(scores) else math.nan)
        mass = np.exp((scores - scores[0]) / self._temperature).cumsum()
        kept = mass[mass.searchsorted(self._top_p * mass[-1])]
        token = int(ids[order[mass.searchsorted(self._random.random() * kept)]])
        if self._penalty:
            self._remember(token)
        return token

    def _remember(self, token: int) -> None:
        self._recent.append(token)
        self._counts[token] += 1
        if len(self._recent) > _RECENT:
            self._counts[self._recent.popleft()] -= 1

    def _candidates(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """A short list that holds the top k after any penalty. The n-th largest of some maxima bounds the top n."""
        columns, count = len(logits) // _STRIPES, self._top_k + len(self._recent)
        if not self._top_k or count > columns:
            return np.arange(len(logits))
        maxima = logits[: columns * _STRIPES].reshape(_STRIPES, columns).max(0)
        maxima.partition(-count)
        return (logits >= maxima[-count]).nonzero()[0]


def _require_finite(logit: float) -> None:
    require(math.isfinite(logit), "the model's logits are not finite, so its file is damaged or collapsed")
