"""Time an exported model, or a shape with random weights, over thread counts and depths."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from exporter.options import Options
from exporter.planning import Shape, plan_ratio
from exporter.stand_in import random_matrices, stand_in
from runtime_cpu.description import Bundle
from runtime_cpu.gguf_file import read_gguf
from runtime_cpu.loading import inspect, open_bundle, open_model
from runtime_cpu.vocabulary import Vocabulary
from targets import gguf
from targets.latency import Workload, measure_latency, memory_bandwidth, peak_rss_bytes, weight_bytes_per_token


def _read_shape(path: Path) -> Shape:
    from exporter.architecture import read_architecture

    architecture = read_architecture(path)
    return Shape(architecture.config, architecture.blocks, architecture.tied)


def random_bundle(config: Path, options: Options) -> Bundle:
    """What an export with these options would hold, with even ranks and no tokenizer."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # keeps PyTorch out of the measured peak RAM
        shape = pool.submit(_read_shape, config).result()
    return Bundle(
        config.stem, stand_in(shape.config, plan_ratio(shape, options), random_matrices(0)), Vocabulary(""), 1
    )


def benchmark(subject: Path | Bundle, thread_counts: list[int | None], workloads: list[Workload]) -> dict[str, Any]:
    """The first run's figures stand at the top level, and every run's under `runs`."""
    if isinstance(subject, Bundle):
        size = gguf.size(subject)
    elif subject.is_dir():
        size = inspect(subject)["file_bytes"]
    else:
        path, subject = subject, read_gguf(subject)
        size = path.stat().st_size
    load = partial(open_bundle, subject) if isinstance(subject, Bundle) else partial(open_model, subject)
    context, runs = max(workload.context for workload in workloads), []
    for threads in thread_counts:
        model = load(threads, context)
        runs += [measure_latency(model, workload) for workload in workloads]
        del model
    shared = {"file_bytes": size, "peak_rss_bytes": peak_rss_bytes(), "verified": all(run["verified"] for run in runs)}
    if isinstance(subject, Bundle):
        weights = weight_bytes_per_token(subject.decoder)
        for run in runs:  # after the peak is taken, since the probe needs a large buffer
            run["memory_bytes_per_second"] = limit = memory_bandwidth(run["threads"])
            read = weights + run["depth"] * run["kv_bytes_per_token"]
            run["bandwidth_share"] = read * run["decode_tokens_per_second"] / limit
    return {**runs[0], **shared, "runs": runs}
