"""Recognize a file of `--target llama.cpp`. Its second metadata value is our manifest, which llama.cpp ignores."""

import json
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime_cpu.figures import with_sizes

MANIFEST_KEY = "svdllm.manifest"
_HEADER_BYTES, _MOST_BYTES = 24, 1 << 24


def stock_manifest(path: Path) -> dict[str, Any] | None:
    """Read by hand, since the library's reader takes seconds over a vocabulary."""
    with suppress(OSError, ValueError, LookupError, TypeError, struct.error), path.open("rb") as file:

        def string(after: int) -> bytes:
            file.seek(after, 1)
            return file.read(min(*struct.unpack("<Q", file.read(8)), _MOST_BYTES))

        _, _, key, value = string(_HEADER_BYTES), string(4), string(0), string(4)
        if key == MANIFEST_KEY.encode():
            stock_figures(manifest := json.loads(value), 0)
            return manifest
    return None


def stock_figures(manifest: dict[str, Any], file_bytes: int) -> dict[str, Any]:
    return with_sizes(
        manifest["model"],
        file_bytes,
        manifest["kv_bytes_per_token"],
        weights_ram_bytes=file_bytes,
        runtime="stock llama.cpp, and the apps that are built on it",
    )
