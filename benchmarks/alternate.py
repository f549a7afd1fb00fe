"""Time competitors in turn, since only ratios from one run mean anything on a shared machine."""

import json
import subprocess
from collections.abc import Callable
from statistics import median

Figures = dict[str, float]


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True).stdout


def json_of(*command: object) -> dict:
    return json.loads(output_of(*command))


def alternate(entrants: dict[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """The median of each figure of each entrant."""
    results = [{name: run() for name, run in entrants.items()} for _ in range(rounds)]
    return {name: {key: median(each[name][key] for each in results) for key in results[0][name]} for name in entrants}


def print_table(results: dict[str, Figures], digits: int = 1) -> None:
    keys = list(dict.fromkeys(key for figures in results.values() for key in figures))
    print("| | " + " | ".join(keys) + " |\n|" + "---|" * (len(keys) + 1))
    for name, figures in results.items():
        print(
            f"| {name} | " + " | ".join(f"{figures[key]:,.{digits}f}" if key in figures else "" for key in keys) + " |"
        )
