"""Count the instructions of each decode loop in the emitted object code, and its cycles by llvm-mca.

    python -m benchmarks.loops [--write] [--check FILE.gguf]

Needs llvm-objdump and llvm-mca. --write records the cycles that estimates use. --check estimates this machine from a
file in the same way, and prints that beside a measurement.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

import runtime_cpu
from benchmarks.programs import run
from quant.formats import FORMATS, STEP_COLUMNS, TILE_ROWS
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.native.instruction_sets import INSTRUCTION_SETS, instruction_sets
from runtime_cpu.native.library import linux_triple, object_code
from targets.bench.estimate import CYCLES_FILE, Board, decode_seconds
from targets.bench.latency import Workload, measure_latency, memory_bandwidth

CORES = {"cortex-a53": "neon", "cortex-a72": "neon", "cortex-a76": "dotprod"}
MULTIPLIES = {"sdot": 16, "smlal": 8, "smull": 8, "vpdpbusd": 64, "vpmaddubsw": 32}
"""How many weights each instruction multiplies."""
STEP_WEIGHTS = TILE_ROWS * STEP_COLUMNS
FEATURES = {"aarch64": ["--mattr=+dotprod,+i8mm,+lse"], "x86_64": []}


def tool(name: str) -> str:
    return next(filter(shutil.which, (f"{name}-{version}" for version in range(30, 18, -1))), name)


def disassembly(isa: str) -> str:
    architecture = INSTRUCTION_SETS[isa].architecture
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(object_code(isa, linux_triple(architecture)))
        return run(tool("llvm-objdump"), "-d", "--no-show-raw-insn", *FEATURES[architecture], file.name).output


def weights_multiplied(loop: list[str]) -> int:
    return sum(weights for text in loop for name, weights in MULTIPLIES.items() if text.startswith(name))


def inner_loop(function: str) -> list[str]:
    """The shortest loop that multiplies, as llvm-mca reads it."""
    code = {int(address, 16): text for address, text in re.findall(r"^ *(\w+):\s+(.*)$", function, re.MULTILINE)}
    loops = []
    for stop, instruction in code.items():
        for target in re.findall(r"0x(\w+) <", instruction):
            loops.append([text for address, text in code.items() if int(target, 16) <= address <= stop])
    loop = min(filter(weights_multiplied, loops), key=len)
    without_labels = (re.sub(r"0x\w+ <.*>", ".", text) for text in loop)
    return [re.sub(r"\s+(//|# ).*", "", text) for text in without_labels]


def decode_loops(isa: str) -> dict[str, list[str]]:
    """By format, the inner loop, as many times as make a step: 16 rows × 32 columns."""
    listing = disassembly(isa)
    loops = {}
    for name, number_format in FORMATS.items():
        if number_format.is_float:
            continue
        symbol = f"matvec_{name.replace('.', '_')}_loop"
        function = re.search(rf"^\w+ <\S*{symbol}\S*>:\n(.*?)(\n\n|\Z)", listing, re.MULTILINE | re.DOTALL)[1]
        loop = inner_loop(function)
        loops[name] = loop * math.ceil(STEP_WEIGHTS / weights_multiplied(loop))
    return loops


def cycles(loop: list[str], isa: str, core: str) -> float:
    command = [tool("llvm-mca"), f"-mtriple={INSTRUCTION_SETS[isa].architecture}", f"-mcpu={core}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(loop), stdout=subprocess.PIPE, text=True, check=True).stdout
    return round(int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100, 1)


def check(path: Path, core: str) -> None:
    isa = instruction_sets()[0]
    model = runtime_cpu.load(path)
    threads = model.engine.threads
    table = {name: cycles(loop, isa, core) for name, loop in decode_loops(isa).items()}
    board = Board(core, threads, 1e6 * psutil.cpu_freq().current, memory_bandwidth(threads))
    estimate = 1 / decode_seconds(read_gguf(path).decoder, board, table)
    measured = measure_latency(model, Workload())["decode_tokens_per_second"]
    print(f"{path.name}: estimated {estimate:.0f}, measured {measured:.0f} tokens/s, {board}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--check", type=Path, nargs="+", default=[])
    parser.add_argument("--core", default="native", help="llvm-mca's name for this machine's core")
    args = parser.parse_args()
    loops = {isa: decode_loops(isa) for isa in dict.fromkeys(CORES.values())}
    for isa, own in loops.items():
        counts = (f"{name} {len(loop) / STEP_WEIGHTS:.3f}" for name, loop in own.items())
        print(f"{isa}, instructions per weight: {', '.join(counts)}")
    if args.write:
        table = {
            core: {name: cycles(loop, isa, core) for name, loop in loops[isa].items()} for core, isa in CORES.items()
        }
        CYCLES_FILE.write_text(json.dumps(table, indent=1) + "\n")
    for path in args.check:
        check(path, args.core)


if __name__ == "__main__":
    main()
