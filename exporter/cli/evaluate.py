"""svdllm eval"""

from pathlib import Path
from typing import Annotated

from typer import Option

import runtime_cpu
from exporter.cli.shared import File, Json, Threads, show


def command(
    file: File,
    text: Annotated[Path, Option(help="A UTF-8 text file.", show_default=False)],
    context: Annotated[int, Option(help="Tokens in a window. The second half of each is scored.")] = 512,
    windows: Annotated[int | None, Option(help="Score only the first N windows.")] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity as llama-perplexity does."""
    from exporter.quality import perplexity, text_windows
    from exporter.reading import read_text

    model = runtime_cpu.load(file, threads, context)
    cut = text_windows(model, read_text(text), context, windows)
    score = perplexity(model, cut)
    rows = [("Perplexity", f"{score:.3f} over {len(cut)} windows of {context} tokens")]
    show({"perplexity": score, "windows": len(cut), "context": context}, as_json, rows)
