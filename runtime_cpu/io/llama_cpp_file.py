"""Recognize a file of `--target llama.cpp`. Its second metadata value is our manifest, which llama.cpp ignores."""

from contextlib import suppress
from pathlib import Path

from runtime_cpu.io.checksums import verify_file
from runtime_cpu.io.failures import opening
from runtime_cpu.io.figures import Figures, with_sizes
from runtime_cpu.io.gguf_reader import leading_entries
from runtime_cpu.io.manifest import Manifest, parse_manifest

MANIFEST_KEY = "svdllm.manifest"
FORMAT_VERSION = 2
"""Version 1 has no checksum."""


def is_llama_cpp_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return MANIFEST_KEY in leading_entries(path)
    return False


def read_manifest(path: Path) -> Manifest:
    with opening(path):
        return parse_manifest(str(leading_entries(path)[MANIFEST_KEY].value), FORMAT_VERSION)


def verify_llama_cpp_file(path: Path) -> str:
    version = read_manifest(path).get("format_version", 1)
    with opening(path):
        return verify_file(path, expects_checksum=version > 1)


def llama_cpp_figures(manifest: Manifest, file_bytes: int) -> Figures:
    return with_sizes(
        manifest["model"],
        file_bytes=file_bytes,
        kv_bytes_per_token=manifest["kv_bytes_per_token"],
        weights_ram_bytes=file_bytes,
        runtime="stock llama.cpp, and the apps that are built on it",
    )
