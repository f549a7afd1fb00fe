"""svdllm-export"""

import ctypes
import os
import platform
import shlex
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
from targets.registry import TARGETS

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_RUNTIME_EXTRAS = {"llama.cpp": "llama-cpp"}
"""The extra that installs a target's runtime, where one does."""


def command(
    context: Context,
    model: Annotated[str, Argument(help="A hub id, or the folder of a model or a PEFT adapter.")] = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")] = None,
    base: Annotated[str | None, Option(help="The base of an adapter, in place of the one that it names.")] = None,
    target: Annotated[list[str] | None, Option(help=f"{', '.join(TARGETS)}. Default: gguf. May repeat.")] = None,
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
    codebook: Annotated[
        str, Option(help="trellis, e8p (QuIP#'s lattice), or int, which takes less RAM in ONNX Runtime.")
    ] = "trellis",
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
    _tune_allocator()
    try:
        summary = export(**options)
    except GateError as error:
        show(error.summary, as_json, _rows(error.summary))
        raise
    if summary["outputs"]:  # under torchrun, only the first process has any
        show(summary, as_json, _rows(summary))


def _tune_allocator() -> None:
    # Faulting in fresh pages costs a fifth of the time. Small tensors reuse the heap. Large ones would fragment it,
    # so they get huge pages of their own.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 24)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 28)


def _rows(summary: dict[str, Any]) -> Rows:
    dry_run = summary.get("dry_run")
    for figures in summary["outputs"]:
        yield "Would write" if dry_run else "Wrote", figures["path"]
        yield from model_rows(figures)
        if not dry_run:
            yield from _verification_rows(figures)
        yield "", ""
    for name, data in summary.get("data", {}).items():
        if data:
            yield name.replace("_", " ").capitalize(), data["description"]
    if dry_run:
        yield "Note", "each layer's rank and format are settled only by calibration"
    if summary.get("advice"):
        yield "Advice", summary["advice"]
    if summary.get("report"):
        yield "Report", summary["report"]
    if summary.get("passed") and _was_run(summary):
        yield "Next", f"svdllm run {shlex.quote(summary['path'])}"


def _was_run(figures: dict[str, Any]) -> bool:
    return "sample_reply" in figures


def _verification_rows(figures: dict[str, Any]) -> Rows:
    agreement = f"KL divergence {figures['kl_divergence']:.3f}, top-1 agreement {figures['top1_agreement']:.1%}"
    perplexity = f"perplexity {figures['perplexity']:.2f} (original {figures['original_perplexity']:.2f})"
    yield "Held-out text", f"{agreement}, {perplexity}"
    if _was_run(figures):
        yield speed_row(figures)
        yield "Peak RAM", f"{megabytes(figures['peak_rss_bytes'])} measured for that run, with Python"
        yield "Prompt", figures["sample_prompt"]
        yield "Reply", figures["sample_reply"]
    elif figures["target"] in _RUNTIME_EXTRAS:
        extra = _RUNTIME_EXTRAS[figures["target"]]
        yield "Note", f"scored in PyTorch; install the {extra} extra to score and time the file itself"
    else:
        yield "Note", "scored in PyTorch, since nothing here runs the output itself"
    for difference in figures["text_differences"]:
        yield "Text differs", difference
