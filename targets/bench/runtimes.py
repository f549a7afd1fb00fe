"""How benchmarks differ by target."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.loading import target_of
from targets.bench.payload import Payload, gguf_payload, onnx_payload
from targets.bench.reference import KERNEL_TOLERANCE, STOCK_TOLERANCE


@dataclass(frozen=True)
class Runtime:
    tolerance: float
    """The logit error up to which a run is verified."""
    payload: Callable[[Path, str, Path], Payload] | None = None
    """What runs it on a device, given the model, the device's architecture and a scratch folder."""
    runs_on_android: bool = False
    read_bundle: Callable[[Path], Bundle] | None = None
    """Where the file's matrices are those that a token reads, so that they give its bandwidth and estimates."""


_RUNTIMES = {
    "gguf": Runtime(KERNEL_TOLERANCE, gguf_payload, runs_on_android=True, read_bundle=read_gguf),
    "onnx": Runtime(STOCK_TOLERANCE, onnx_payload),
    "hf": Runtime(KERNEL_TOLERANCE),
}


def runtime_of(model: Path) -> Runtime:
    return _RUNTIMES.get(target_of(model), Runtime(STOCK_TOLERANCE))
