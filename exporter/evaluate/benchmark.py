"""Time an exported model, or a shape with random weights, over thread counts and depths."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

from exporter.allocate import placeholder
from exporter.job.options import Options
from runtime_cpu.errors import InputError
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import Figures
from runtime_cpu.ir.config import Config
from runtime_cpu.loading import open_bundle, open_model, read_figures
from runtime_cpu.model import Model
from runtime_cpu.text.vocabulary import Vocabulary
from targets.bench.estimate import estimates
from targets.bench.latency import matrices_per_token, measure_latency, memory_bandwidth, peak_rss_bytes, time_unchecked
from targets.bench.records import Benchmark, Run
from targets.bench.reference import KERNEL_TOLERANCE
from targets.bench.remote import bench_on
from targets.bench.runtimes import runtime_of
from targets.bench.transports import transport
from targets.bench.workload import Workload
from targets.gguf import file as gguf

_SLOWDOWN_BELOW = 0.97  # of the unfactored rate; any closer is noise


@dataclass(frozen=True)
class Subject:
    """What is timed: an export at a `path`, a `bundle` in memory, or a GGUF file, which is both."""

    figures: Figures
    tolerance: float
    path: Path | None
    bundle: Bundle | None

    @classmethod
    def of_export(cls, path: Path) -> Subject:
        runtime = runtime_of(path)
        bundle = runtime.read_bundle(path) if runtime.read_bundle else None
        return cls(read_figures(path), runtime.tolerance, path, bundle)

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Subject:
        return cls(gguf.predict(bundle), KERNEL_TOLERANCE, None, bundle)

    def open(self, threads: int | None, context: int) -> Model:
        if self.bundle:
            return open_bundle(self.bundle, threads, context)
        assert self.path
        return open_model(self.path, threads, context)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        if self.path:
            yield self.path
            return
        assert self.bundle
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.gguf")
            gguf.write(self.bundle, path)
            yield path


def _read_shape(path: Path) -> tuple[Config, bool]:
    """The config, and whether the head is tied."""
    from exporter.models.architecture import read_architecture

    architecture = read_architecture(path)
    return architecture.config, architecture.tied


def random_bundle(config_file: Path, options: Options) -> Bundle:
    """What an export with these options would hold, with even ranks and no tokenizer."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # keeps PyTorch out of the measured peak RAM
        config, tied = pool.submit(_read_shape, config_file).result()
    decoder = placeholder.random_decoder(config, tied, options)
    return Bundle(config_file.stem, decoder, Vocabulary(""), original_parameters=1)


def _combined(subject: Subject, runs: list[Run]) -> Benchmark:
    verified = all(run["verified"] for run in runs)
    return {**runs[0], "file_bytes": subject.figures["file_bytes"], "verified": verified, "runs": runs}


def _add_bandwidth(run: Run, bundle: Bundle) -> None:
    weight_bytes = sum(matrix.codes.size for matrix in matrices_per_token(bundle.decoder))
    bytes_per_token = weight_bytes + run["depth"] * run["kv_bytes_per_token"]
    bandwidth = memory_bandwidth(run["threads"])
    run["memory_bytes_per_second"] = bandwidth
    run["bandwidth_share"] = bytes_per_token * (run["decode_tokens_per_second"] or 0) / bandwidth


def _add_unfactored_rate(result: Benchmark, bundle: Bundle, workload: Workload) -> None:
    """Of the same formats with whole matrices and a full cache, on random weights."""
    decoder = placeholder.unfactored_decoder(bundle.decoder)
    if decoder is None:
        return
    model = open_bundle(replace(bundle, decoder=decoder), result["threads"], workload.context)
    rate = time_unchecked(model, replace(workload, prompt=1))["decode_tokens_per_second"]
    result["unfactored_decode_tokens_per_second"] = rate
    result["slowdown"] = (result["decode_tokens_per_second"] or 0) < _SLOWDOWN_BELOW * rate


def benchmark(subject: Subject, thread_counts: Sequence[int | None], workloads: Sequence[Workload]) -> Benchmark:
    """On this machine."""
    longest = max(workloads, key=lambda workload: workload.context)
    longest.require_fit(subject.figures["max_context"])
    long_threshold = subject.figures.get("long_threshold", 0)
    runs = []
    for threads in thread_counts:
        model = subject.open(threads, longest.context)
        runs += [measure_latency(model, workload, subject.tolerance, long_threshold) for workload in workloads]
        del model  # before the next is loaded
    peak = peak_rss_bytes()  # before the comparisons, which need memory of their own
    if subject.bundle:
        for run in runs:
            _add_bandwidth(run, subject.bundle)
    result = _combined(subject, runs)
    result["peak_rss_bytes"] = peak
    if subject.bundle:
        _add_unfactored_rate(result, subject.bundle, workloads[0])
    return result


def benchmark_on(
    address: str, subject: Subject, thread_counts: Sequence[int | None], workloads: Sequence[Workload]
) -> Benchmark:
    """On a device, or under emulation."""
    device = transport(address)
    with subject.on_disk() as path:
        result = _combined(subject, bench_on(device, path, thread_counts, workloads))
    if device.is_emulated and subject.bundle:
        result["estimates"] = estimates(subject.bundle.decoder)
    return result


def estimate(subject: Subject) -> Benchmark:
    if subject.bundle is None:
        raise InputError("estimates are for --target gguf files")
    return Benchmark(estimates=estimates(subject.bundle.decoder), file_bytes=subject.figures["file_bytes"], runs=[])
