"""Export and score rows of the quality table, and record them in quality.json.

    python benchmarks/quality.py --data FOLDER --out FOLDER [ROW ...]

The data folder holds calibration.txt, wikitext2-test.txt and c4-test.txt. Nothing is trained or chosen on the last two.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from alternate import json_of

from runtime_cpu.native.cores import usable_cores

RESULTS = Path(__file__).with_name("quality.json")
ROWS = {
    "exact": "--ratio 0 --bits 16",
    "svd-llm": "--method svd-llm --ratio 0.2 --kv-ratio 0 --bits 16 --effort none",
    "factored-none": "--ratio 0.2 --kv-ratio 0 --bits 16 --effort none",
    "factored": "--ratio 0.2 --kv-ratio 0 --bits 16",
    "cache": "--ratio 0 --kv-ratio 0.25 --bits 16 --effort none",
    "2bit-none": "--bits 2 --effort none",
    "2bit": "--bits 2",
    "70MB": "--size 70MB",
    "55MB": "--size 55MB",
    "42MB": "--size 42MB --effort max",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct --size 140MB",
    "2bit-self-written": "--bits 2",
    "55MB-self-written": "--size 55MB",
}


def measure(row: str, data: Path, out: Path) -> dict:
    programs, path, began = Path(sys.executable).parent, out / f"{row}.gguf", time.monotonic()
    calibration = [] if row.endswith("self-written") else ["--calibration", data / "calibration.txt"]
    summary = json_of(programs / "svdllm-export", *ROWS[row].split(), *calibration, "-o", path, "--overwrite", "--json")
    figures = {"MB": round(summary["file_bytes"] / 1e6, 2), "seconds": round(time.monotonic() - began)}
    for name, windows in (("wikitext2", 24), ("c4", 12)):
        score = json_of(
            programs / "svdllm", "eval", path, "--text", data / f"{name}-test.txt", "--windows", windows, "--json"
        )
        figures[name] = round(score["perplexity"], 2)
    return {**figures, "cores": usable_cores()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    for row in args.rows:
        figures = measure(row, args.data, args.out)
        results = json.loads(RESULTS.read_text()) | {row: figures}
        RESULTS.write_text(json.dumps({name: results[name] for name in ROWS if name in results}, indent=1) + "\n")
        print(row, figures)


if __name__ == "__main__":
    main()
