"""Compare the factoring methods on one model, with float factors and a full cache, and print the table.

    python benchmarks/methods.py [MODEL] --data FOLDER --results FILE.json

The data folder holds calibration.txt, wikitext2-test.txt and c4-test.txt. Known cells are not run again.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from exporter.compression import Compression
from filelock import FileLock

import runtime_cpu
from exporter.data.calibration import read_corpus
from exporter.evaluate.quality import perplexity, text_windows
from exporter.job import memory
from exporter.job.devices import choose_device, working_on
from exporter.job.options import CHOICES, DEFAULT_MODEL, Options
from exporter.job.reading import read_text
from exporter.job.workspace import Workspace
from exporter.models.source import open_source
from exporter.pipeline import planners_for
from runtime_cpu.loading import inspect
from targets.gguf import file as gguf

RECOVERED = ("auto", "svd-llm", "dipsvd")
CELLS = [(method, ratio, "none") for ratio in (0.2, 0.4, 0.6, 0.8) for method in CHOICES["method"]]
CELLS += [(method, ratio, "standard") for ratio in (0.2, 0.4) for method in RECOVERED]


def measure(args: argparse.Namespace, effort: str, cells: list[tuple], work: Workspace) -> Iterator[tuple[str, dict]]:
    """The files are those of svdllm-export, but calibration is shared between them and no gate applies."""
    source = open_source(args.model)
    text = read_corpus(args.data / "calibration.txt", source.vocabulary, source.shape.config, 0).training
    shared = {"bits": 16, "kv_ratio": 0, "effort": effort}
    compression = Compression(source.read(), *planners_for(source, Options(**shared)), text, text, work)
    for method, ratio, _ in cells:
        (planner,), path = planners_for(source, Options(method=method, ratio=ratio, **shared)), work.folder / "model"
        gguf.write(planner.bundle(compression.run(planner, "cell")), path)
        model, figures = runtime_cpu.load(path, context=args.context), {"removed": inspect(path)["parameters_removed"]}
        for name, count in zip(("wikitext2", "c4"), args.windows, strict=True):
            windows = text_windows(model, read_text(args.data / f"{name}-test.txt"), args.context, count)
            figures[name] = perplexity(model, windows)
        path.unlink()
        (work / "cell").discard()
        yield f"{method} {ratio} {effort}", {key: round(value, 4) for key, value in figures.items()}


def table(results: dict) -> str:
    def cell(key: str) -> str:
        scores = [results[key][name] for name in ("wikitext2", "c4")] if key in results else []
        return " / ".join(f"{score:,.{int(score < 1000)}f}" if score < 1e5 else f"{score:.0e}" for score in scores)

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

    missing = [cell for cell in CELLS if cell[2] in args.effort and " ".join(map(str, cell)) not in known()]
    device = choose_device("auto")
    for effort, cells in groupby(missing, lambda cell: cell[2]):
        with (
            tempfile.TemporaryDirectory() as folder,
            working_on(device),
            memory.limited_to(memory.capacity(device), Path(folder)),
        ):
            for key, figures in measure(args, effort, list(cells), Workspace(Path(folder))):
                with FileLock(Path(tempfile.gettempdir(), f"{args.results.name}.lock")):
                    args.results.write_text(json.dumps(known() | {key: figures}, indent=1) + "\n")
    print(table(known()))


if __name__ == "__main__":
    main()
