"""Write the graph, its weights, and the files that GenAI and tokenizer libraries read beside it."""

import json
from pathlib import Path

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.checksums import digests_bytes, write_digests
from runtime_cpu.io.figures import Figures, cached_numbers, describe
from runtime_cpu.io.manifest import Manifest
from runtime_cpu.io.onnx_folder import (
    DATA_FILE,
    FILES,
    FORMAT_VERSION,
    GENAI_FILE,
    GRAPH_FILE,
    MANIFEST_FILE,
    PAST,
    PRESENT,
    is_onnx_folder,
    onnx_figures,
    read_folder,
)
from targets.onnx.decoder import build
from targets.onnx.graph import Graph
from targets.onnx.tokenizer import text_differences, tokenizer_files
from targets.replacing import is_untouched_folder
from targets.target import Target

GENAI_CONTEXT = 4096
"""GenAI allocates its whole cache at once, so its default length is bounded. Apps can raise `max_length`."""


def _cache_names(prefix: str, pattern: str) -> dict[str, str]:
    return {f"{prefix}_{kind}_names": pattern.replace("%s", kind) for kind in ("key", "value")}


def _genai_search(context: int) -> dict[str, object]:
    return {
        "max_length": min(context, GENAI_CONTEXT),
        "past_present_share_buffer": True,
        "do_sample": False,
        "temperature": 0.7,
        "top_k": 40,
        "top_p": 0.95,
    }


def _genai_config(bundle: Bundle) -> dict[str, object]:
    config = bundle.decoder.config
    cache = bundle.decoder.blocks[0].cache_shape
    stop_ids = list(bundle.vocabulary.stop_ids) or [0]  # GenAI cannot do without one
    # Past LongRoPE's threshold the cached keys need rotating again, which GenAI would not do.
    context = config.attention.rope.long_threshold or config.max_positions
    inputs = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
    model = {
        "type": "decoder",
        "vocab_size": config.vocab,
        "context_length": context,
        "bos_token_id": (bundle.vocabulary.prefix or stop_ids)[0],
        "eos_token_id": stop_ids,
        "pad_token_id": stop_ids[0],
        "decoder": {
            "filename": GRAPH_FILE,
            "session_options": {"provider_options": [], "log_severity_level": 3},  # hides a note on the optional input
            "hidden_size": config.hidden,
            "num_hidden_layers": len(config.blocks),
            "num_attention_heads": config.attention.heads,
            "num_key_value_heads": cache.heads,
            "head_size": cache.width,
            "inputs": {**inputs, **_cache_names("past", PAST)},
            "outputs": {"logits": "logits", **_cache_names("present", PRESENT)},
        },
    }
    return {"model": model, "search": _genai_search(context)}


def _manifest(bundle: Bundle, graph: Graph) -> Manifest:
    return Manifest(
        format_version=FORMAT_VERSION,
        stop_ids=list(bundle.vocabulary.stop_ids),
        special_tokens=bundle.vocabulary.special_tokens,
        kv_bytes_per_token=4 * cached_numbers(bundle.decoder),
        weights_ram_bytes=graph.loaded_bytes,
        model=describe(bundle),
    )


def _small_files(bundle: Bundle, graph: Graph) -> dict[str, bytes]:
    texts = {
        MANIFEST_FILE: json.dumps(_manifest(bundle, graph)),
        GENAI_FILE: json.dumps(_genai_config(bundle), indent=2),
        **tokenizer_files(bundle),
    }
    return {GRAPH_FILE: graph.serialize(), **{name: text.encode() for name, text in texts.items()}}


def write(bundle: Bundle, folder: Path) -> None:
    graph = build(bundle.decoder)
    folder.mkdir()
    for name, content in _small_files(bundle, graph).items():
        (folder / name).write_bytes(content)
    with (folder / DATA_FILE).open("wb") as file:
        for stored in graph.stored:
            file.seek(stored.offset)
            file.write(stored.compute().tobytes())
        file.truncate(graph.data_bytes)
    write_digests(folder)


def predict(bundle: Bundle) -> Figures:
    graph = build(bundle.decoder)
    sizes = {name: len(content) for name, content in _small_files(bundle, graph).items()}
    sizes[DATA_FILE] = graph.data_bytes
    return onnx_figures(_manifest(bundle, graph), sum(sizes.values()) + digests_bytes(sizes))


def _looks_untouched(folder: Path) -> bool:
    """It has only our files, its manifest reads, and the settings that apps edit are still the defaults."""
    read_folder(folder)
    genai = json.loads((folder / GENAI_FILE).read_bytes())
    has_default_search = genai["search"] == _genai_search(genai["model"]["context_length"])
    return has_default_search and all(file.name in FILES for file in folder.iterdir())


def replaces(path: Path) -> bool:
    return is_untouched_folder(path, is_onnx_folder, _looks_untouched)


TARGET = Target("-onnx", write, predict, replaces, text_differences=text_differences)
