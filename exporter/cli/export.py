"""svdllm-export"""

import ctypes
import os
import platform
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from exporter import GateError, export
from exporter.cli.shared import (
    Bits,
    Json,
    KvRatio,
    Overwrite,
    Ratio,
    Rows,
    Version,
    megabytes,
    model_rows,
    show,
    speed_row,
)
from exporter.job.options import DEFAULT_MODEL

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def command(
    context: Context,
    model: Annotated[str, Argument(help="A hub id, or the folder of a model or a PEFT adapter.")] = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")] = None,
    target: Annotated[list[str] | None, Option(help="gguf (the default), onnx, llama.cpp or hf. May repeat.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file for gguf and llama.cpp; a folder for the others, or several."),
    ] = None,
    bits: Bits = None,
    ratio: Ratio = None,
    kv_ratio: KvRatio = None,
    keep_whole: Annotated[bool, Option("--keep-whole", help="Let a matrix stay whole where factoring hurts.")] = False,
    size: Annotated[
        str | None, Option(help="In place of --bits and --ratio: the best model within this size on disk, as in 55MB.")
    ] = None,
    codebook: Annotated[str, Option(help="For 2 bits: e8p, or int, which takes less RAM in ONNX Runtime.")] = "e8p",
    method: Annotated[str, Option(help="auto (our best), or a paper's: svd-llm, dipsvd, asvd, fwsvd or svd.")] = "auto",
    search_trials: Annotated[int, Option(help="For dipsvd: trials of Bayesian search for each block's ratio.")] = 0,
    recovery_order: Annotated[str, Option(help="Which factors recovery trains first: uv or vu.")] = "uv",
    effort: Annotated[str, Option(help="none (no training), standard or max.")] = "standard",
    calibration: Annotated[
        str | None,
        Option(help="Text, JSON, CSV, Parquet, a folder or a hub dataset. Default: the model writes it."),
    ] = None,
    recovery_data: Annotated[str | None, Option(help="Other text to train on than the calibration text.")] = None,
    max_kl: Annotated[
        float | None, Option(help="Fail above this KL divergence, rather than on collapse. inf never fails.")
    ] = None,
    seed: int = 0,
    device: Annotated[str, Option(help="auto (CUDA if there is any), cpu, cuda or mps.")] = "auto",
    memory: Annotated[str | None, Option(help="Spill and stream so as to stay near this much, as in 6GB.")] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML page that compares it with the original.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Predict the sizes without compressing.")] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
    version: Version = False,
) -> None:
    """Factor and quantize a language model. With none of --bits, --ratio and --size, it gets 4 bits per weight."""
    options = {**context.params, "target": target or "gguf"}
    del options["as_json"], options["version"]
    _prepare_process()
    try:
        summary = export(**options)
    except GateError as error:
        show(error.summary, as_json, _rows(error.summary))
        raise
    if summary["outputs"]:  # under torchrun, only the first process has any
        show(summary, as_json, _rows(summary))


def _prepare_process() -> None:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # so that drafts are removed
    # Faulting in fresh pages costs a fifth of the time. Small tensors reuse the heap. Large ones would fragment it,
    # so they get huge pages of their own.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 24)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 28)


def _rows(summary: dict[str, Any]) -> Rows:
    for figures in summary["outputs"]:
        yield "Would write" if summary.get("dry_run") else "Wrote", figures["path"]
        yield from model_rows(figures)
        if not summary.get("dry_run"):
            yield (
                "Held-out text",
                f"KL divergence {figures['kl_divergence']:.3f}, top-1 agreement {figures['top1_agreement']:.1%}, "
                f"perplexity {figures['perplexity']:.2f} (original {figures['original_perplexity']:.2f})",
            )
            if "peak_rss_bytes" in figures:
                yield speed_row(figures)
                yield "Peak RAM", f"{megabytes(figures['peak_rss_bytes'])} measured for that run, with Python"
                yield "Prompt", figures["sample_prompt"]
                yield "Reply", figures["sample_reply"]
            else:
                yield "Note", "scored in PyTorch; install the llama-cpp extra to score and time the file itself"
        yield "", ""
    if summary.get("dry_run"):
        yield "Note", "each layer's rank and format are settled only by calibration"
    if summary.get("advice"):
        yield "Advice", summary["advice"]
    if summary.get("report"):
        yield "Report", summary["report"]
    if summary.get("passed"):
        yield "Next", f"svdllm run {shlex.quote(summary['path'])}"
