"""Load what an export wrote, in the runtime that users will run, and score it against the original."""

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
from targets.registry import get_target
from targets.target import Target

type Figures = dict[str, Any]
"""Keys and values of the `--json` summary. Each target adds keys of its own."""

COLLAPSE = 30
"""A model whose perplexity is over this many times the original's has collapsed."""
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
        self._embedding = EmbeddingNet(decoder, torch.float32)
        self._features = final_features(self._embedding, windows, label)  # [windows, positions, hidden]

    def __call__(self, index: int) -> NDArray:
        """[scored positions, vocab], for window `index`."""
        scored = scored_positions(self._features.shape[1])
        features = here(self._features[index, scored])
        return array(self._embedding.logits(features))


class Scorer:
    """Compares outputs with the original on held-out windows of text, [windows, positions]."""

    def __init__(self, original: Decoder, held_out: Tensor) -> None:
        self.original = original
        self._held_out = held_out
        self._original_by_length: dict[int, Predictions] = {}

    def figures(self, path: Path, bundle: Bundle, target: Target) -> Figures:
        """The size and quality of what `target` wrote at `path`, and its speed if it runs on this machine."""
        if target.has_runtime():
            return self._in_runtime(path)
        return self._in_pytorch(path, bundle, target)

    def _in_runtime(self, path: Path) -> Figures:
        model = runtime_cpu.load(path)
        held_out = self._held_out[:, : model.engine.context]
        windows = held_out.tolist()
        comparison = compare(logits_of(model, windows), windows, self._original_predictions(held_out))
        prompt = sample_prompts(model)[0]
        return {
            **inspect(path),
            **asdict(comparison),
            "scored_in": model.engine.name,
            **measure_afresh(path),
            "sample_prompt": prompt,
            "sample_reply": greedy_reply(model, prompt),
        }

    def _in_pytorch(self, path: Path, bundle: Bundle, target: Target) -> Figures:
        """Nothing here can read the output, so this scores the model that it was written from."""
        original = self._original_predictions(self._held_out)
        compressed = Predictions(bundle.decoder, self._held_out, "Scoring the result")
        comparison = compare(compressed, self._held_out.tolist(), original)
        file_bytes = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        return {
            **target.predict(bundle),
            "file_bytes": file_bytes,
            "bits_per_weight": 8 * file_bytes / bundle.original_parameters,
            **asdict(comparison),
            "scored_in": "PyTorch",
        }

    def _original_predictions(self, windows: Tensor) -> Predictions:
        length = windows.shape[1]
        if length not in self._original_by_length:
            self._original_by_length[length] = Predictions(self.original, windows, "Scoring the original")
        return self._original_by_length[length]


def sample_prompts(model: Model) -> tuple[str, ...]:
    return _QUESTIONS if model.vocabulary.chat_template else _OPENINGS


def greedy_reply(model: Model, prompt: str) -> str:
    try:
        return "".join(model.reply(prompt, max_new_tokens=64, temperature=0))
    except InputError as error:
        return f"(none: {error})"


def failure(figures: Figures, options: Options) -> str | None:
    """Why the model misses its gate and what to change, or None if it passes."""
    problem = _missed_gate(figures, options.max_kl)
    if problem is None:
        return None
    remedies = _remedies(options)
    return f"{problem}. Try {', or '.join(remedies)}" if remedies else problem


def _missed_gate(figures: Figures, max_kl: float | None) -> str | None:
    divergence = figures["kl_divergence"]
    if max_kl is not None:
        if divergence <= max_kl or max_kl == math.inf:
            return None
        return f"the KL divergence is {divergence:.3g}, over --max-kl {max_kl}"
    ratio = figures["perplexity"] / figures["original_perplexity"]
    if math.isfinite(divergence) and ratio <= COLLAPSE:
        return None
    return f"the model collapsed: its perplexity is {ratio:.3g} times the original's (--max-kl inf accepts it)"


def _remedies(options: Options) -> list[str]:
    """The changes of options that would lose less, among those that the targets accept."""
    capabilities = [get_target(name).capabilities for name in options.targets]
    can_factor = all(each.factors for each in capabilities)
    quantizes = any(each.quantizes for each in capabilities)
    has_budget = options.planned and quantizes
    has_ratio = can_factor and options.by_ratio and options.removed > 0
    helps = {
        "a larger --size": has_budget,
        "more --bits": quantizes and not has_budget and options.bits != 16,
        "a lower --ratio": has_ratio,
        "--size in their place": has_ratio and quantizes,
        "a lower --kv-ratio": can_factor and options.cache_removed > 0,
        "more --effort": options.effort != "max",
    }
    return [remedy for remedy, applies in helps.items() if applies]
