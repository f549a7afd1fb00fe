"""Copy a model to a device, time it there, check its logits against this machine's, and clean up."""

import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import InputError, require
from runtime_cpu.loading import open_model, read_figures
from targets.bench.payload import RUNNER, Payload
from targets.bench.records import Run
from targets.bench.reference import SAMPLED_LOGITS, Agreement, Reference, logit_stride
from targets.bench.runtimes import runtime_of
from targets.bench.sensors import read_sensors, sensor_figures
from targets.bench.transports import DeviceError, Transport
from targets.bench.workload import Feed, Workload

_EMULATED_PROMPT = 21
_EMULATED_STEPS = 3
_MAX_THREADS = 1024
_SPARE_BYTES = 10**7


@dataclass(frozen=True)
class _Job:
    """A workload as the runner takes it, and the logits that this machine got."""

    workload: Workload
    feeds: list[Feed]
    schedule: bytes
    wanted: NDArray


@dataclass(frozen=True)
class _Output:
    """What the runner printed and saved."""

    engine: str
    threads: int
    seconds: list[float]
    peak_rss_bytes: int
    logits: NDArray


def bench_on(
    device: Transport, model: Path, thread_counts: Sequence[int | None], workloads: Sequence[Workload]
) -> list[Run]:
    """One run for each number of threads and each workload. Under emulation there are no times."""
    figures = read_figures(model)
    runtime = runtime_of(model)
    if runtime.payload is None:
        raise InputError("only --target gguf files and onnx folders can be timed on a device")
    require(runtime.runs_on_android or not device.is_android, "this model can be timed over ssh, but not over adb")
    require(all(count is None or count > 0 for count in thread_counts), "the number of threads must be positive")
    if device.is_emulated:
        workloads = [_shortened(workload) for workload in workloads]
    for workload in workloads:
        workload.require_fit(figures["max_context"])

    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        payload = runtime.payload(model, device.architecture(), Path(scratch))
        jobs = [_job(model, workload, figures.get("long_threshold", 0), device.is_emulated) for workload in workloads]
        logits_bytes = max(4 * SAMPLED_LOGITS * len(job.wanted) for job in jobs)
        with _installed(device, payload, _SPARE_BYTES + logits_bytes) as folder:
            runner = _Runner(device, folder, payload, Path(scratch))
            for threads in thread_counts:
                runs += [_measure(device, runner, job, threads, runtime.tolerance) for job in jobs]
    for run in runs:
        run["kv_bytes_per_token"] = figures["kv_bytes_per_token"]
    return runs


def _shortened(workload: Workload) -> Workload:
    """Emulation is slow and times nothing, so a few tokens at the depth that was asked for will do."""
    prompt = min(workload.prompt, _EMULATED_PROMPT)
    generate = min(workload.generate, _EMULATED_STEPS)
    return Workload(prompt, generate, workload.depth, repeats=1)


def _job(model: Path, workload: Workload, long_threshold: int, emulated: bool) -> _Job:
    """c/runner.c describes the schedule."""
    engine = open_model(model, None, workload.context).engine
    reference = Reference.compute(engine, workload, long_threshold)
    feeds = workload.feeds(warm_up=not emulated)
    numbers = np.concatenate([[logit_stride(engine.vocab), len(reference.ids)], reference.ids, np.ravel(feeds)])
    return _Job(workload, feeds, numbers.astype("<i4").tobytes(), reference.wanted(feeds))


def _free_bytes(device: Transport) -> int:
    listing = device.run(f"df -Pk {device.folder}", "checking the disk")
    up_to_last_percent = listing.split("%")[-2]  # … available capacity%
    return 1024 * int(up_to_last_percent.split()[-2])


@contextmanager
def _installed(device: Transport, payload: Payload, spare_bytes: int) -> Iterator[str]:
    """A new folder on the device that holds the payload."""
    needed = sum(path.stat().st_size for path in payload.files.values()) + spare_bytes
    free = _free_bytes(device)
    if free < needed:
        raise DeviceError(f"no space on {device.name}: this takes {needed / 1e6:.0f} MB, and {free / 1e6:.0f} are free")
    folder = device.last_line(f"mktemp -d {device.folder}/svdllm-XXXXXX", "making a folder")
    if not Path(folder).name.startswith("svdllm-"):  # it is about to be removed whole
        raise DeviceError(f"making a folder failed on {device.name}: {folder[-200:]!r}")
    try:
        for name, path in payload.files.items():
            device.send(path, f"{folder}/{name}")
        device.run(f"chmod 700 {shlex.quote(f'{folder}/{RUNNER}')}", "copying the runner")
        yield folder
    finally:
        try:
            device.run(f"rm -rf {shlex.quote(folder)}", "cleaning up")
        except DeviceError:
            print(f"warning: {folder!r} is left on {device.name}", file=sys.stderr)


@dataclass(frozen=True)
class _Runner:
    """The program in c/, installed in a device's `folder`."""

    device: Transport
    folder: str
    payload: Payload
    scratch: Path

    def run(self, job: _Job, threads: int | None) -> _Output:
        device = self.device
        (self.scratch / "schedule").write_bytes(job.schedule)
        device.send(self.scratch / "schedule", f"{self.folder}/schedule")
        thread_count = min(threads or 0, _MAX_THREADS)
        words = [*device.launcher, f"./{RUNNER}", str(thread_count), "schedule", "logits", *self.payload.arguments]
        printed = device.run(f"cd {shlex.quote(self.folder)} && {shlex.join(words)}", "running the model")
        device.receive(f"{self.folder}/logits", self.scratch / "logits")
        logits = np.fromfile(self.scratch / "logits", "<f4")

        values: dict[str, list[str]] = {}
        for line in printed.splitlines():
            key, _, value = line.partition(" ")
            values.setdefault(key, []).append(value)
        is_whole = "peak" in values and len(values.get("seconds", ())) == len(job.feeds)
        if not is_whole or logits.size != job.wanted.size:
            raise DeviceError(f"the link to {device.name} dropped before the run had finished")
        return _Output(
            engine=self.payload.engine.format(values["engine"][-1]),
            threads=int(values["threads"][-1]),
            seconds=[float(value) for value in values["seconds"]],
            peak_rss_bytes=1024 * int(values["peak"][-1]),
            logits=logits.reshape(job.wanted.shape),
        )


def _measure(device: Transport, runner: _Runner, job: _Job, threads: int | None, tolerance: float) -> Run:
    readings_before = read_sensors(device)
    output = runner.run(job, threads)
    sensors = sensor_figures(readings_before, read_sensors(device))
    agreement = Agreement.of(output.logits, job.wanted)
    run = Run(
        device=device.name,
        engine=output.engine,
        threads=output.threads,
        depth=job.workload.depth,
        emulated=device.is_emulated,
        logit_error=agreement.error,
        verified=agreement.is_within(tolerance),
    )
    if device.is_emulated:
        return {**run, "prefill_tokens_per_second": None, "decode_tokens_per_second": None, "peak_rss_bytes": None}
    return {**run, **job.workload.latency(output.seconds), **sensors, "peak_rss_bytes": output.peak_rss_bytes}
