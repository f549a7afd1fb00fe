"""What `Model` needs of a runtime, and our own runtime."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.cache import Cache
from runtime_cpu.description import Decoder
from runtime_cpu.forward import Forward
from runtime_cpu.native import kernels
from runtime_cpu.team import Team

BATCH = 192


class Engine(Protocol):
    name: str
    threads: int
    vocab: int
    context: int
    kv_bytes_per_token: int

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        """Cache `ids` from `position` on, forgetting what was there, and return the logits of the last `keep`.

        The caller has checked that the ids are in range and fit the context.
        """


class KernelEngine:
    """Runs a validated decoder on the vector kernels."""

    def __init__(self, decoder: Decoder, threads: int, context: int, isa: str | None = None) -> None:
        compiled = kernels(isa)
        self.name = f"runtime_cpu ({compiled.isa})"
        self.threads, self.vocab, self.context = threads, decoder.config.vocab, context
        self._decoder, self.cache = decoder, Cache(decoder, context)
        self.kv_bytes_per_token = self.cache.bytes_per_token
        self._single = single = Forward(decoder, self.cache, 1, threads)
        self._token_step = np.concatenate([single.body, single.head])
        self._team = Team(compiled, threads, single.program.work_bytes, single.program.private_bytes)

    @cached_property
    def _batch(self) -> Forward:
        return Forward(self._decoder, self.cache, BATCH, self.threads)

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        single, team = self._single, self._team
        if len(ids) == 1:
            single.ids[0] = ids[0]
            team.run(self._token_step, 1, position)
            return single.logits.copy()
        batch, logits = self._batch, np.empty((keep, self.vocab), np.float32)
        for start in range(0, len(ids), BATCH):
            stop = min(start + BATCH, len(ids))
            batch.ids[: stop - start] = ids[start:stop]
            team.run(batch.body, stop - start, position + start)
            first = max(start, len(ids) - keep)
            if (count := stop - first) > 0:
                batch.hidden[:count] = batch.hidden[first - start : stop - start]
                team.run(batch.head, count)
                logits[first - len(ids) + keep :][:count] = batch.logits[:count]
        return logits
