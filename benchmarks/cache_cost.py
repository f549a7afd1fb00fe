"""Milliseconds per token with the low-rank cache and with the full one, both float16, at several depths.

python benchmarks/cache_cost.py config.json
"""

import sys
import time
from functools import partial
from pathlib import Path

from alternate import Figures, alternate, print_table

from exporter.evaluate.benchmark import random_bundle
from exporter.job.options import Options
from runtime_cpu.backends.kernels import KernelEngine

DEPTHS, TOKENS = (512, 2048, 8000), 24


def milliseconds(engine: KernelEngine) -> Figures:
    figures = {}
    for depth in DEPTHS:
        began = time.perf_counter()
        for position in range(depth, depth + TOKENS):
            engine.feed([1], position, 1)
        figures[f"{depth} deep"] = (time.perf_counter() - began) * 1000 / TOKENS
    return figures


def main() -> None:
    entrants = {}
    for name, removed in (("low-rank", 0.25), ("full", 0)):
        decoder = random_bundle(Path(sys.argv[1]), Options(bits=2, kv_ratio=removed)).decoder
        engine = KernelEngine(decoder, threads=2, context=max(DEPTHS) + TOKENS)
        for block in engine.cache.blocks:  # the time does not depend on the values, so no prefill is needed
            block[:] = 0.1
        entrants[name] = partial(milliseconds, engine)
    print_table(alternate(entrants, 7), digits=2)


if __name__ == "__main__":
    main()
