"""How fast models run, as medians of alternating runs."""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option, Typer

import runtime_cpu
from benchmarks import runtimes
from benchmarks.programs import in_fresh_process, run, run_ours
from benchmarks.random_models import write_llama_cpp_file
from benchmarks.tables import Row, alternate, print_table
from exporter.evaluate.benchmark import random_bundle
from exporter.job.options import DEFAULT_KV_RATIO, DEFAULT_RATIO, Options
from runtime_cpu.backends.kernels import KernelEngine
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.model import Model
from runtime_cpu.native.instruction_sets import host_architecture
from targets.bench.latency import time_unchecked
from targets.bench.workload import Workload
from targets.sdk import folder as sdk
from targets.sdk.platforms import LINUX

app = Typer()

_CACHE_DEPTHS = (512, 2048, 8000)
_CACHE_TOKENS = 24
_REPLY = Workload(prompt=1, generate=127, repeats=3)
_EXPORTS = ("--target gguf --target onnx --bits 2", "--target llama.cpp --bits 4", "--target hf --ratio 0.2")


@app.command()
def llama_cpp(
    llama_bench: Annotated[Path, Option(help="llama.cpp's llama-bench, built for this machine.")],
    ours: Annotated[list[str], Option(help="What `svdllm bench` should time. May repeat.")],
    peer: Annotated[list[Path] | None, Option(help="A GGUF file for llama.cpp. May repeat.")] = None,
    random_peer: Annotated[
        list[str] | None, Option(help="Q4_0, Q2_K or IQ2_XXS: a file of --peer-shape with random weights. May repeat.")
    ] = None,
    peer_shape: Annotated[Path | None, Option(help="A config.json.")] = None,
    prompt: int = Workload.prompt,
    generate: int = Workload.generate,
    depth: int = 0,
    threads: int = 2,
    rounds: int = 5,
) -> None:
    """Our runtime beside llama.cpp."""
    if bool(random_peer) != bool(peer_shape):
        raise BadParameter("--random-peer and --peer-shape go together")
    workload = Workload(prompt, generate, depth, repeats=1)
    entrants = {
        f"svdllm {subject}": partial(runtimes.svdllm_bench, shlex.split(subject), workload, threads) for subject in ours
    }
    with tempfile.TemporaryDirectory() as folder:
        peers = {str(file): file for file in peer or ()}
        for tensor_type in random_peer or ():
            peers[tensor_type] = Path(folder, f"{tensor_type}.gguf")
            write_llama_cpp_file(peer_shape, tensor_type, peers[tensor_type])
        for name, file in peers.items():
            entrants[f"llama.cpp {name}"] = partial(runtimes.llama_bench, llama_bench, file, workload, threads)
        print_table(alternate(entrants, rounds))


@app.command()
def genai(folders: list[Path], prompt: int = Workload.prompt, threads: int = 2, rounds: int = 5) -> None:
    """ONNX folders in stock ONNX Runtime GenAI."""
    workload = Workload(prompt)
    entrants = {str(folder): partial(in_fresh_process, runtimes.genai, folder, workload, threads) for folder in folders}
    print_table(alternate(entrants, rounds))


@app.command()
def c_library(files: list[Path], prompt: int = 256, rounds: int = 5) -> None:
    """The C library beside the Python runtime, and the library's size."""
    with tempfile.TemporaryDirectory() as folder:
        sdk.write(LINUX[host_architecture()], Path(folder))
        library = Path(folder, sdk.LIBRARY)
        needed = re.findall(r"Shared library: \[(.*)\]", run("readelf", "-d", library).output)
        print(f"{library.name}: {library.stat().st_size / 1e6:.2f} MB, needs {', '.join(needed)}")
    entrants = {}
    for file in files:
        entrants[f"{file}, Python"] = partial(runtimes.python_runtime, file, Workload(prompt))
        entrants[f"{file}, C"] = partial(runtimes.c_library, file, Workload(prompt))
    print_table(alternate(entrants, rounds))


