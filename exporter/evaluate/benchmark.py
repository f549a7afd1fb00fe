"""Time an exported model, or a shape with random weights, over thread counts and depths."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from exporter.allocate.placeholder import placeholder_decoder, random_decoder, random_matrices
from exporter.allocate.shape import ModelShape
from exporter.job.options import Options
from exporter.models.layout import Form, layout_of
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.loading import inspect, open_bundle, open_model, target_of
from runtime_cpu.text.vocabulary import Vocabulary
from targets.bench.estimate import estimates
from targets.bench.latency import Workload, matrices_per_token, measure_latency, memory_bandwidth, peak_rss_bytes
from targets.bench.remote import bench_on
from targets.bench.transports import transport
from targets.gguf import file as gguf

_NOISE = 0.97


def _read_shape(path: Path) -> ModelShape:
    from exporter.models.architecture import read_architecture

    architecture = read_architecture(path)
    return ModelShape(architecture.config, architecture.tied)


def random_bundle(config: Path, options: Options) -> Bundle:
    """What an export with these options would hold, with even ranks and no tokenizer."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # keeps PyTorch out of the measured peak RAM
        shape = pool.submit(_read_shape, config).result()
    return Bundle(
        config.stem,
        random_decoder(shape.config, shape.tied, options),
        Vocabulary(""),
        1,
    )


def _combined(runs: list[dict[str, Any]], **shared: Any) -> dict[str, Any]:
    """The first run's figures stand at the top level, and every run's under `runs`."""
    return {**runs[0], **shared, "verified": all(run["verified"] for run in runs), "runs": runs}


def _own_bundle(path: Path) -> Bundle | None:
    """Of a file that our kernels run."""
    return read_gguf(path) if target_of(path) == "gguf" else None


def benchmark(subject: Path | Bundle, thread_counts: list[int | None], workloads: list[Workload]) -> dict[str, Any]:
    if isinstance(subject, Bundle):
        size = gguf.size(subject)
    else:
        path, subject = subject, _own_bundle(subject) or subject
        size = path.stat().st_size if path.is_file() else inspect(path)["file_bytes"]
    load = partial(open_bundle, subject) if isinstance(subject, Bundle) else partial(open_model, subject)
    context, runs = max(workload.context for workload in workloads), []
    for threads in thread_counts:
        model = load(threads, context)
        runs += [measure_latency(model, workload) for workload in workloads]
        del model
    shared: dict[str, Any] = {"file_bytes": size, "peak_rss_bytes": peak_rss_bytes()}
    if isinstance(subject, Bundle):  # after the peak is taken, since these need memory of their own
        weights = sum(matrix.codes.size for matrix in matrices_per_token(subject.decoder))
        for run in runs:
            run["memory_bytes_per_second"] = limit = memory_bandwidth(run["threads"])
            read = weights + run["depth"] * run["kv_bytes_per_token"]
            run["bandwidth_share"] = read * run["decode_tokens_per_second"] / limit
        shared |= _beside_unfactored(subject, runs[0], workloads[0])
    return _combined(runs, **shared)


def _beside_unfactored(bundle: Bundle, run: dict[str, Any], workload: Workload) -> dict[str, Any]:
    """The same formats with whole matrices and a full cache, on random weights."""
    layout, config = layout_of(bundle.decoder), bundle.decoder.config
    if not layout.factored:
        return {}
    blocks = tuple({name: Form(form.format) for name, form in forms.items()} for forms in layout.blocks)
    whole = placeholder_decoder(config, replace(layout, blocks=blocks, cache=config.full_cache), random_matrices(0))
    model = open_bundle(replace(bundle, decoder=whole), run["threads"], workload.context)
    rate = measure_latency(model, replace(workload, prompt=1))["decode_tokens_per_second"]
    return {"unfactored_decode_tokens_per_second": rate, "slowdown": run["decode_tokens_per_second"] < _NOISE * rate}


def benchmark_on(
    address: str, subject: Path | Bundle, thread_counts: list[int | None], workloads: list[Workload]
) -> dict:
    """On a device, under emulation, or by `estimate` alone."""
    device = None if address == "estimate" else transport(address)
    bundle, shared = subject if isinstance(subject, Bundle) else _own_bundle(subject), dict[str, Any]()
    if bundle and (device is None or device.launcher):
        shared["estimates"] = estimates(bundle.decoder)
    shared["file_bytes"] = gguf.size(subject) if isinstance(subject, Bundle) else inspect(subject)["file_bytes"]
    if device is None:
        require(bundle, "estimates are for --target gguf files")
        return {**shared, "runs": []}
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(subject, Bundle):
            gguf.write(subject, subject := Path(scratch, "model.gguf"))
        return _combined(bench_on(device, subject, thread_counts, workloads), **shared)
