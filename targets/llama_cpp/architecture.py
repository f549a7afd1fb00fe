"""Describe a model as stock llama.cpp knows it, or refuse what llama.cpp would compute differently."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle, Origin
from runtime_cpu.ir.config import BlockConfig, Config, Rope

type Metadata = dict[str, int | float | str]
"""Keys come without the architecture's prefix."""

_ARCHITECTURE_OF_MODEL_TYPE = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma3_text": "gemma3",
}
_MATRIX_OF_LAYERS = {
    ("q",): "attn_q",
    ("k",): "attn_k",
    ("v",): "attn_v",
    ("q", "k", "v"): "attn_qkv",
    ("o",): "attn_output",
    ("gate",): "ffn_gate",
    ("up",): "ffn_up",
    ("gate", "up"): "ffn_up",
    ("down",): "ffn_down",
}
_INPUT_NORMS = {"attn_norm": "attention", "ffn_norm": "mlp"}
_QK_NORMS = {"attn_q_norm": "q", "attn_k_norm": "k"}
_SANDWICH_NORMS = {"attn_norm": "attention", "post_attention_norm": "o", "ffn_norm": "mlp", "post_ffw_norm": "down"}

# What llama.cpp assumes, and no metadata changes.
_LOADED_BIASES = {"llama": {"q", "k", "v", "o", "gate", "up", "down"}, "qwen2": {"q", "k", "v"}}
_GEMMA_FULL_ATTENTION_PERIOD = 6
_GEMMA_27B_BLOCKS = 62
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


@dataclass(frozen=True)
class LlamaCppSpec:
    """What llama.cpp calls this model's architecture, its settings and its tensors."""

    architecture: str
    metadata: Metadata
    tensors: dict[str, NDArray[np.float32]]
    """Those that hold settings rather than weights."""
    linears: dict[str, tuple[str, ...]]
    """Each matrix of a block, and the layers whose rows it stacks."""
    norms: dict[str, str]
    """Each norm of a block, and the group whose input or the layer whose output it normalizes."""
    rope_channels: int
    """How many of a head's channels RoPE rotates."""
    interleaved: bool
    """Whether its RoPE rotates adjacent channels, as ours does."""


def describe_for_llama_cpp(bundle: Bundle) -> LlamaCppSpec:
    origin = bundle.origin
    if origin is None:
        raise InputError("--target llama.cpp needs the original model: llama.cpp cannot run an hf folder's factors")
    architecture = _architecture_of(origin)
    _require_no_padding(origin.config, bundle.decoder.config)
    _require_usual_attention(origin, architecture)

    config = origin.config
    metadata = _shape_metadata(config)
    rope_parameters = origin.transformers_config.rope_parameters
    longest_window = max(block.mixer.window for block in config.blocks)
    if architecture == "gemma3":
        metadata |= _gemma_metadata(origin)
        rope_parameters = rope_parameters["full_attention"]
    elif longest_window:  # llama.cpp ignores these windows, which changes nothing until a sequence outgrows one
        metadata["context_length"] = longest_window
    rope_metadata, rope_tensors = _describe_rope(architecture, config.attention.rope, rope_parameters)

    return LlamaCppSpec(
        architecture=architecture,
        metadata=metadata | rope_metadata,
        tensors=rope_tensors,
        linears={_MATRIX_OF_LAYERS[layers]: layers for layers in origin.stacked_layers},
        norms=_norms(config.blocks[0]),
        rope_channels=_rope_channels(config),
        interleaved=architecture == "llama",
    )


def check_biases(origin: Origin, biased_layers: Sequence[Set[str]]) -> None:
    """A group's inputs are centred together, so its layers keep their biases only if they all have one."""
    loaded = _LOADED_BIASES.get(_architecture_of(origin), set())
    model_type = origin.transformers_config.model_type
    for index, (block, biased) in enumerate(zip(origin.config.blocks, biased_layers, strict=True)):
        place = f"in block {index} of this {model_type} model"
        _require_support(biased <= loaded, f"a bias on {', '.join(sorted(biased - loaded))} {place}")
        for group in block.groups:
            having = ", ".join(layer for layer in group.layers if layer in biased)
            lacking = ", ".join(layer for layer in group.layers if layer not in biased)
            _require_support(not (having and lacking), f"a bias on {having} but not on {lacking} {place}")


def _architecture_of(origin: Origin) -> str:
    model_type = origin.transformers_config.model_type
    _require_support(model_type in _ARCHITECTURE_OF_MODEL_TYPE, f"the model type {model_type!r}")
    return _ARCHITECTURE_OF_MODEL_TYPE[model_type]


def _require_support(supported: bool, what: str) -> None:
    require(supported, f"--target llama.cpp does not support {what}; use --target gguf or onnx")