@app.command()
def cache(
    shape: Path,
    depth: Annotated[list[int] | None, Option(help=f"May repeat. Default: {_CACHE_DEPTHS}.")] = None,
    threads: int = 2,
    rounds: int = 7,
) -> None:
    """Milliseconds per token with the low-rank cache and with the full one, for a config.json."""
    depths = sorted(depth or _CACHE_DEPTHS)
    context = depths[-1] + _CACHE_TOKENS
    entrants = {}
    for name, kv_ratio in (("low-rank", DEFAULT_KV_RATIO), ("full", 0)):
        decoder = random_bundle(shape, Options(bits=2, ratio=DEFAULT_RATIO, kv_ratio=kv_ratio)).decoder
        engine = KernelEngine(decoder, threads, context)
        engine.feed([1] * context, 0, 1)  # pages that were never written would all be one page of zeros
        entrants[name] = partial(_milliseconds_per_token, engine, depths)
    print_table(alternate(entrants, rounds), digits=2)


def _milliseconds_per_token(engine: KernelEngine, depths: list[int]) -> Row:
    row = {}
    for depth in depths:
        start = time.perf_counter()
        for position in range(depth, depth + _CACHE_TOKENS):
            engine.feed([1], position, 1)
        row[f"{depth} deep"] = 1000 * (time.perf_counter() - start) / _CACHE_TOKENS
    return row


@app.command()
def responsiveness(file: Path, rounds: int = 7) -> None:
    """Start-up times, the cost of sampling, and decoding on crowded cores."""
    model = runtime_cpu.load(file, threads=2)
    eight_threads = KernelEngine(read_gguf(file).decoder, 8, _REPLY.context)  # `load` would cap them at the cores
    entrants = {
        "--help": partial(_command_seconds, "--help"),
        "run, to the first token": partial(_command_seconds, "run", file, "-p", "Hello", "-n", 1),
        "bench": partial(_decoding_rate, model),
        "generate, with sampling": partial(_generating_rate, model),
        "eight threads": partial(_decoding_rate, Model(eight_threads, model.vocabulary)),
        "beside a busy process": partial(_rate_beside_a_busy_process, model),
    }
    print_table(alternate(entrants, rounds), digits=2)


def _command_seconds(*arguments: object) -> Row:
    return {"seconds": run_ours("svdllm", *arguments).seconds}


def _decoding_rate(model: Model) -> Row:
    return {"tokens/s": time_unchecked(model, _REPLY)["decode_tokens_per_second"]}


def _generating_rate(model: Model) -> Row:
    start = time.perf_counter()
    tokens = [token for _ in range(_REPLY.repeats) for token in model.generate([1], _REPLY.generate, stop_ids=[])]
    return {"tokens/s": len(tokens) / (time.perf_counter() - start)}


def _rate_beside_a_busy_process(model: Model) -> Row:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return _decoding_rate(model)
        finally:
            neighbour.kill()


@app.command()
def commands(
    model: str,
    data: Annotated[Path, Option(help="The folder of calibration.txt and wikitext2-test.txt.")],
    context: Annotated[int, Option(help="Of `eval`.")] = 512,
) -> None:
    """Seconds that each command takes through each target, one run each. Exports are at `--effort none`."""
    arguments_of = {
        "inspect": [],
        "run": ["--raw", "-p", "The history of the bicycle begins", "-n", 64, "--seed", 0],
        "eval": ["--text", data / "wikitext2-test.txt", "--windows", 4, "--context", context],
        "bench": [],
    }
    table = {}
    for options in _EXPORTS:
        with tempfile.TemporaryDirectory() as folder:
            arguments = [model, *options.split(), "--effort", "none", "--calibration", data / "calibration.txt"]
            arguments += ["-o", Path(folder, "model"), "--json"]
            dry_run = run_ours("svdllm-export", *arguments, "--dry-run")
            export = run_ours("svdllm-export", *arguments)
            for output in export.json()["outputs"]:
                row = {"--dry-run": dry_run.seconds, "export": export.seconds}
                for command, own_arguments in arguments_of.items():
                    row[command] = run_ours("svdllm", command, output["path"], *own_arguments).seconds
                table[output["target"]] = row
    print_table(table)
