"""Recognize a file of `--target llama.cpp`. Its second metadata value is our manifest, which llama.cpp ignores."""

import json
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime_cpu.errors import InputError
from runtime_cpu.io.figures import with_sizes

MANIFEST_KEY = "svdllm.manifest"
_HEADER_BYTES, _MOST_BYTES = 24, 1 << 24


def _second_entry(path: Path) -> tuple[bytes, bytes]:
    """Its key and its value. Read by hand, since the library's reader takes seconds over a vocabulary."""
    with path.open("rb") as file:

        def string(after: int) -> bytes:
            file.seek(after, 1)
            return file.read(min(*struct.unpack("<Q", file.read(8)), _MOST_BYTES))

        _, _, key, value = string(_HEADER_BYTES), string(4), string(0), string(4)
        return key, value


def is_llama_cpp_file(path: Path) -> bool:
    with suppress(OSError, ValueError, struct.error):
        return _second_entry(path)[0] == MANIFEST_KEY.encode()
    return False


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        llama_cpp_figures(manifest := json.loads(_second_entry(path)[1]), 0)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"cannot open {path}: its {MANIFEST_KEY} is damaged ({error})") from error
    return manifest


def llama_cpp_figures(manifest: dict[str, Any], file_bytes: int) -> dict[str, Any]:
    return with_sizes(
        manifest["model"],
        file_bytes,
        manifest["kv_bytes_per_token"],
        weights_ram_bytes=file_bytes,
        runtime="stock llama.cpp, and the apps that are built on it",
    )
