"""Start-up times, the cost of sampling, and decoding when the cores are crowded.

python benchmarks/responsiveness.py model.gguf
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from alternate import Figures, alternate, print_table
from commands import timed

import runtime_cpu
from runtime_cpu.backends.kernels import KernelEngine
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.model import Model
from targets.bench.latency import Workload, measure_latency

TOKENS = 128


def command_time(*arguments: str) -> Figures:
    return {"seconds": timed("svdllm", *arguments)[0]}


def bench(model: Model) -> Figures:
    return {"tokens/s": measure_latency(model, Workload(1, TOKENS, repeats=3))["decode_tokens_per_second"]}


def generate(model: Model) -> Figures:
    began = time.perf_counter()
    count = sum(len(list(model.generate([1], TOKENS, stop_ids=[]))) for _ in range(3))
    return {"tokens/s": count / (time.perf_counter() - began)}


def beside_a_busy_process(model: Model) -> Figures:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return bench(model)
        finally:
            neighbour.kill()


def main() -> None:
    path = sys.argv[1]
    model = runtime_cpu.load(path, threads=2)
    crowded = Model(KernelEngine(read_gguf(Path(path)).decoder, 8, TOKENS), model.vocabulary)  # `load` would cap them
    entrants = {
        "--help": partial(command_time, "--help"),
        "run, to the first token": partial(command_time, "run", path, "-p", "Hello", "-n", "1"),
        "bench": partial(bench, model),
        "generate, with sampling": partial(generate, model),
        "eight threads": partial(bench, crowded),
        "beside a busy process": partial(beside_a_busy_process, model),
    }
    print_table(alternate(entrants, 7), digits=2)


if __name__ == "__main__":
    main()
