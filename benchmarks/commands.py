"""Seconds that each command takes through each target, from starting it to its exit.

python benchmarks/commands.py MODEL --data FOLDER --out FOLDER [--target NAME ...]

Exports are at `--effort none`. One that is in the output folder already is used, and not timed.
"""

import argparse
import sys
import time
from pathlib import Path

from alternate import Figures, output_of, print_table

EXPORTS = {"gguf": "--bits 2", "onnx": "--bits 2", "llama.cpp": "--bits 4", "hf": "--ratio 0.2"}


def seconds(program: str, *arguments: object) -> float:
    began = time.perf_counter()
    output_of(Path(sys.executable).with_name(program), *arguments)
    return time.perf_counter() - began


def measure(model: str, target: str, data: Path, out: Path) -> Figures:
    path, text = out / f"{Path(model).name}-{target}", data / "wikitext2-test.txt"
    export = [model, "--target", target, *EXPORTS[target].split(), "--effort", "none", "-o", path]
    export += ["--calibration", data / "calibration.txt"]
    figures = {"--dry-run": seconds("svdllm-export", *export, "--dry-run")}
    if not path.exists():
        figures["export"] = seconds("svdllm-export", *export)
    commands = {
        "inspect": [],
        "run": ["--raw", "-p", "The history of the bicycle begins", "-n", 64, "--seed", 0],
        "eval": ["--text", text, "--windows", 4],
        "bench": [],
    }
    return figures | {name: seconds("svdllm", name, path, *options) for name, options in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target", action="append", choices=EXPORTS)
    args = parser.parse_args()
    print_table({target: measure(args.model, target, args.data, args.out) for target in args.target or EXPORTS})


if __name__ == "__main__":
    main()
