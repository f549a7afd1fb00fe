"""Compare the factoring methods on one model, with float factors and a full cache, and print the table.

    python benchmarks/methods.py [MODEL] --data FOLDER --results FILE.json

The data folder holds calibration.txt, wikitext2-test.txt and c4-test.txt. Known cells are not run again.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from alternate import json_of
from filelock import FileLock

from exporter.options import CHOICES, DEFAULT_MODEL

RECOVERED = ("auto", "svd-llm", "dipsvd")
CELLS = [(method, ratio, "none") for ratio in (0.2, 0.4, 0.6, 0.8) for method in CHOICES["method"]]
CELLS += [(method, ratio, "standard") for ratio in (0.2, 0.4) for method in RECOVERED]


def measure(args: argparse.Namespace, method: str, ratio: float, effort: str) -> dict:
    programs, figures = Path(sys.executable).parent, {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        options = ["--method", method, "--ratio", ratio, "--effort", effort, "--bits", 16, "--kv-ratio", 0]
        options += ["--calibration", args.data / "calibration.txt", "--max-kl", "inf", "-o", path, "--json"]
        figures["removed"] = round(json_of(programs / "svdllm-export", args.model, *options)["parameters_removed"], 4)
        for name, windows in zip(("wikitext2", "c4"), args.windows, strict=True):
            options = ["--text", args.data / f"{name}-test.txt", "--context", args.context, "--windows", windows]
            figures[name] = json_of(programs / "svdllm", "eval", path, *options, "--json")["perplexity"]
    return figures


def table(results: dict) -> str:
    def cell(key: str) -> str:
        scores = [results[key][name] for name in ("wikitext2", "c4")] if key in results else []
        return " / ".join("∞" if score is None else f"{score:,.{int(score < 1000)}f}" for score in scores)

    columns = list(dict.fromkeys((ratio, effort) for _, ratio, effort in CELLS))
    rows = [["method", *(f"{ratio:.0%}{', recovered' * (effort != 'none')}" for ratio, effort in columns)]]
    rows += [["---"] * len(rows[0])]
    rows += [[name, *(cell(f"{name} {ratio} {effort}") for ratio, effort in columns)] for name in CHOICES["method"]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--windows", type=int, nargs=2, default=(24, 12), help="of WikiText-2 and of C4")
    parser.add_argument("--effort", nargs="+", default=("none", "standard"), help="run only these cells")
    args = parser.parse_args()

    def known() -> dict:
        return json.loads(args.results.read_text()) if args.results.exists() else {}

    for cell in CELLS:
        if cell[2] in args.effort and (key := " ".join(map(str, cell))) not in known():
            figures = measure(args, *cell)
            with FileLock(Path(tempfile.gettempdir(), f"{args.results.name}.lock")):
                args.results.write_text(json.dumps(known() | {key: figures}, indent=1) + "\n")
    print(table(known()))


if __name__ == "__main__":
    main()
