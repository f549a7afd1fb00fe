"""Write the graph, its weights, and the files that GenAI and tokenizer libraries read beside it."""

import json
from pathlib import Path
from typing import Any

from runtime_cpu.io import onnx_folder
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import cached_numbers, describe
from runtime_cpu.io.onnx_folder import DATA_FILE, PAST, PRESENT
from targets.onnx.decoder import build
from targets.onnx.graph import Graph
from targets.onnx.tokenizer import text_differences, tokenizer_files
from targets.target import Target

GENAI_CONTEXT = 4096
"""GenAI allocates its whole cache at once, so its default length is bounded. Apps can raise `max_length`."""


def _genai_config(bundle: Bundle) -> dict[str, Any]:
    decoder, vocabulary = bundle.decoder, bundle.vocabulary
    config, cache = decoder.config, decoder.blocks[0].cache_shape
    stops = list(vocabulary.stop_ids) or [0]  # GenAI cannot do without one

    longest = config.long_threshold or config.max_positions  # GenAI would not turn the cached keys again

    def names(prefix: str, pattern: str) -> dict[str, str]:
        return {f"{prefix}_{kind}_names": pattern.replace("%s", kind) for kind in ("key", "value")}

    inputs = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
    model = {
        "type": "decoder",
        "vocab_size": config.vocab,
        "context_length": longest,
        "bos_token_id": (vocabulary.prefix or stops)[0],
        "eos_token_id": stops,
        "pad_token_id": stops[0],
        "decoder": {
            "filename": onnx_folder.GRAPH_FILE,
            "session_options": {"provider_options": [], "log_severity_level": 3},  # hides a note on the optional input
            "hidden_size": config.hidden,
            "num_hidden_layers": len(decoder.blocks),
            "num_attention_heads": config.heads,
            "num_key_value_heads": cache.heads,
            "head_size": cache.width,
            "inputs": {**inputs, **names("past", PAST)},
            "outputs": {"logits": "logits", **names("present", PRESENT)},
        },
    }
    search = {"max_length": min(longest, GENAI_CONTEXT), "past_present_share_buffer": True}
    return {"model": model, "search": {**search, "do_sample": False, "temperature": 0.7, "top_k": 40, "top_p": 0.95}}


def _small_files(bundle: Bundle, graph: Graph) -> dict[str, bytes]:
    vocabulary = bundle.vocabulary
    manifest = {
        "format_version": onnx_folder.FORMAT_VERSION,
        "stop_ids": vocabulary.stop_ids,
        "special_tokens": vocabulary.special_tokens,
        "kv_bytes_per_token": 4 * cached_numbers(bundle.decoder),
        "weights_ram_bytes": graph.loaded_bytes,
        "model": describe(bundle),
    }
    texts = {
        onnx_folder.MANIFEST_FILE: json.dumps(manifest),
        onnx_folder.GENAI_FILE: json.dumps(_genai_config(bundle), indent=2),
        **tokenizer_files(bundle),
    }
    return {onnx_folder.GRAPH_FILE: graph.serialize(), **{name: text.encode() for name, text in texts.items() if text}}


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


def predict(bundle: Bundle) -> dict[str, Any]:
    graph = build(bundle.decoder)
    files = _small_files(bundle, graph)
    size = graph.data_bytes + sum(map(len, files.values()))
    return onnx_folder.figures(json.loads(files[onnx_folder.MANIFEST_FILE]), size)


TARGET = Target("-onnx", write, predict, onnx_folder.holds_only_an_export, text_differences=text_differences)
