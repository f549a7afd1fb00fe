"""How much exports lose. DATA holds calibration.txt, and wikitext2-test.txt and c4-test.txt, which only score."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from benchmarks.plot import draw
from benchmarks.programs import THIS_CHECKOUT, run, run_ours
from benchmarks.replies import replies_page
from benchmarks.tables import Row, print_table, read_results, record
from exporter.job.options import CHOICES, DEFAULT_MODEL
from runtime_cpu.native.cores import usable_cores

app = Typer()


@dataclass(frozen=True)
class Export:
    options: str
    model: str = DEFAULT_MODEL
    self_written: bool = False
    """Whether the model writes its own calibration text."""


_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS = {
    "exact": Export("--ratio 0 --bits 16"),
    "svd-llm": Export("--method svd-llm --ratio 0.2 --kv-ratio 0 --bits 16 --effort none"),
    "factored-none": Export("--ratio 0.2 --kv-ratio 0 --bits 16 --effort none"),
    "factored": Export("--ratio 0.2 --kv-ratio 0 --bits 16"),
    "factored-4bit-none": Export("--ratio 0.2 --kv-ratio 0 --bits 4 --effort none"),
    "cache": Export("--ratio 0 --kv-ratio 0.25 --bits 16 --effort none"),
    "e8p-none": Export("--bits 2 --ratio 0.2 --codebook e8p --effort none"),
    "2bit-none": Export("--bits 2 --effort none"),
    "2bit": Export("--bits 2"),
    "70MB": Export("--size 70MB"),
    "55MB-none": Export("--size 55MB --effort none"),
    "55MB": Export("--size 55MB"),
    "42MB": Export("--size 42MB --effort max"),
    "360M": Export("--size 140MB", _360M),
    "360M-2bit-none": Export("--bits 2 --effort none", _360M),
    "2bit-self-written": Export("--bits 2", self_written=True),
    "55MB-self-written": Export("--size 55MB", self_written=True),
}

_CONTEXT = 512
_WINDOWS = (24, 12)
_QUALITY_RESULTS = Path(__file__).with_name("quality.json")
_METHOD_CELLS = [(method, ratio, "none") for ratio in (0.2, 0.4, 0.6, 0.8) for method in CHOICES["method"]]
_METHOD_CELLS += [(method, ratio, "standard") for ratio in (0.2, 0.4) for method in ("auto", "svd-llm", "dipsvd")]
_ARC_TASK = {
    "task": "arc_easy_file",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "{{query}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}

Data = Annotated[Path, Option(help="The folder of the three texts.")]
Windows = Annotated[tuple[int, int], Option(help="How many of WikiText-2, and of C4.")]


def _perplexities(file: Path, data: Path, context: int, windows: tuple[int, int]) -> Row:
    row = {}
    for name, count in zip(("wikitext2", "c4"), windows, strict=True):
        options = ["--text", data / f"{name}-test.txt", "--context", context, "--windows", count, "--json"]
        row[name] = round(run_ours("svdllm", "eval", file, *options).json()["perplexity"], 2)
    return row


def _fidelity(script: Path, file: Path, original: str) -> Row:
    """The script prints a line of JSON such as {"mean": 0.21, "facts": "30 of 40"}."""
    figures = run(sys.executable, script, "--original", original, file).json()
    known, asked = figures["facts"].split(" of ")
    return {"mean_kl": figures["mean"], "facts": int(known), "facts_asked": int(asked)}


@app.command()
def rows(
    data: Data,
    out: Annotated[Path, Option(help="The folder for the exported files.")],
    names: Annotated[list[str] | None, Argument(help=f"Default: all of {', '.join(ROWS)}.")] = None,
    fidelity: Annotated[
        Path | None, Option(help="A script that takes `--original MODEL FILE` and prints JSON with mean and facts.")
    ] = None,
    model: Annotated[str | None, Option(help="In place of each row's own.")] = None,
    results: Path = _QUALITY_RESULTS,
    context: int = _CONTEXT,
    windows: Windows = _WINDOWS,
) -> None:
    """Export and score rows of the quality table, and record them."""
    if unknown := set(names or ()) - ROWS.keys():
        raise BadParameter(f"there is no row {min(unknown)}")
    table = {}
    for name in names or ROWS:
        export = ROWS[name]
        original = model or export.model
        file = out / f"{name}.gguf"
        calibration = [] if export.self_written else ["--calibration", data / "calibration.txt"]
        options = [*export.options.split(), *calibration, "-o", file, "--overwrite", "--json"]
        finished = run_ours("svdllm-export", original, *options)
        row = {"MB": round(finished.json()["file_bytes"] / 1e6, 2), "seconds": round(finished.seconds)}
        row |= _perplexities(file, data, context, windows)
        if fidelity:
            row |= _fidelity(fidelity, file, original)
        table[name] = row | {"cores": usable_cores()}
        record(results, name, table[name])
    print_table(table, digits=2)


@app.command()
def plot(results: Path = _QUALITY_RESULTS, output: Path = THIS_CHECKOUT / "docs/quality.svg") -> None:
    """Draw perplexity against file size, beside llama.cpp's."""
    draw(read_results(results), output)


