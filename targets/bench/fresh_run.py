"""Speed and peak RAM of an exported model in a process that has done nothing else."""

import json
import sys
from pathlib import Path

import runtime_cpu
from runtime_cpu.processes import run_module
from targets.bench.latency import Workload, measure_latency, peak_rss_bytes


def measure_afresh(path: Path) -> dict[str, float]:
    return json.loads(run_module("targets.bench.fresh_run", str(path)))


if __name__ == "__main__":
    model = runtime_cpu.load(sys.argv[1])
    usual, context = Workload(), model.engine.context
    figures = measure_latency(model, Workload(min(usual.prompt, context), min(usual.generate, context), repeats=3))
    rates = {key: value for key, value in figures.items() if key.endswith("per_second")}
    print(json.dumps({**rates, "peak_rss_bytes": peak_rss_bytes()}))
