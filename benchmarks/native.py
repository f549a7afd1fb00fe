"""The C library beside the JIT on this machine: speed, peak RAM, and the size of the library.

python benchmarks/native.py FILE.gguf [...]
"""

import argparse
import re
import tempfile
from functools import partial
from pathlib import Path

from alternate import alternate, output_of, print_table

import runtime_cpu
from runtime_cpu.loading import inspect
from runtime_cpu.native.instruction_sets import host_architecture
from targets.bench.latency import Workload, measure_latency
from targets.bench.remote import bench_on
from targets.bench.transports import Transport
from targets.sdk import folder
from targets.sdk.platforms import LINUX

WORKLOAD = Workload(prompt=256)


def rates(run: dict) -> dict:
    return {name: run[f"{name}_tokens_per_second"] for name in ("decode", "prefill")}


def jit(path: Path) -> dict:
    return rates(measure_latency(runtime_cpu.load(path), WORKLOAD))


def library(path: Path) -> dict:
    (run,), figures = bench_on(Transport(), path, [None], [WORKLOAD]), inspect(path)
    cache = WORKLOAD.context * figures["kv_bytes_per_token"]
    memory = {
        "peak MB": run["peak_rss_bytes"],
        "predicted MB": figures["weights_ram_bytes"] + figures["working_ram_bytes"] + cache,
        "allowed MB": 1.15 * figures["file_bytes"] + cache + 20e6,
    }
    return rates(run) | {key: value / 1e6 for key, value in memory.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder.write(LINUX[host_architecture()], Path(scratch))
        path = Path(scratch, folder.LIBRARY)
        needs = re.findall(r"Shared library: \[(.*)\]", output_of("readelf", "-d", path))
        print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB, needs {', '.join(needs)}")
    entrants = {f"{file.name}, {run.__name__}": partial(run, file) for file in args.files for run in (jit, library)}
    print_table(alternate(entrants, args.rounds))


if __name__ == "__main__":
    main()
