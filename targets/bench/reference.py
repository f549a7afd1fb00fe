"""The text that a benchmark feeds, and the logits that it should get."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.backends.engine import Engine
from targets.bench.workload import Feed, Workload

STOCK_TOLERANCE = 0.2  # ONNX Runtime's two paths agree to about 0.04, and gibberish scores above 1
KERNEL_TOLERANCE = 0.03  # ours agree exactly
SAMPLED_LOGITS = 2048
"""At most this many of a position's logits are compared, so that checking adds little to the peak of RAM."""

_ONE_POSITION_ALLOWANCE = 2.5  # a single position's error varies more than the mean over many
_BATCH = 16
_UNREPEATED_TOKENS = 64
_FILLER_TOKENS = 128


def logit_error(logits: NDArray, reference: NDArray) -> float:
    """The RMS difference over the reference's standard deviation."""
    return float(np.sqrt(np.mean(np.square(logits - reference))) / reference.std())


def logit_stride(vocab: int) -> int:
    return -(-vocab // SAMPLED_LOGITS)


def sampled(logits: NDArray) -> NDArray:
    """[..., vocab] → [..., at most SAMPLED_LOGITS]"""
    return logits[..., :: logit_stride(logits.shape[-1])].copy()


def likely_text(engine: Engine, count: int, prefix: Sequence[int] = ()) -> tuple[list[int], NDArray]:
    """Tokens that the model finds likeliest but has not just used, and the sampled logits after each, one by one.

    Runtimes are compared on these. After random tokens, a 2-bit model can blow one rounding up into other logits.
    """
    if prefix:
        engine.feed(prefix, 0, 1)
    ids = [engine.vocab // 64]  # past the special tokens, among the common ones
    rows = []
    for position in range(len(prefix), len(prefix) + count):
        logits = engine.feed(ids[-1:], position, 1)[0]
        rows.append(sampled(logits))
        logits[ids[-_UNREPEATED_TOKENS:]] = -np.inf
        ids.append(int(logits.argmax()))
    return ids[:count], np.stack(rows)


@dataclass(frozen=True)
class Agreement:
    error: float
    """The logit error over all positions together."""
    worst_error: float
    """That of the worst position, which a mean over hundreds would hide."""

    @classmethod
    def of(cls, logits: NDArray, reference: NDArray) -> Agreement:
        errors = [logit_error(row, wanted) for row, wanted in zip(logits, reference, strict=True)]
        return cls(logit_error(logits, reference), max(errors))

    def is_within(self, tolerance: float) -> bool:
        return self.error <= tolerance and self.worst_error <= _ONE_POSITION_ALLOWANCE * tolerance


@dataclass(frozen=True)
class Reference:
    """A text that fills a workload's context, run from an empty cache in small batches: a path that is never timed."""

    ids: list[int]
    depth: int
    logits: NDArray
    """Sampled, for each position from `depth` on."""
    decoded: Agreement
    """How decoding those positions one by one agreed with them."""

    @classmethod
    def compute(cls, engine: Engine, workload: Workload, long_threshold: int = 0) -> Reference:
        depth = workload.depth
        filler: list[int] = []
        if depth:  # a short text over and over, since decoding a deep cache's worth would take minutes
            passage, _ = likely_text(engine, min(depth, _FILLER_TOKENS))
            filler = list(islice(cycle(passage), depth))
        text, decoded = likely_text(engine, workload.context - depth, filler)
        ids = filler + text
        # A batch that crossed LongRoPE's threshold would give its earlier positions the later ones' frequencies.
        edges = {*range(0, len(ids), _BATCH), min(long_threshold, len(ids)), len(ids)}
        rows = []
        for start, stop in pairwise(sorted(edges)):
            keep = stop - max(start, depth)
            logits = engine.feed(ids[start:stop], start, max(keep, 1))
            if keep > 0:
                rows.append(sampled(logits))
        batched = np.concatenate(rows)
        return cls(ids, depth, batched, Agreement.of(decoded, batched))

    def wanted(self, feeds: Sequence[Feed]) -> NDArray:
        """The sampled logits after each checked feed."""
        return self.logits[[feed.stop - 1 - self.depth for feed in feeds if feed.checked]]
