"""Load what an export wrote, in the runtime that users will run, and judge it against the original."""

import math
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import runtime_cpu
from exporter.devices import array, here
from exporter.ends import EndsNet, final_features
from exporter.options import Options
from exporter.quality import compare, scored_positions
from runtime_cpu.description import Decoder
from runtime_cpu.errors import InputError
from runtime_cpu.loading import inspect
from runtime_cpu.model import Model
from targets.fresh_run import measure_afresh

COLLAPSE = 30
_QUESTION, _OPENING = "What is the capital of France, and what is it known for?", "The capital of France is"


class Judge:
    def __init__(self, original: Decoder, held_out: Tensor) -> None:
        self._original, self._held_out = original, held_out

    @cached_property
    def _reference(self) -> tuple[EndsNet, Tensor]:
        ends = EndsNet(self._original, torch.float32)
        return ends, final_features(ends, self._held_out, "Scoring the original")

    def _original_logits(self, index: int) -> NDArray:
        ends, features = self._reference
        return array(ends.logits(here(features[index, scored_positions(features.shape[1])])))

    def figures(self, path: Path) -> dict[str, Any]:
        self._original_logits(0)  # before another progress bar starts
        model = runtime_cpu.load(path)
        comparison = compare(model, self._held_out.tolist(), self._original_logits)
        return {**inspect(path), **asdict(comparison), **measure_afresh(path), **_sample(model)}


def _sample(model: Model) -> dict[str, str]:
    prompt = _QUESTION if model.vocabulary.chat_template else _OPENING
    try:
        reply = "".join(model.reply(prompt, max_new_tokens=64, temperature=0))
    except InputError as error:
        reply = f"(none: {error})"
    return {"sample_prompt": prompt, "sample_reply": reply}


def failure(figures: dict[str, Any], options: Options) -> str | None:
    """Why the model misses its gate and what to change, or None if it passes."""
    divergence, ratio = figures["kl_divergence"], figures["perplexity"] / figures["original_perplexity"]
    if options.max_kl is None:
        if math.isfinite(divergence) and ratio <= COLLAPSE:
            return None
        problem = f"the model collapsed: its perplexity is {ratio:.3g} times the original's (--max-kl inf accepts it)"
    elif divergence <= options.max_kl or options.max_kl == math.inf:
        return None
    else:
        problem = f"the KL divergence is {divergence:.3g}, over --max-kl {options.max_kl}"
    changes = ["a larger --size"] if options.planned else ["more --bits", "a lower --ratio", "--size in their place"]
    changes += ["a lower --kv-ratio"] * (options.cache_removed > 0) + ["more --effort"] * (options.effort != "max")
    return f"{problem}. Try {', or '.join(changes)}"
