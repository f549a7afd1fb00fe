"""Choose the next token from logits."""

import math
import random

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import require
from runtime_cpu.kernels.records import RECENT, SAMPLER, SAMPLER_BYTES
from runtime_cpu.native.library import kernels
from runtime_cpu.native.threads import address, pages


class Sampler:
    """`runtime_cpu.kernels.ops.sampling` has the rule."""

    def __init__(self, temperature: float, top_k: int, top_p: float, repeat_penalty: float, seed: int | None) -> None:
        require(0 <= temperature < math.inf, f"the temperature must be 0 or more, not {temperature}")
        require(top_k >= 0, f"top-k must be 0 or more, not {top_k}")
        require(0 < top_p <= 1, f"top-p must be above 0 and at most 1, not {top_p}")
        require(0 <= repeat_penalty < 1e30, f"the repeat penalty must be 0 or more, not {repeat_penalty}")
        require(seed is None or seed >= 0, f"the seed must be 0 or more, not {seed}")
        self._record = np.zeros(1, SAMPLER)
        self._fields, self._address, self._sample = self._record[0], address(self._record), kernels().sample
        self._fields["temperature"], self._fields["top_k"] = temperature, min(top_k, 2**62)
        self._fields["top_p"], self._fields["repeat_penalty"] = top_p, repeat_penalty
        self._random, self._vocab = random.Random(seed), 0

    def __call__(self, logits: NDArray[np.float32]) -> int:
        logits = np.ascontiguousarray(logits, np.float32)
        if len(logits) != self._vocab:
            self._vocab, self._memory = len(logits), pages(SAMPLER_BYTES * (len(logits) + RECENT))
            self._fields["vocab"], self._fields["memory"], self._fields["drawn"] = len(logits), address(self._memory), 0
        self._fields["uniform"] = self._random.random()
        failed = self._sample(self._address, address(logits))
        require(not failed, "the model's logits are not finite, so its file is damaged or collapsed")
        return int(self._fields["token"])