def _widths(config: Config) -> dict[str, int]:
    intermediate = config.blocks[0].feed_forward.width
    return {"hidden": config.hidden, "intermediate": intermediate, "head_dim": config.attention.head_dim}


def _require_no_padding(original: Config, padded: Config) -> None:
    for name, width in _widths(original).items():
        _require_support(width == _widths(padded)[name], f"a {name} width of {width}")


def _require_usual_attention(origin: Origin, architecture: str) -> None:
    source = origin.transformers_config
    attention = origin.config.attention
    if architecture in ("qwen2", "phi3"):
        heads_fill_hidden = attention.heads * attention.head_dim == origin.config.hidden
        _require_support(heads_fill_hidden, f"an explicit head_dim in {source.model_type}")
    if architecture != "llama":
        _require_support(not getattr(source, "attention_bias", False), f"attention_bias in {source.model_type}")


def _rope_channels(config: Config) -> int:
    return 2 * len(config.attention.rope.frequencies)


def _shape_metadata(config: Config) -> Metadata:
    attention = config.attention
    return {
        "block_count": len(config.blocks),
        "context_length": config.max_positions,
        "embedding_length": config.hidden,
        "feed_forward_length": config.blocks[0].feed_forward.width,
        "vocab_size": config.vocab,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.dimension_count": _rope_channels(config),
    }


def _norms(block: BlockConfig) -> dict[str, str]:
    qk_norms = _QK_NORMS if block.mixer.qk_norm else {}
    return qk_norms | _SANDWICH_NORMS if block.post_norms else _INPUT_NORMS | qk_norms


def _gemma_metadata(origin: Origin) -> Metadata:
    """The settings of the sliding layers. llama.cpp derives their pattern and the attention scale itself."""
    source = origin.transformers_config
    config = origin.config
    attention = config.attention

    is_27b = len(config.blocks) == _GEMMA_27B_BLOCKS
    scaled_width = config.hidden // attention.heads if is_27b else attention.head_dim
    has_usual_scale = math.isclose(attention.scale, scaled_width**-0.5)
    _require_support(has_usual_scale, f"query_pre_attn_scalar = {source.query_pre_attn_scalar}")

    slides = [block.mixer.window > 0 for block in config.blocks]
    usually_slides = [(index + 1) % _GEMMA_FULL_ATTENTION_PERIOD > 0 for index in range(len(config.blocks))]
    _require_support(slides == usually_slides, "layer_types other than five sliding layers to a full one")

    sliding_rope = source.rope_parameters["sliding_attention"]
    _require_support(sliding_rope["rope_type"] == "default", "RoPE scaling in sliding layers")
    return {"attention.sliding_window": attention.window, "rope.freq_base_swa": float(sliding_rope["rope_theta"])}


def _describe_rope(
    architecture: str, rope: Rope, parameters: Mapping[str, Any]
) -> tuple[Metadata, dict[str, NDArray[np.float32]]]:
    """Metadata and tensors for transformers' `rope_parameters`. A tensor can state any scaling, where one is read."""
    scaling = parameters["rope_type"]
    base = float(parameters["rope_theta"])
    metadata: Metadata = {"rope.freq_base": base}
    if scaling == "default":
        return metadata, {}

    if scaling == "longrope" and architecture == "phi3":
        metadata["rope.scaling.attn_factor"] = rope.amplitude
        metadata["rope.scaling.original_context_length"] = rope.long_threshold
        return metadata, {
            "rope_factors_long.weight": _frequency_divisors(base, rope.long_frequencies),
            "rope_factors_short.weight": _frequency_divisors(base, rope.frequencies),
        }

    if scaling != "longrope" and architecture == "llama":
        metadata["rope.scaling.attn_factor"] = rope.amplitude
        return metadata, {"rope_freqs.weight": _frequency_divisors(base, rope.frequencies)}

    has_yarn_defaults = all(parameters.get(key) in (default, None) for key, default in _YARN_DEFAULTS.items())
    is_usual_yarn = scaling == "yarn" and has_yarn_defaults and architecture != "gemma3"
    _require_support(scaling == "linear" or is_usual_yarn, f"this {scaling} RoPE scaling in {architecture}")
    metadata["rope.scaling.type"] = scaling
    metadata["rope.scaling.factor"] = float(parameters["factor"])
    if scaling == "yarn":
        metadata["rope.scaling.original_context_length"] = parameters["original_max_position_embeddings"]
    return metadata, {}


def _frequency_divisors(base: float, frequencies: tuple[float, ...]) -> NDArray[np.float32]:
    """What each unscaled frequency, base^(-i / pairs), is divided by to give these."""
    pairs = len(frequencies)
    unscaled = base ** -(np.arange(pairs) / pairs)
    return (unscaled / frequencies).astype(np.float32)
