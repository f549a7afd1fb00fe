"""The figures that describe an exported model. They are the keys of `svdllm inspect --json`."""

from collections import Counter
from typing import NotRequired, TypedDict, cast

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.config import PREFILL_BATCH, BlockConfig
from runtime_cpu.ir.decoder import Decoder, LinearGroup

_BASE_BYTES = 10**6  # the library, its plans and the logits


class Description(TypedDict):
    """What does not depend on the target."""

    name: str
    settings: dict[str, object]
    original_parameters: int
    blocks: int
    max_context: int
    long_threshold: NotRequired[int]
    factored_linears: int
    whole_linears: int
    parameters_removed: float
    cache_removed: float
    formats: dict[str, int]
    """How many matrices each number format has."""
    embedding_formats: list[str]
    tied_embedding: bool
    layers: list[dict[str, str]]
    """For each block, the formats and ranks of its layers."""


class Figures(Description):
    file_bytes: int
    bits_per_weight: float
    """Every byte on disk, against the original's parameters."""
    kv_bytes_per_token: int
    weights_ram_bytes: int
    working_ram_bytes: NotRequired[int]
    runtime: str
    checksums: NotRequired[str]
    """What verifying them gave."""


def cached_numbers(decoder: Decoder) -> int:
    """Per token, over all blocks."""
    shapes = (block.cache_shape for block in decoder.blocks)
    return sum(2 * shape.heads * shape.width for shape in shapes)


def _form(group: LinearGroup, name: str) -> str:
    linear = group.linears[name]
    if group.transform.thin or linear.thin:
        is_shared = group.transform.thin and len(group.linears) > 1
        return f"{linear.segments[0][0].format.name} {'shared' if is_shared else 'compact'} rank {group.rank_of(name)}"
    forms = []
    for first, *second in linear.segments:
        forms.append(f"{first.format.name} rank {first.rows}" if second else first.format.name)
    return " + ".join(forms)


def describe(bundle: Bundle) -> Description:
    decoder = bundle.decoder
    config = decoder.config
    ranks = [
        group.rank_of(name) for block in decoder.blocks for group in block.groups.values() for name in group.linears
    ]
    matrices = [matrix for block in decoder.blocks for matrix in block.matrices()]
    expansions = [block.low_rank_cache.expansion for block in decoder.blocks if block.low_rank_cache]
    parameters = sum(matrix.rows * matrix.columns for matrix in matrices + expansions)
    full_caches = [block.mixer.full_cache for block in config.blocks]
    full_cache_numbers = sum(2 * shape.heads * shape.width for shape in full_caches)
    return Description(
        name=bundle.name,
        settings=bundle.settings,
        original_parameters=bundle.original_parameters,
        blocks=len(decoder.blocks),
        max_context=config.max_positions,
        long_threshold=max(block.mixer.rope.long_threshold for block in config.blocks),
        factored_linears=len(ranks) - ranks.count(None),
        whole_linears=ranks.count(None),
        parameters_removed=1 - parameters / config.linear_parameters,
        cache_removed=1 - cached_numbers(decoder) / full_cache_numbers,
        formats=dict(Counter(matrix.format.name for matrix in matrices).most_common()),
        embedding_formats=[band.format.name for band in decoder.embedding],
        tied_embedding=decoder.head is None,
        layers=[
            {name: _form(group, name) for group in block.groups.values() for name in group.linears}
            for block in decoder.blocks
        ],
    )


def with_sizes(
    description: Description, *, file_bytes: int, kv_bytes_per_token: int, weights_ram_bytes: int, runtime: str
) -> Figures:
    sizes = {
        "file_bytes": file_bytes,
        "bits_per_weight": 8 * file_bytes / description["original_parameters"],
        "kv_bytes_per_token": kv_bytes_per_token,
        "weights_ram_bytes": weights_ram_bytes,
        "runtime": runtime,
    }
    return cast(Figures, {**sizes, **description})


def _working_floats(block: BlockConfig) -> int:
    """For each token of a batch: the residual twice, the widest projection, latents, and attention's three buffers."""
    shapes = block.shapes()
    widest = sum(shapes[name][0] for name in block.feed_forward.groups[0].layers)
    queries = block.mixer.heads * block.mixer.head_dim
    return 2 * block.hidden + widest + block.feed_forward.width // 4 + 3 * queries


def gguf_figures(bundle: Bundle, file_bytes: int) -> Figures:
    decoder = bundle.decoder
    all_float = all(matrix.format.is_float for block in decoder.blocks for matrix in block.matrices())
    figures = with_sizes(
        describe(bundle),
        file_bytes=file_bytes,
        kv_bytes_per_token=cached_numbers(decoder) * (4 if all_float else 2),
        weights_ram_bytes=file_bytes,
        runtime="runtime_cpu (svdllm run, Python or the C library); llama.cpp and Ollama cannot open it",
    )
    figures["working_ram_bytes"] = _BASE_BYTES + 4 * PREFILL_BATCH * max(map(_working_floats, decoder.config.blocks))
    return figures
