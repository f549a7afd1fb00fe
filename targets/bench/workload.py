"""What a benchmark feeds to a model, in which order, and the figures that follow from the times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime_cpu.errors import require
from runtime_cpu.ir.validation import MAX_CONTEXT
from targets.bench.records import Latency

MAX_REPEATS = 1000
MAX_DECODED_TOKENS = 10**6


class Feed(NamedTuple):
    """The positions that are fed at once."""

    start: int
    stop: int
    checked: bool = False
    """Whether the logits of its last position are compared with the reference."""


@dataclass(frozen=True)
class Workload:
    """With `depth` tokens already cached: a prompt at once, and, from the same depth, tokens one by one."""

    prompt: int = 128
    generate: int = 48
    depth: int = 0
    repeats: int = 5

    def __post_init__(self) -> None:
        for option, value, least, most in (
            ("--prompt", self.prompt, 1, MAX_CONTEXT),
            ("--generate", self.generate, 1, MAX_CONTEXT),
            ("--depth", self.depth, 0, MAX_CONTEXT),
            ("--repeats", self.repeats, 1, MAX_REPEATS),
        ):
            require(least <= value <= most, f"{option} must be {least} to {most}, not {value}")
        decoded = self.generate * self.repeats
        require(decoded <= MAX_DECODED_TOKENS, f"--generate times --repeats must be at most {MAX_DECODED_TOKENS}")

    @property
    def context(self) -> int:
        return self.depth + max(self.prompt, self.generate)

    def require_fit(self, context: int) -> None:
        need = f"--depth plus the longer of --prompt and --generate needs {self.context} tokens of context"
        require(self.context <= context, f"{need}, and the model has {context}")

    def feeds(self, warm_up: bool = True) -> list[Feed]:
        """The filling of the cache, then the rounds of prefill, then those of decoding. The last rounds are checked."""
        rounds = self.repeats + 1 if warm_up else self.repeats
        checked_rounds = [index == rounds - 1 for index in range(rounds)]
        positions = range(self.depth, self.depth + self.generate)
        filling = [Feed(0, self.depth)] if self.depth else []
        prefills = [Feed(self.depth, self.depth + self.prompt, checked) for checked in checked_rounds]
        steps = [Feed(position, position + 1, checked) for checked in checked_rounds for position in positions]
        return filling + prefills + steps

    def latency(self, seconds: Sequence[float]) -> Latency:
        """Medians over the repeats, from the time of each of `feeds()`."""
        timed = np.array(seconds[1:] if self.depth else seconds)
        rounds = self.repeats + 1
        prefills = timed[1:rounds]
        steps = timed[rounds:].reshape(rounds, self.generate)[1:]  # [repeats, generate]
        first_token = float(np.median(prefills))
        return Latency(
            first_token_seconds=first_token,
            prefill_tokens_per_second=self.prompt / first_token,
            decode_tokens_per_second=self.generate / float(np.median(steps.sum(axis=1))),
            token_seconds_median=float(np.median(steps)),
            token_seconds_p95=float(np.percentile(steps, 95)),
        )
