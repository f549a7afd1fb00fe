"""Copy a model to a device, time it there, check its logits against this machine's, and clean up."""

import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import runtime_cpu
from runtime_cpu.errors import require
from runtime_cpu.loading import inspect, target_of
from targets.bench.latency import (
    TOLERANCE,
    Workload,
    latency_figures,
    likely_text,
    logit_error,
    random_ids,
    timed_feeds,
)
from targets.bench.payload import RUNNER, Payload, prepare
from targets.bench.sensors import read_sensors, sensor_figures
from targets.bench.transports import Adb, DeviceError, Transport

_CHECKED_PROMPT, _CHECKED_STEPS = 21, 3
_KERNEL_TOLERANCE = 0.03
_SPARE_BYTES = 10**7


def bench_on(device: Transport, model: Path, thread_counts: list[int | None], workloads: list[Workload]) -> list[dict]:
    """One run's figures for each number of threads and each workload. Under emulation there are no times."""
    figures, target = inspect(model), target_of(model)
    require(target in ("gguf", "onnx"), "only --target gguf files and onnx folders can be timed on a device")
    require(target == "gguf" or not isinstance(device, Adb), "an ONNX folder can be timed over ssh, but not over adb")
    longest = max(workload.context for workload in workloads)
    require(longest <= figures["max_context"], f"this needs {longest} tokens of context, of {figures['max_context']}")
    require(all(count is None or count > 0 for count in thread_counts), "the number of threads must be positive")
    with tempfile.TemporaryDirectory() as scratch:
        payload = prepare(model, device.architecture(), Path(scratch))
        with _installed(device, payload) as folder:
            visit = _Visit(device, folder, payload, model, Path(scratch))
            return [visit.run(threads, workload, figures) for threads in thread_counts for workload in workloads]


@contextmanager
def _installed(device: Transport, payload: Payload) -> Iterator[str]:
    needed = sum(path.stat().st_size for path in payload.files.values()) + _SPARE_BYTES
    free = 1024 * int(device.run(f"df -Pk {device.folder}", "checking the disk").split("%")[-2].split()[-2])
    if free < needed:
        raise DeviceError(f"no space on {device.name}: this takes {needed / 1e6:.0f} MB, and {free / 1e6:.0f} are free")
    folder = device.run(f"mktemp -d {device.folder}/svdllm-XXXXXX", "making a folder").strip().rpartition("\n")[2]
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


class _Visit:
    def __init__(self, device: Transport, folder: str, payload: Payload, model: Path, scratch: Path) -> None:
        self._device, self._folder, self._payload, self._model, self._scratch = device, folder, payload, model, scratch

    def run(self, threads: int | None, workload: Workload, model_figures: dict[str, Any]) -> dict[str, Any]:
        device, emulated = self._device, bool(self._device.launcher)
        count = min(_CHECKED_PROMPT + _CHECKED_STEPS, model_figures["max_context"])
        checked = [(0, count - _CHECKED_STEPS), *((at, at + 1) for at in range(count - _CHECKED_STEPS, count))]
        host = runtime_cpu.load(self._model, context=count).engine
        ids = likely_text(host, count)[0] + random_ids(host.vocab, workload.context)
        wanted = np.concatenate([host.feed(ids[start:stop], start, 1) for start, stop in checked])
        del host
        feeds = [(*feed, 1) for feed in checked] + [(*feed, 0) for feed in timed_feeds(workload) if not emulated]
        np.concatenate([[len(ids)], ids, np.ravel(feeds)]).astype("<i4").tofile(self._scratch / "schedule")
        device.send(self._scratch / "schedule", f"{self._folder}/schedule")

        before = read_sensors(device)
        words = [*device.launcher, f"./{RUNNER}", str(threads or 0), "schedule", "logits", *self._payload.arguments]
        output = device.run(f"cd {shlex.quote(self._folder)} && {shlex.join(words)}", "running the model")
        sensors, lines = (
            sensor_figures(before, read_sensors(device)),
            [line.partition(" ") for line in output.splitlines()],
        )
        said, seconds = {key: value for key, _, value in lines}, [float(x) for key, _, x in lines if key == "seconds"]
        device.receive(f"{self._folder}/logits", self._scratch / "logits")
        logits = np.fromfile(self._scratch / "logits", "<f4")
        if "peak" not in said or logits.size != wanted.size:
            raise DeviceError(f"the link to {device.name} dropped before the run had finished")
        error = logit_error(logits.reshape(wanted.shape), wanted)
        figures = {
            "device": device.name,
            "engine": self._payload.engine.format(said["engine"]),
            "threads": int(said["threads"]),
            "emulated": emulated,
            "kv_bytes_per_token": model_figures["kv_bytes_per_token"],
            "logit_error": error,
            "verified": error <= (TOLERANCE if self._model.is_dir() else _KERNEL_TOLERANCE),
        }
        if emulated:
            return figures | dict.fromkeys(("prefill_tokens_per_second", "decode_tokens_per_second", "peak_rss_bytes"))
        return (
            figures
            | latency_figures(workload, seconds[len(checked) :])
            | sensors
            | {"peak_rss_bytes": 1024 * int(said["peak"])}
        )
