"""The files and tensor names of an exported ONNX folder, and how to read what surrounds the graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from runtime_cpu.io.checksums import DIGESTS_FILE, is_unchanged, read_digests, require_unchanged, verify_folder
from runtime_cpu.io.failures import opening
from runtime_cpu.io.figures import Figures, with_sizes
from runtime_cpu.io.manifest import Manifest, parse_manifest
from runtime_cpu.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
GRAPH_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
MANIFEST_FILE = "svdllm.json"
GENAI_FILE = "genai_config.json"
GENAI_TOKENIZER_FILE = "tokenizer_module.json"
"""Settings that only GenAI reads, over those of tokenizer_config.json. Only some tokenizers need it."""
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = {TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, TEMPLATE_FILE}
FILES = {GRAPH_FILE, DATA_FILE, MANIFEST_FILE, GENAI_FILE, GENAI_TOKENIZER_FILE, DIGESTS_FILE, *TOKENIZER_FILES}

PAST = "past_key_values.%d.%s"
PRESENT = "present.%d.%s"
EARLIER_COUNT = "earlier_positions"
EARLIER_LOGITS = "earlier_logits"


def is_onnx_folder(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file()


def onnx_figures(manifest: Manifest, file_bytes: int) -> Figures:
    return with_sizes(
        manifest["model"],
        file_bytes=file_bytes,
        kv_bytes_per_token=manifest["kv_bytes_per_token"],
        weights_ram_bytes=manifest.get("weights_ram_bytes", file_bytes),
        runtime="stock ONNX Runtime and ONNX Runtime GenAI",
    )


def read_vocabulary(folder: Path, stop_ids: Sequence[int], special_tokens: Mapping[str, str]) -> Vocabulary:
    template = folder / TEMPLATE_FILE
    return Vocabulary(
        (folder / TOKENIZER_FILE).read_text(encoding="utf-8"),
        tuple(stop_ids),
        template.read_text(encoding="utf-8") if template.exists() else None,
        dict(special_tokens),
    )


def read_folder(folder: Path) -> tuple[Figures, Vocabulary]:
    with opening(folder):
        manifest = parse_manifest((folder / MANIFEST_FILE).read_bytes(), FORMAT_VERSION)
        file_bytes = sum(file.stat().st_size for file in folder.iterdir() if file.name in FILES)
        vocabulary = read_vocabulary(folder, manifest["stop_ids"], manifest["special_tokens"])
        return onnx_figures(manifest, file_bytes), vocabulary


def verify_onnx_folder(folder: Path) -> str:
    with opening(folder):
        return verify_folder(folder, editable=GENAI_FILE)


def verify_weights(folder: Path) -> None:
    """For loading, when ONNX Runtime is about to read them all anyway. An edited graph may bring its own weights."""
    with opening(folder):
        digests = read_digests(folder)
        if digests and is_unchanged(folder / GRAPH_FILE, digests):
            require_unchanged(folder / DATA_FILE, digests)
