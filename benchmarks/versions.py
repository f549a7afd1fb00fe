"""Checkouts of this project against each other, as medians of alternating runs."""

import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from benchmarks.programs import run_ours
from benchmarks.runtimes import svdllm_bench
from benchmarks.tables import Row, alternate, print_table
from targets.bench.workload import Workload

app = Typer()

Entrants = Annotated[
    list[str], Argument(help='Each is a checkout\'s folder and then its own arguments, as in "../old FILE".')
]


@app.command()
def decode(
    entrants: Entrants,
    prompt: int = Workload.prompt,
    generate: int = Workload.generate,
    depth: int = 0,
    threads: int = 2,
    rounds: int = 5,
) -> None:
    """Tokens per second. The arguments are those of `svdllm bench`: a file, or --shape and its options."""
    workload = Workload(prompt, generate, depth, repeats=3)
    measures = {}
    for entrant in entrants:
        checkout, *subject = shlex.split(entrant)
        measures[entrant] = partial(svdllm_bench, subject, workload, threads, Path(checkout))
    print_table(alternate(measures, rounds))


@app.command()
def export(entrants: Entrants, rounds: int = 3) -> None:
    """Seconds and peak RAM. The arguments are those of `svdllm-export`, without -o."""
    print_table(alternate({entrant: partial(_time_export, entrant) for entrant in entrants}, rounds))


def _time_export(entrant: str) -> Row:
    checkout, *arguments = shlex.split(entrant)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "model")
        finished = run_ours("svdllm-export", *arguments, "-o", output, "--json", checkout=Path(checkout))
    return {
        "MB": finished.json()["file_bytes"] / 1e6,
        "seconds": finished.seconds,
        "peak RAM, MB": finished.peak_rss_bytes / 1e6,
    }
