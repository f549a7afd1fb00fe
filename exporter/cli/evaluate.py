"""svdllm eval"""

from dataclasses import asdict
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import runtime_cpu
from exporter.cli.shared import File, Json, Rows, Threads, show
from runtime_cpu.errors import require

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from exporter.evaluate.quality import Logits
    from runtime_cpu.model import Model
    from runtime_cpu.text.vocabulary import Vocabulary

_REFERENCE_TOKENS = 1 << 15  # run through the original at once, which bounds the RAM for its activations


def command(
    file: File,
    text: Annotated[
        str | None, Option(help="Text to score: a text or data file, a folder or a hub dataset.", show_default=False)
    ] = None,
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
    task_names = [name.strip() for given in tasks or [] for name in given.split(",") if name.strip()]
    require(task_names or not tasks, "--tasks names no task")

    figures: dict[str, Any] = {}
    if text:
        figures |= _score_text(runtime_cpu.load(file, threads, context), text, reference, context, windows)
    if task_names:
        from exporter.evaluate.tasks import run_tasks

        figures["tasks"] = run_tasks(runtime_cpu.load(file, threads), task_names, limit)
    show(figures, as_json, _rows(figures))


def _score_text(model: Model, text: str, reference: str | None, context: int, count: int | None) -> dict[str, Any]:
    from exporter.evaluate.quality import compare, logits_of, perplexity, read_windows

    windows, summary = read_windows(model, text, context, count)
    if reference:
        reference_logits = _reference_logits(reference, model, windows)
        scores = asdict(compare(logits_of(model, windows), windows, reference_logits))
    else:
        scores = {"perplexity": perplexity(model, windows)}
    return {**scores, "windows": len(windows), "context": context, "data": summary}


def _reference_logits(reference: str, model: Model, windows: NDArray) -> Logits:
    from exporter.evaluate.quality import logits_of
    from runtime_cpu.io.files import user_path
    from runtime_cpu.loading import is_export

    def check_vocabulary(size: int, vocabulary: Vocabulary) -> None:
        sample = model.decode(windows[0].tolist())
        same = size == model.engine.vocab and vocabulary.encode(sample) == model.encode(sample)
        require(same, f"{reference} has another vocabulary, so its predictions cannot be compared")

    if is_export(user_path(reference)):
        other = runtime_cpu.load(reference, model.engine.threads, model.engine.context)
        check_vocabulary(other.engine.vocab, other.vocabulary)
        return logits_of(other, windows)

    import torch

    from exporter.evaluate.verification import Predictions
    from exporter.models.source import open_source

    context = windows.shape[1]
    source = open_source(reference)
    check_vocabulary(source.config.vocab, source.vocabulary)
    require(context <= source.config.max_positions, f"--context is longer than {reference} allows")
    original = source.read()
    batch_size = max(1, _REFERENCE_TOKENS // context)

    @lru_cache(maxsize=1)
    def predictions(batch: int) -> Predictions:
        ids = torch.tensor(windows[batch * batch_size : (batch + 1) * batch_size], dtype=torch.int64)
        return Predictions(original, ids, label="")

    return lambda index: predictions(index // batch_size)(index % batch_size)


def _rows(figures: dict[str, Any]) -> Rows:
    if "perplexity" in figures:
        scored = f"{figures['windows']} windows of {figures['context']} tokens"
        yield "Text", figures["data"]["description"]
        yield "Perplexity", f"{figures['perplexity']:.3f} over {scored}"
    if "kl_divergence" in figures:
        yield "Reference", f"{figures['original_perplexity']:.3f}"
        yield "KL divergence", f"{figures['kl_divergence']:.4f}"
        yield "Same top token", f"{figures['top1_agreement']:.1%}"
    for task, scores in figures.get("tasks", {}).items():
        yield "Task", f"{task}: " + ", ".join(f"{key} {value:.4f}" for key, value in scores.items())
