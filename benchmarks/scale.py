"""Large shapes with random weights: the time and the peak RAM of their exports."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from tokenizers import Tokenizer, models
from typer import Option, Typer

import runtime_cpu
from benchmarks.programs import in_fresh_process, run_ours
from benchmarks.random_models import write_checkpoint
from benchmarks.tables import Row, print_table
from exporter.evaluate.benchmark import random_bundle
from exporter.job.options import DEFAULT_MODEL, Options
from runtime_cpu.loading import read_figures
from runtime_cpu.text.vocabulary import Vocabulary
from targets.registry import get_target

app = Typer()

_SMALL_SHAPE = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}

Text = Annotated[Path, Option(help="To calibrate on.")]
TokenizerModel = Annotated[str, Option(help="The model whose tokenizer to use.")]


def _time_export(shape: Path, blocks: int | None, text: Path, tokenizer: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        in_fresh_process(write_checkpoint, shape, model, blocks, tokenizer)  # a child's peak starts from its parent's
        options = ["--bits", 2, "--effort", "none", "--calibration", text, "-o", Path(folder, "model.gguf")]
        finished = run_ours("svdllm-export", model, *options)
    return {
        "text, MB": text.stat().st_size / 1e6,
        "seconds": finished.seconds,
        "peak RAM, GB": finished.peak_rss_bytes / 1e9,
    }


@app.command()
def export(shape: Path, text: Text, blocks: int | None = None, tokenizer: TokenizerModel = DEFAULT_MODEL) -> None:
    """One export of a config.json, at `--bits 2 --effort none`."""
    print_table({f"{shape.stem}, {blocks or 'all'} blocks": _time_export(shape, blocks, text, tokenizer)}, digits=2)


@app.command()
def growth(text: Text, tokenizer: TokenizerModel = DEFAULT_MODEL) -> None:
    """A small shape, then ten times its blocks, then ten times the text."""
    with tempfile.TemporaryDirectory() as folder:
        shape = Path(folder, "small.json")
        shape.write_text(json.dumps(_SMALL_SHAPE))
        longer_text = Path(folder, "longer.txt")
        longer_text.write_bytes(10 * text.read_bytes())
        table = {
            "4 blocks": _time_export(shape, 4, text, tokenizer),
            "40 blocks": _time_export(shape, 40, text, tokenizer),
            "4 blocks, ten times the text": _time_export(shape, 4, longer_text, tokenizer),
        }
    print_table(table, digits=2)


@app.command()
def onnx(shape: Path, folder: Path) -> None:
    """Write an ONNX folder of a config.json and run it. LLaMA-7B's is past protobuf's limit of 2 GB."""
    bundle = random_bundle(shape, Options(bits=4, ratio=0.4))
    empty_vocabulary = Vocabulary(Tokenizer(models.BPE()).to_str())
    get_target("onnx").write(replace(bundle, vocabulary=empty_vocabulary), folder)
    logits = runtime_cpu.load(folder, context=64).logits([1, 2, 3])
    gigabytes = read_figures(folder)["file_bytes"] / 1e9
    print(f"{gigabytes:.2f} GB; logits {logits.shape}, finite: {np.isfinite(logits).all()}")