@app.command()
def methods(
    data: Data,
    results: Annotated[Path, Option(help="A JSON file. The cells that it holds are not run again.")],
    model: Annotated[str, Argument()] = DEFAULT_MODEL,
    effort: Annotated[str | None, Option(help="Run only the cells of this effort.")] = None,
    context: int = _CONTEXT,
    windows: Windows = _WINDOWS,
) -> None:
    """Compare the factoring methods, with float factors, a full cache and no gate."""
    table: dict[str, dict[str, str]] = {method: {} for method in CHOICES["method"]}
    for method, ratio, cell_effort in _METHOD_CELLS:
        name = f"{method} {ratio} {cell_effort}"
        if name not in read_results(results) and effort in (None, cell_effort):
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "model.gguf")
                options = ["--method", method, "--ratio", ratio, "--effort", cell_effort, "--bits", 16, "--kv-ratio", 0]
                options += ["--max-kl", "inf", "--calibration", data / "calibration.txt", "-o", file, "--json"]
                removed = run_ours("svdllm-export", model, *options).json()["parameters_removed"]
                record(results, name, {"removed": round(removed, 4)} | _perplexities(file, data, context, windows))
        if row := read_results(results).get(name):
            column = f"{ratio:.0%}" if cell_effort == "none" else f"{ratio:.0%}, recovered"
            table[method][column] = f"{_rounded(row['wikitext2'])} / {_rounded(row['c4'])}"
    print_table(table)


def _rounded(perplexity: float) -> str:
    if perplexity < 1000:
        return f"{perplexity:.1f}"
    return f"{perplexity:,.0f}" if perplexity < 1e5 else f"{perplexity:.0e}"


@app.command()
def arc_easy(
    questions: Annotated[Path, Argument(help="JSON Lines with query, choices and gold.")],
    files: Annotated[list[Path] | None, Argument()] = None,
    original: Annotated[str | None, Option(help="Also score this model in lm-eval's transformers back end.")] = None,
) -> None:
    """Accuracy on ARC-Easy, in percent."""
    task = _ARC_TASK | {"dataset_kwargs": {"data_files": {"test": str(questions.resolve())}}}
    scores = {}
    if original:
        from lm_eval import simple_evaluate

        settings = {"pretrained": original, "dtype": "float32"}
        results = simple_evaluate("hf", settings, [dict(task)], device="cpu", batch_size=16)["results"][task["task"]]
        scores[original] = {key.partition(",")[0]: value for key, value in results.items()}
    with tempfile.TemporaryDirectory() as folder:
        task_file = Path(folder, "task.yaml")
        task_file.write_text(json.dumps(task))  # JSON is YAML
        for file in files or ():
            figures = run_ours("svdllm", "eval", file, "--tasks", task_file, "--json").json()
            scores[str(file)] = figures["tasks"][task["task"]]
    headings = {"acc": "accuracy", "acc_norm": "length-normalized"}
    table = {name: {heading: 100 * row[key] for key, heading in headings.items()} for name, row in scores.items()}
    print_table(table, digits=2)


@app.command()
def replies(file: Path) -> None:
    """Print docs/replies.md: twenty everyday questions, and how many replies end without looping."""
    print(replies_page(file))
