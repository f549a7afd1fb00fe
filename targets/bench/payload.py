"""What goes to a device: a runner built for it, the model, and for ONNX the stock runtime's library."""

import hashlib
import json
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from runtime_cpu.errors import require
from runtime_cpu.io.files import put_in_place, scratch_beside
from runtime_cpu.io.onnx_folder import DATA_FILE, GENAI_FILE, GRAPH_FILE
from runtime_cpu.native.instruction_sets import host_architecture
from targets.sdk.folder import build_inputs, cross_compile, write_sources
from targets.sdk.platforms import LINUX

RUNNER = "runner"
_SOURCES = Path(__file__).with_name("c")
_RUNTIME = "onnxruntime/capi/libonnxruntime.so.*"


@dataclass(frozen=True)
class Payload:
    files: dict[str, Path]
    """By their names on the device."""
    arguments: list[str]
    engine: str


def prepare(model: Path, architecture: str, scratch: Path) -> Payload:
    require(architecture in LINUX, f"the device is {architecture}, and the kernels need {' or '.join(LINUX)}")
    write_sources(LINUX[architecture], scratch / "sdk")
    if not model.is_dir():
        runner = _runner(scratch / "sdk", f"{architecture}-linux-musl", "gguf.c", "-static")
        return Payload({RUNNER: runner, "model.gguf": model}, ["model.gguf"], "C library ({})")
    runner = _runner(scratch / "sdk", LINUX[architecture].linked_for or "", "onnx.c", "-ldl")
    settings = json.loads((model / GENAI_FILE).read_bytes())["model"]
    sizes = [settings["decoder"][key] for key in ("num_hidden_layers", "num_key_value_heads", "head_size")]
    files = {RUNNER: runner, "runtime.so": _onnx_runtime(architecture)} | {
        n: model / n for n in (GRAPH_FILE, DATA_FILE)
    }
    return Payload(files, [GRAPH_FILE, "./runtime.so", *map(str, [settings["vocab_size"], *sizes])], "ONNX Runtime {}")


def _runner(sdk: Path, target: str, backend: str, linking: str) -> Path:
    """Built once for each version of its sources."""
    key = hashlib.sha256(f"{target} {backend}".encode())
    for source in (*sorted(sdk.glob("*/*")), *sorted(_SOURCES.iterdir())):
        key.update(source.read_bytes())
    path = user_cache_path("svdllm") / f"{RUNNER}-{key.hexdigest()[:16]}"
    if not path.exists():
        with scratch_beside(path) as draft:
            cross_compile(
                target, draft, str(_SOURCES / "runner.c"), str(_SOURCES / backend), *build_inputs(sdk), linking
            )
            put_in_place(draft, path)
    return path


def _onnx_runtime(architecture: str) -> Path:
    """The library of the installed wheel, or of the same release's wheel for the device, which pip fetches once."""
    installed = distribution("onnxruntime")
    if sys.platform == "linux" and architecture == host_architecture():
        return next(Path(str(installed.locate_file(""))).glob(_RUNTIME))
    path = user_cache_path("svdllm") / f"libonnxruntime-{installed.version}-{architecture}.so"
    if not path.exists():
        with scratch_beside(path) as draft:
            wanted = [f"onnxruntime=={installed.version}", "--platform", f"manylinux_2_28_{architecture}", "--no-deps"]
            command: list[Any] = [
                sys.executable,
                "-P",
                "-m",
                "pip",
                "download",
                *wanted,
                "--only-binary=:all:",
                "-d",
                draft.parent,
            ]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise OSError(f"pip cannot fetch ONNX Runtime for {architecture}: {result.stderr.strip()[-300:]}")
            with zipfile.ZipFile(next(draft.parent.glob("*.whl"))) as wheel:
                draft.write_bytes(wheel.read(next(name for name in wheel.namelist() if Path(name).match(_RUNTIME))))
            put_in_place(draft, path)
    return path
