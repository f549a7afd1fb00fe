"""Choose the next token from logits."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import require

_STRIPES = 64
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
        self._penalty, self._recent = repeat_penalty, deque[int](maxlen=_RECENT)
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        require(math.isfinite(logits[best]), "the model's logits are not finite, so its file is damaged or collapsed")
        if self._temperature == 0:
            return best
        logits = logits.copy()
        logits[list(self._recent)] -= self._penalty
        ids = self._candidates(logits)
        ids = ids[np.argsort(-logits[ids], kind="stable")[: self._top_k or None]]
        mass = np.exp((logits[ids] - logits[ids[0]]).astype(np.float64) / self._temperature).cumsum()
        kept = mass[mass.searchsorted(self._top_p * mass[-1])]
        self._recent.append(int(ids[mass.searchsorted(self._random.random() * kept)]))
        return self._recent[-1]

    def _candidates(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """A short list that holds the top k: the k-th largest of some maxima is a lower bound for them."""
        columns = len(logits) // _STRIPES
        if not 0 < self._top_k <= columns:
            return np.arange(len(logits))
        maxima = logits[: columns * _STRIPES].reshape(_STRIPES, columns).max(0)
        return np.flatnonzero(logits >= np.partition(maxima, -self._top_k)[-self._top_k])
