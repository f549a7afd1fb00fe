"""Gather figures in alternating runs, keep them in JSON files, and print them as Markdown."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

from filelock import FileLock

type Row = dict[str, float]
"""Figures by the heading of their column."""
type Table = dict[str, Row]


def alternate(entrants: Mapping[str, Callable[[], Row]], rounds: int) -> Table:
    """The median of each figure. Entrants take turns, since a shared machine's speed changes by the minute."""
    runs: dict[str, list[Row]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, measure in entrants.items():
            runs[name].append(measure())
    return {name: {column: median(row[column] for row in rows) for column in rows[0]} for name, rows in runs.items()}


def print_table(table: Mapping[str, Mapping[str, float | str]], digits: int = 1) -> None:
    def cell(value: float | str) -> str:
        return value if isinstance(value, str) else f"{value:,.{digits}f}"

    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    print(f"| | {' | '.join(columns)} |")
    print("|" + "---|" * (len(columns) + 1))
    for name, row in table.items():
        print(f"| {name} | {' | '.join(cell(row.get(column, '')) for column in columns)} |")


def read_results(path: Path) -> Table:
    return json.loads(path.read_bytes()) if path.exists() else {}


def record(path: Path, name: str, row: Row) -> None:
    """Several runs may share one file."""
    with FileLock(Path(tempfile.gettempdir(), f"{path.name}.lock")):
        path.write_text(json.dumps(read_results(path) | {name: row}, indent=1) + "\n")
