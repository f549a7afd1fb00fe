"""What goes to a device: a runner built for it, the model, and for ONNX the stock runtime's library."""

import hashlib
import json
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from platformdirs import user_cache_path

from runtime_cpu.errors import require
from runtime_cpu.io.failures import opening
from runtime_cpu.io.files import put_in_place, scratch_beside
from runtime_cpu.io.onnx_folder import DATA_FILE, GENAI_FILE, GRAPH_FILE
from runtime_cpu.native.instruction_sets import host_architecture
from targets.sdk.folder import build_inputs, cross_compile, write_sources
from targets.sdk.platforms import LINUX, Platform

RUNNER = "runner"
_SOURCES = Path(__file__).with_name("c")
_RUNTIME = "onnxruntime/capi/libonnxruntime.so.*"


@dataclass(frozen=True)
class Payload:
    files: dict[str, Path]
    """By their names on the device."""
    arguments: list[str]
    engine: str
    """Its name, with {} where the runner's own report goes."""


def gguf_payload(model: Path, architecture: str, scratch: Path) -> Payload:
    write_sources(_platform(architecture), scratch / "sdk")
    runner = _runner(scratch / "sdk", f"{architecture}-linux-musl", "gguf.c", "-static")
    return Payload({RUNNER: runner, "model.gguf": model}, ["model.gguf"], "C library ({})")


def onnx_payload(model: Path, architecture: str, scratch: Path) -> Payload:
    platform = _platform(architecture)
    with opening(model):
        genai = json.loads((model / GENAI_FILE).read_bytes())["model"]
        cache_shape = [genai["decoder"][key] for key in ("num_hidden_layers", "num_key_value_heads", "head_size")]
        sizes = [str(int(size)) for size in (genai["vocab_size"], *cache_shape)]
    write_sources(platform, scratch / "sdk")
    files = {
        RUNNER: _runner(scratch / "sdk", platform.linked_for or "", "onnx.c", "-ldl"),
        "runtime.so": _onnx_runtime(architecture),
        GRAPH_FILE: model / GRAPH_FILE,
        DATA_FILE: model / DATA_FILE,
    }
    return Payload(files, [GRAPH_FILE, "./runtime.so", *sizes], "ONNX Runtime {}")


def _platform(architecture: str) -> Platform:
    require(architecture in LINUX, f"the device is {architecture}, and the kernels need {' or '.join(LINUX)}")
    return LINUX[architecture]


def _runner(sdk: Path, target: str, backend: str, linking: str) -> Path:
    """Built once for each version of its sources."""
    key = hashlib.sha256(f"{target} {backend}".encode())
    for source in (*sorted(sdk.glob("*/*")), *sorted(_SOURCES.iterdir())):
        key.update(source.read_bytes())
    path = user_cache_path("svdllm") / f"{RUNNER}-{key.hexdigest()[:16]}"
    if not path.exists():
        with scratch_beside(path) as draft:
            sources = [str(_SOURCES / name) for name in ("runner.c", backend)]
            cross_compile(target, draft, *sources, *build_inputs(sdk), linking)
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
            with zipfile.ZipFile(_download_wheel(installed.version, architecture, draft.parent)) as wheel:
                library = next(name for name in wheel.namelist() if Path(name).match(_RUNTIME))
                draft.write_bytes(wheel.read(library))
            put_in_place(draft, path)
    return path


def _download_wheel(version: str, architecture: str, folder: Path) -> Path:
    pip = [sys.executable, "-P", "-m", "pip"]
    options = ["--platform", f"manylinux_2_28_{architecture}", "--no-deps", "--only-binary=:all:", "-d", str(folder)]
    result = subprocess.run([*pip, "download", f"onnxruntime=={version}", *options], capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"pip cannot fetch ONNX Runtime for {architecture}: {result.stderr.strip()[-300:]}")
    return next(folder.glob("*.whl"))
