"""Seconds that each command takes through each target, from starting it to its exit.

python benchmarks/commands.py MODEL --data FOLDER --out FOLDER

Exports are at `--effort none`. One writes both gguf and onnx, which share their weights.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from alternate import output_of

EXPORTS = ("--target gguf --target onnx --bits 2", "--target llama.cpp --bits 4", "--target hf --ratio 0.2")


def timed(program: str, *arguments: object) -> tuple[float, str]:
    began = time.perf_counter()
    output = output_of(Path(sys.executable).with_name(program), *arguments)
    return time.perf_counter() - began, output


def rows(model: str, options: str, data: Path, out: Path) -> Iterator[list[str]]:
    export = [model, *options.split(), "--effort", "none", "--calibration", data / "calibration.txt", "-o", out]
    commands = {
        "inspect": [],
        "run": ["--raw", "-p", "The history of the bicycle begins", "-n", 64, "--seed", 0],
        "eval": ["--text", data / "wikitext2-test.txt", "--windows", 4],
        "bench": [],
    }
    planning, _ = timed("svdllm-export", *export, "--dry-run")
    exporting, summary = timed("svdllm-export", *export, "--json")
    for output in json.loads(summary)["outputs"]:
        times = [timed("svdllm", name, output["path"], *more)[0] for name, more in commands.items()]
        yield [output["target"], f"{planning:.1f}", f"{exporting:.0f}", *(f"{each:.1f}" for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    print("| target | --dry-run | export | inspect | run | eval | bench |\n" + "|---" * 7 + "|")
    for number, options in enumerate(EXPORTS):
        for row in rows(args.model, options, args.data, args.out / f"{Path(args.model).name}-{number}"):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
