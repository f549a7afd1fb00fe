"""The files and tensor names of an exported ONNX folder, and how to read what surrounds the graph."""

import json
from pathlib import Path
from typing import Any

from runtime_cpu.errors import InputError, require
from runtime_cpu.io.figures import with_sizes
from runtime_cpu.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
GRAPH_FILE, DATA_FILE, MANIFEST_FILE = "model.onnx", "model.onnx.data", "svdllm.json"
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, TEMPLATE_FILE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
GENAI_FILE = "genai_config.json"
FILES = {GRAPH_FILE, DATA_FILE, MANIFEST_FILE, TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, TEMPLATE_FILE, GENAI_FILE}

PAST, PRESENT = "past_key_values.%d.%s", "present.%d.%s"
EARLIER_COUNT, EARLIER_LOGITS = "earlier_positions", "earlier_logits"


def holds_only_an_export(folder: Path) -> bool:
    return folder.is_dir() and all(entry.name in FILES for entry in folder.iterdir())


def figures(manifest: dict[str, Any], file_bytes: int) -> dict[str, Any]:
    return with_sizes(
        manifest["model"],
        file_bytes,
        manifest["kv_bytes_per_token"],
        weights_ram_bytes=manifest["weights_ram_bytes"],
        runtime="stock ONNX Runtime and ONNX Runtime GenAI",
    )


def read_vocabulary(folder: Path, manifest: dict[str, Any]) -> Vocabulary:
    template = folder / TEMPLATE_FILE
    return Vocabulary(
        (folder / TOKENIZER_FILE).read_text(encoding="utf-8"),
        tuple(manifest["stop_ids"]),
        template.read_text(encoding="utf-8") if template.exists() else None,
        dict(manifest["special_tokens"]),
    )


def read_folder(folder: Path) -> tuple[dict[str, Any], Vocabulary]:
    """The folder's figures and its vocabulary."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        version = manifest["format_version"]
        require(version == FORMAT_VERSION, f"its format version is {version}; this release reads {FORMAT_VERSION}")
        size = sum(file.stat().st_size for file in folder.iterdir() if file.name in FILES)
        return figures(manifest, size), read_vocabulary(folder, manifest)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"cannot open {folder}: {error}") from error
