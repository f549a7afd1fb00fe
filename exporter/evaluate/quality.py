"""Score a model in the runtime that users run. As in llama-perplexity, only each window's second half counts."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from exporter.data.passages import read_passages
from exporter.data.streams import CHUNK
from exporter.data.summary import Summary, Tally
from exporter.data.tokens import encode_continuously, encode_long_text
from exporter.job.options import Location
from exporter.job.progress import track
from runtime_cpu.errors import require
from runtime_cpu.model import Model

type Windows = Sequence[list[int]] | NDArray[np.int32]
"""Token ids [windows, length]."""

type Logits = Callable[[int], NDArray]
"""From a window's number to a model's logits at its scored positions."""

_LARGEST_EXPONENT = 700  # exp overflows a little above this


@dataclass(frozen=True)
class Comparison:
    kl_divergence: float
    top1_agreement: float
    perplexity: float
    original_perplexity: float


def read_windows(model: Model, source: Location, context: int, count: int | None) -> tuple[NDArray[np.int32], Summary]:
    """The first `count` windows of a file, a folder or a hub dataset, or all of them."""
    tally = Tally(str(source))
    prefix = model.vocabulary.prefix
    runs = encode_continuously(read_passages(source, tally), model.vocabulary, tally)
    first = next(runs, [])
    template_wrote_prefix = tally.chats and first[: len(prefix)] == prefix
    ids = _first_ids(chain([] if template_wrote_prefix else [prefix], [first], runs), context, count)
    tally.check()
    windows = _cut(ids, prefix, context)
    return windows, tally.report(windows.size)


def text_windows(model: Model, text: str, context: int, count: int | None) -> list[list[int]]:
    """The same for text that is at hand."""
    prefix = model.vocabulary.prefix
    pieces = (text[start : start + CHUNK] for start in range(0, len(text), CHUNK))
    ids = _first_ids(chain([prefix], encode_long_text(pieces, model.vocabulary)), context, count)
    return _cut(ids, prefix, context).tolist()


def _first_ids(runs: Iterable[list[int]], context: int, count: int | None) -> NDArray[np.int32]:
    require(context >= 4, f"--context must be at least 4, not {context}")
    require(count is None or count > 0, f"--windows must be positive, not {count}")
    wanted = None if count is None else min(count * context, sys.maxsize)
    return np.fromiter(islice(chain.from_iterable(runs), wanted), np.int32)


def _cut(ids: NDArray[np.int32], prefix: list[int], context: int) -> NDArray[np.int32]:
    """Consecutive windows. Where the model uses a BOS token, it replaces each window's first token."""
    require(len(ids) >= context, f"the text has {len(ids)} tokens, fewer than one window of {context} (--context)")
    windows = ids[: len(ids) // context * context].reshape(-1, context)
    windows[:, : len(prefix)] = prefix
    return windows


def scored_positions(length: int) -> slice:
    """The positions whose predictions of the next token count."""
    return slice(length // 2, length - 1)


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def logits_of(model: Model, windows: Windows) -> Logits:
    def logits(index: int) -> NDArray[np.float32]:
        window = [int(token) for token in windows[index]]
        scored = scored_positions(len(window))
        return model.logits(window[: scored.stop], last=scored.stop - scored.start)

    return logits


def perplexity(model: Model, windows: Windows) -> float:
    """exp of the mean of -log p(next token) over the scored positions."""
    logits = logits_of(model, windows)
    losses = []
    for index in track(range(len(windows)), "Scoring"):
        losses.append(_cross_entropy(log_softmax(logits(index)), windows[index]))
    return _perplexity(losses)


def compare(logits: Logits, windows: Windows, original_logits: Logits) -> Comparison:
    """The divergence is KL(original ‖ model) = Σ p (log p - log q), as a mean over the scored positions."""
    divergences = []
    agreements = []
    losses = []
    original_losses = []
    for index in track(range(len(windows)), "Scoring the written file"):
        log_q = log_softmax(logits(index))
        log_p = log_softmax(original_logits(index))
        divergences.append((np.exp(log_p) * (log_p - log_q)).sum(1).mean())
        agreements.append((log_q.argmax(1) == log_p.argmax(1)).mean())
        losses.append(_cross_entropy(log_q, windows[index]))
        original_losses.append(_cross_entropy(log_p, windows[index]))
    return Comparison(
        kl_divergence=float(np.mean(divergences)),
        top1_agreement=float(np.mean(agreements)),
        perplexity=_perplexity(losses),
        original_perplexity=_perplexity(original_losses),
    )


def _cross_entropy(log_probabilities: NDArray[np.float32], window: list[int] | NDArray[np.int32]) -> float:
    """Of predictions [scored, vocab] of a window's last tokens."""
    scored = len(log_probabilities)
    return -float(log_probabilities[np.arange(scored), window[-scored:]].mean(dtype=np.float64))


def _perplexity(losses: Sequence[float]) -> float:
    loss = fmean(losses)
    return math.exp(loss) if loss < _LARGEST_EXPONENT else math.inf
