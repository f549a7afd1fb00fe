"""Tokens per second of our models beside llama.cpp's, in alternating runs.

python benchmarks/speed.py --llama-bench PATH --peer q4_0.gguf --ours model.gguf --ours "--shape config.json --bits 2"
"""

import argparse
import shlex
import sys
from functools import partial
from pathlib import Path

from alternate import Figures, alternate, json_of, print_table


def ours(subject: str, args: argparse.Namespace) -> Figures:
    workload = ["--threads", args.threads, "--prompt", args.prompt, "--generate", args.generate, "--depth", args.depth]
    svdllm = Path(sys.executable).with_name("svdllm")
    result = json_of(svdllm, "bench", *shlex.split(subject), *workload, "--repeats", 1, "--json")
    return {
        "prefill": result["prefill_tokens_per_second"],
        "decode": result["decode_tokens_per_second"],
        "MB": result["file_bytes"] / 1e6,
        "peak RAM, MB": result["peak_rss_bytes"] / 1e6,
        "% of bandwidth": 100 * result.get("bandwidth_share", 0),
    }


def peer(model: Path, args: argparse.Namespace) -> Figures:
    workload = ["-t", args.threads, "-p", args.prompt, "-n", args.generate, "-d", args.depth]
    prefill, decode = json_of(args.llama_bench, "-m", model, *workload, "-r", 1, "-o", "json")
    return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"], "MB": model.stat().st_size / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench, built for this machine")
    parser.add_argument("--peer", type=Path, action="append", default=[], help="a GGUF file for llama.cpp")
    parser.add_argument("--ours", action="append", required=True, help="what `svdllm bench` should time")
    for name, default in {"threads": 2, "prompt": 128, "generate": 48, "depth": 0, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    entrants = {f"svdllm {subject}": partial(ours, subject, args) for subject in args.ours}
    entrants |= {f"llama.cpp {model.name}": partial(peer, model, args) for model in args.peer}
    print_table(alternate(entrants, args.rounds))


if __name__ == "__main__":
    main()
