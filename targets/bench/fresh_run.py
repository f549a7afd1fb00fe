"""Speed and peak RAM of an exported model in a process that has done nothing else."""

import json
import sys
from pathlib import Path

import runtime_cpu
from runtime_cpu.processes import run_module
from targets.bench.latency import peak_rss_bytes, time_unchecked
from targets.bench.workload import Workload


def measure_afresh(path: Path) -> dict[str, float]:
    return json.loads(run_module("targets.bench.fresh_run", str(path)))


def _measure(path: str) -> dict[str, float]:
    model = runtime_cpu.load(path)
    prompt = min(Workload.prompt, model.engine.context)
    generate = min(Workload.generate, model.engine.context)
    latency = time_unchecked(model, Workload(prompt, generate, repeats=3))
    return {
        "prefill_tokens_per_second": latency["prefill_tokens_per_second"],
        "decode_tokens_per_second": latency["decode_tokens_per_second"],
        "peak_rss_bytes": peak_rss_bytes(),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
