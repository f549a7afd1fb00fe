"""The figures that describe an exported model."""

from collections import Counter
from typing import Any

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.decoder import Decoder, Linear
from runtime_cpu.kernels.records import BATCH

_BASE_BYTES = 10**6  # the library, its plans and the logits


def cached_numbers(decoder: Decoder) -> int:
    """Per token, over all blocks."""
    shapes = (block.cache_shape for block in decoder.blocks)
    return sum(2 * shape.heads * shape.width for shape in shapes)


def _form(linear: Linear) -> str:
    return " + ".join(first.format.name + (f" rank {first.rows}" if rest else "") for first, *rest in linear.segments)


def describe(bundle: Bundle) -> dict[str, Any]:
    """What does not depend on the target."""
    decoder, config = bundle.decoder, bundle.decoder.config
    linears = [linear for block in decoder.blocks for linear in block.linears.values()]
    matrices = [matrix for block in decoder.blocks for matrix in block.matrices()]
    expansions = [block.low_rank_cache.expansion for block in decoder.blocks if block.low_rank_cache]
    original = len(decoder.blocks) * sum(rows * columns for rows, columns in config.shapes(config.full_cache).values())
    return {
        "name": bundle.name,
        "settings": bundle.settings,
        "original_parameters": bundle.original_parameters,
        "blocks": len(decoder.blocks),
        "max_context": config.max_positions,
        "long_threshold": config.long_threshold,
        "factored_linears": sum(linear.factored for linear in linears),
        "whole_linears": sum(not linear.factored for linear in linears),
        "parameters_removed": 1 - sum(matrix.rows * matrix.columns for matrix in matrices + expansions) / original,
        "cache_removed": 1 - cached_numbers(decoder) / (2 * len(decoder.blocks) * config.kv_heads * config.head_dim),
        "formats": dict(Counter(matrix.format.name for matrix in matrices).most_common()),
        "embedding_formats": [band.format.name for band in decoder.embedding],
        "tied_embedding": decoder.head is None,
        "layers": [{name: _form(linear) for name, linear in block.linears.items()} for block in decoder.blocks],
    }


def with_sizes(described: dict[str, Any], file_bytes: int, kv_bytes_per_token: int, **more: Any) -> dict[str, Any]:
    """Bits per weight count every byte on disk, against the original's parameters."""
    bits = 8 * file_bytes / described["original_parameters"]
    return {
        "file_bytes": file_bytes,
        "bits_per_weight": bits,
        "kv_bytes_per_token": kv_bytes_per_token,
        **more,
        **described,
    }


def _working_bytes(decoder: Decoder) -> int:
    """The buffers of a full batch of prefill: the residual, the widest projection, latents, and attention's three."""
    config, queries = decoder.config, decoder.config.heads * decoder.config.head_dim
    widest = sum(config.shapes(config.full_cache)[name][0] for name in config.readers["mlp"])
    return _BASE_BYTES + 4 * BATCH * (2 * config.hidden + widest + config.intermediate // 4 + 3 * queries)


def gguf_figures(bundle: Bundle, file_bytes: int) -> dict[str, Any]:
    exact = all(matrix.format.is_float for block in bundle.decoder.blocks for matrix in block.matrices())
    return with_sizes(
        describe(bundle),
        file_bytes,
        cached_numbers(bundle.decoder) * (4 if exact else 2),
        weights_ram_bytes=file_bytes,
        working_ram_bytes=_working_bytes(bundle.decoder),
        runtime="runtime_cpu (svdllm run, Python or the C library); llama.cpp and Ollama cannot open it",
    )
