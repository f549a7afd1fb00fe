"""svdllm eval"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import runtime_cpu
from exporter.cli.shared import File, Json, Rows, Threads, show
from runtime_cpu.errors import require

if TYPE_CHECKING:
    from exporter.evaluate.quality import Logits
    from runtime_cpu.model import Model


def command(
    file: File,
    text: Annotated[Path | None, Option(help="A UTF-8 text file to score.", show_default=False)] = None,
    reference: Annotated[str | None, Option(help="The original, or another export, to compare with on it.")] = None,
    tasks: Annotated[list[str] | None, Option(help="lm-eval task names or YAML files, with commas between.")] = None,
    limit: Annotated[int | None, Option(help="Only the first N examples of each task.")] = None,
    context: Annotated[int, Option(help="Tokens in a window. The second half of each is scored.")] = 512,
    windows: Annotated[int | None, Option(help="Score only the first N windows.")] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity as llama-perplexity does, compare with a reference, or run lm-eval tasks."""
    require(text or tasks, "give --text, --tasks, or both")
    require(text or not reference, "--reference needs --text")
    require(limit is None or (tasks and limit > 0), "--limit must be positive, and goes with --tasks")
    from exporter.evaluate.quality import compare, logits_of, perplexity, text_windows
    from exporter.job.reading import read_text

    figures: dict[str, Any] = {}
    if text:
        model = runtime_cpu.load(file, threads, context)
        cut = text_windows(model, read_text(text), context, windows)
        if reference:
            figures = asdict(compare(logits_of(model, cut), cut, _reference_logits(reference, model, cut)))
        figures = (figures or {"perplexity": perplexity(model, cut)}) | {"windows": len(cut), "context": context}
    if tasks:
        from exporter.evaluate.tasks import run_tasks

        names = [name.strip() for given in tasks for name in given.split(",") if name.strip()]
        figures["tasks"] = run_tasks(runtime_cpu.load(file, threads), names, limit)
    show(figures, as_json, _rows(figures))


def _reference_logits(reference: str, model: Model, windows: list[list[int]]) -> Logits:
    from exporter.evaluate.quality import logits_of
    from runtime_cpu.loading import is_export

    def check(size: int, vocabulary: Any) -> None:
        sample = model.decode(windows[0])
        same = size == model.engine.vocab and vocabulary.encode(sample) == model.encode(sample)
        require(same, f"{reference} has another vocabulary, so its predictions cannot be compared")

    if is_export(Path(reference)):
        other = runtime_cpu.load(reference, model.engine.threads, model.engine.context)
        check(other.engine.vocab, other.vocabulary)
        return logits_of(other, windows)
    import torch

    from exporter.evaluate.verification import Predictions
    from exporter.models.source import open_source

    source = open_source(reference)
    check(source.config.vocab, source.vocabulary)
    require(len(windows[0]) <= source.config.max_positions, f"--context is longer than {reference} allows")
    return Predictions(source.read(), torch.tensor(windows), "Running the reference")


def _rows(figures: dict[str, Any]) -> Rows:
    if "perplexity" in figures:
        yield (
            "Perplexity",
            f"{figures['perplexity']:.3f} over {figures['windows']} windows of {figures['context']} tokens",
        )
    if "kl_divergence" in figures:
        yield "Reference", f"{figures['original_perplexity']:.3f}"
        yield "KL divergence", f"{figures['kl_divergence']:.4f}"
        yield "Same top token", f"{figures['top1_agreement']:.1%}"
    for task, scores in figures.get("tasks", {}).items():
        yield "Task", f"{task}: " + ", ".join(f"{key} {value:.4f}" for key, value in scores.items())
