"""One timed run in each runtime, with the same columns: tokens per second, and MB."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import runtime_cpu
from benchmarks.programs import THIS_CHECKOUT, run, run_ours
from benchmarks.tables import Row
from runtime_cpu.loading import read_figures
from targets.bench.latency import peak_rss_bytes, time_unchecked
from targets.bench.remote import bench_on
from targets.bench.transports import Transport
from targets.bench.workload import Workload


def _rates(figures: Mapping) -> Row:
    return {phase: figures[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode")}


def svdllm_bench(subject: Sequence[str], workload: Workload, threads: int, checkout: Path = THIS_CHECKOUT) -> Row:
    """`subject` is a file, or `--shape` and its options."""
    options = ["--prompt", workload.prompt, "--generate", workload.generate, "--depth", workload.depth]
    options += ["--repeats", workload.repeats, "--threads", threads, "--json"]
    figures = run_ours("svdllm", "bench", *subject, *options, checkout=checkout).json()
    row = {"MB": figures["file_bytes"] / 1e6, **_rates(figures), "peak RAM, MB": figures["peak_rss_bytes"] / 1e6}
    if "bandwidth_share" in figures:
        row["% of bandwidth"] = 100 * figures["bandwidth_share"]
    return row


def llama_bench(program: Path, file: Path, workload: Workload, threads: int) -> Row:
    options = ["-p", workload.prompt, "-n", workload.generate, "-d", workload.depth, "-r", workload.repeats]
    prefill, decode = run(program, "-m", file, *options, "-t", threads, "-o", "json").json()
    return {"MB": file.stat().st_size / 1e6, "prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}


def python_runtime(file: Path, workload: Workload) -> Row:
    return _rates(time_unchecked(runtime_cpu.load(file), workload))


def c_library(file: Path, workload: Workload) -> Row:
    [measured] = bench_on(Transport(), file, [None], [workload])
    figures = read_figures(file)
    cache_bytes = workload.context * figures["kv_bytes_per_token"]
    predicted_bytes = figures["weights_ram_bytes"] + figures["working_ram_bytes"] + cache_bytes
    return _rates(measured) | {"peak RAM, MB": measured["peak_rss_bytes"] / 1e6, "predicted, MB": predicted_bytes / 1e6}


def genai(folder: Path, workload: Workload, threads: int) -> Row:
    """Call it in a fresh process, since it reports that process's peak RAM."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    start = time.perf_counter()
    model = onnxruntime_genai.Model(config)
    load_seconds = time.perf_counter() - start

    length = workload.prompt + workload.generate + 2  # so that the last timed token does not end the sequence
    for _ in range(2):  # the first round warms up
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(max_length=length, min_length=length, do_sample=False, top_k=1)
        generator = onnxruntime_genai.Generator(model, settings)
        start = time.perf_counter()
        generator.append_tokens(list(range(100, 100 + workload.prompt)))
        generator.generate_next_token()
        prefilled = time.perf_counter()
        for _ in range(workload.generate):
            generator.generate_next_token()
        end = time.perf_counter()
    return {
        "MB": sum(file.stat().st_size for file in folder.iterdir()) / 1e6,
        "prefill": workload.prompt / (prefilled - start),
        "decode": workload.generate / (end - prefilled),
        "peak RAM, MB": peak_rss_bytes() / 1e6,
        "load, s": load_seconds,
    }
