"""Choose the next token from logits."""

import math
import operator
import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import require
from runtime_cpu.kernels.records import RECENT, SAMPLER, SAMPLER_BYTES, Status
from runtime_cpu.memory import address, pages
from runtime_cpu.native.library import kernels


class Sampler:
    """`runtime_cpu.kernels.ops.sampling` has the rule."""

    def __init__(self, temperature: float, top_k: int, top_p: float, repeat_penalty: float, seed: int | None) -> None:
        require(0 <= temperature < math.inf, f"the temperature must be 0 or more, not {temperature}")
        require(0 <= top_k < math.inf, f"top-k must be 0 or more, not {top_k}")
        require(0 < top_p <= 1, f"top-p must be above 0 and at most 1, not {top_p}")
        require(0 <= repeat_penalty < 1e30, f"the repeat penalty must be from 0 to below 1e30, not {repeat_penalty}")
        require(seed is None or seed >= 0, f"the seed must be 0 or more, not {seed}")
        self._random = random.Random(None if seed is None else operator.index(seed))
        self._sample = kernels().sample
        self._record = np.zeros(1, SAMPLER)
        self._fields = self._record[0]
        self._fields["temperature"] = temperature
        self._fields["top_k"] = min(top_k, 2**62)
        self._fields["top_p"] = top_p
        self._fields["repeat_penalty"] = repeat_penalty

    def __call__(self, logits: NDArray[np.float32], history: Sequence[int] = ()) -> int:
        """`logits` [vocab] follow the tokens in `history`, the last of which are penalized."""
        logits = np.ascontiguousarray(logits, np.float32)
        if len(logits) != self._fields["vocab"]:
            self._memory = pages(SAMPLER_BYTES * (len(logits) + RECENT)).view(np.int32)
            self._fields["memory"] = address(self._memory)
            self._fields["vocab"] = len(logits)
        recent = history[-RECENT:]
        self._memory[: len(recent)] = recent
        self._fields["drawn"] = len(recent)
        self._fields["uniform"] = self._random.random()
        status = self._sample(address(self._record), address(logits))
        require(status != Status.ARGUMENT, "a recent token is outside the vocabulary")
        require(status == Status.OK, "the model's logits are not finite, so its file is damaged or collapsed")
        return int(self._fields["token"])
