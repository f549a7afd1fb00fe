"""Score a model in the runtime that users run. As in llama-perplexity, only each window's second half counts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exporter.job.progress import track
from runtime_cpu.errors import require
from runtime_cpu.model import Model

Logits = Callable[[int], NDArray]
"""From a window's number to a model's logits at its scored positions."""

_LONGEST_MEAN_TOKEN = 64  # characters


@dataclass(frozen=True)
class Comparison:
    kl_divergence: float
    top1_agreement: float
    perplexity: float
    original_perplexity: float


def scored_positions(length: int) -> slice:
    """The positions whose predictions of the next token count."""
    return slice(length // 2, length - 1)


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def logits_of(model: Model, windows: Sequence[list[int]]) -> Logits:
    def logits(index: int) -> NDArray[np.float32]:
        scored = scored_positions(len(windows[index]))
        return model.logits(windows[index][: scored.stop], last=scored.stop - scored.start)

    return logits


def _surprise(predictions: NDArray[np.float32], window: list[int]) -> float:
    return -float(predictions[np.arange(len(predictions)), window[-len(predictions) :]].mean(dtype=np.float64))


def _exp_mean(surprises: Sequence[float]) -> float:
    mean = sum(surprises) / len(surprises)
    return math.exp(mean) if mean < 700 else math.inf


def text_windows(model: Model, text: str, context: int, count: int | None) -> list[list[int]]:
    """Consecutive windows. Where the model uses a BOS token, it replaces each window's first token."""
    require(context >= 4, f"--context must be at least 4, not {context}")
    require(count is None or count > 0, f"--windows must be positive, not {count}")
    needed = text[: count * context * _LONGEST_MEAN_TOKEN] if count else text
    ids, prefix = model.encode(needed), model.vocabulary.prefix
    require(len(ids) >= context, f"the text has {len(ids)} tokens, fewer than one window of {context} (--context)")
    starts = range(0, len(ids) - context + 1, context)[:count]
    return [prefix + ids[start + len(prefix) : start + context] for start in starts]


def perplexity(model: Model, windows: Sequence[list[int]]) -> float:
    logits = logits_of(model, windows)
    return _exp_mean([_surprise(log_softmax(logits(at)), windows[at]) for at in track(range(len(windows)), "Scoring")])


def compare(logits: Logits, windows: Sequence[list[int]], original_logits: Logits) -> Comparison:
    divergences, agreements, ours, theirs = [], [], [], []
    for index in track(range(len(windows)), "Scoring the written file"):
        predicted, wanted = log_softmax(logits(index)), log_softmax(original_logits(index))
        divergences.append((np.exp(wanted) * (wanted - predicted)).sum(1).mean())
        agreements.append((predicted.argmax(1) == wanted.argmax(1)).mean())
        ours.append(_surprise(predicted, windows[index]))
        theirs.append(_surprise(wanted, windows[index]))
    return Comparison(float(np.mean(divergences)), float(np.mean(agreements)), _exp_mean(ours), _exp_mean(theirs))
