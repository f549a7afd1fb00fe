"""Tokens per second and peak RAM of ONNX folders in stock ONNX Runtime GenAI, in alternating runs.

python benchmarks/genai_speed.py OUR_FOLDER GENAI_INT4_FOLDER
"""

import argparse
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from alternate import Figures, alternate, print_table

PROMPT, GENERATE = 128, 48


def measure(folder: Path, threads: int) -> Figures:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config, began = genai.Config(str(folder)), time.perf_counter()
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    loading = time.perf_counter() - began
    for _ in range(2):  # the first round warms up
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=512, min_length=512, do_sample=False, top_k=1)
        generator, began = genai.Generator(model, settings), time.perf_counter()
        generator.append_tokens(list(range(100, 100 + PROMPT)))
        generator.generate_next_token()
        prefilled = time.perf_counter()
        for _ in range(GENERATE):
            generator.generate_next_token()
        ended = time.perf_counter()
    return {
        "MB": sum(file.stat().st_size for file in folder.iterdir()) / 1e6,
        "prefill": PROMPT / (prefilled - began),
        "decode": GENERATE / (ended - prefilled),
        "peak RAM, MB": int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6,
        "load, s": loading,
    }


def in_a_fresh_process(folder: Path, threads: int) -> Figures:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(measure, folder, threads).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    entrants = {folder.name: partial(in_a_fresh_process, folder, args.threads) for folder in args.folders}
    print_table(alternate(entrants, args.rounds))


if __name__ == "__main__":
    main()
