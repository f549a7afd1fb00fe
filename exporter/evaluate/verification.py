"""Load what an export wrote, in the runtime that users will run, and judge it against the original."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import runtime_cpu
from exporter.evaluate.quality import compare, logits_of, scored_positions
from exporter.job.devices import array, here
from exporter.job.options import Options
from exporter.nn.embedding import EmbeddingNet, final_features
from runtime_cpu.errors import InputError
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.loading import inspect
from runtime_cpu.model import Model
from targets.bench.fresh_run import measure_afresh
from targets.target import Target

COLLAPSE = 30
_QUESTIONS = (
    "What is the capital of France, and what is it known for?",
    "How do I boil an egg?",
    "Write a Python function that adds two numbers.",
    "Write two sentences about the sea.",
)
_OPENINGS = ("The capital of France is", "To boil an egg,", "def add(a, b):", "The sea")


class Predictions:
    """A decoder's logits at the scored positions of each window, in float32 PyTorch."""

    def __init__(self, decoder: Decoder, windows: Tensor, label: str) -> None:
        self._ends = EmbeddingNet(decoder, torch.float32)
        self._features = final_features(self._ends, windows, label)

    def __call__(self, index: int) -> NDArray:
        return array(self._ends.logits(here(self._features[index, scored_positions(self._features.shape[1])])))


class Scorer:
    def __init__(self, original: Decoder, held_out: Tensor) -> None:
        self.original, self._held_out, self._wanted = original, held_out, dict[int, Predictions]()

    def figures(self, path: Path, bundle: Bundle, target: Target) -> dict[str, Any]:
        model = runtime_cpu.load(path) if target.has_runtime() else None
        held_out = self._held_out[:, : model.engine.context if model else None]
        windows, length = held_out.tolist(), held_out.shape[1]
        if length not in self._wanted:
            self._wanted[length] = Predictions(self.original, held_out, "Scoring the original")
        wanted = self._wanted[length]
        if model is None:
            ours = Predictions(bundle.decoder, held_out, "Scoring the result")
            return {**inspect(path), **asdict(compare(ours, windows, wanted)), "scored_in": "PyTorch"}
        comparison = compare(logits_of(model, windows), windows, wanted)
        sample = {"sample_prompt": (prompt := sample_prompts(model)[0]), "sample_reply": greedy_reply(model, prompt)}
        return {**inspect(path), **asdict(comparison), "scored_in": model.engine.name, **measure_afresh(path), **sample}


def sample_prompts(model: Model) -> tuple[str, ...]:
    return _QUESTIONS if model.vocabulary.chat_template else _OPENINGS


def greedy_reply(model: Model, prompt: str) -> str:
    try:
        return "".join(model.reply(prompt, max_new_tokens=64, temperature=0))
    except InputError as error:
        return f"(none: {error})"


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
    stock = "llama.cpp" in options.targets
    factored = not (options.planned or stock)
    changes = {
        "a larger --size": options.planned,
        "more --bits": not options.planned,
        "a lower --ratio": factored,
        "--size in their place": factored,
        "a lower --kv-ratio": options.cache_removed > 0 and not stock,
        "more --effort": options.effort != "max",
    }
    return f"{problem}. Try {', or '.join(change for change, helps in changes.items() if helps)}"
