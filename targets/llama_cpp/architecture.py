"""Describe a model as stock llama.cpp knows it, or refuse what llama.cpp would compute differently."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle, Origin

_LINEARS = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
_LINEARS |= {name: f"ffn_{name}" for name in ("gate", "up", "down")}
_FUSED = {("q", "k", "v"): "attn_qkv", ("gate", "up"): "ffn_up"}
_NORMS = {"attention": "attn_norm", "mlp": "ffn_norm", "q": "attn_q_norm", "k": "attn_k_norm"}
_NORMS |= {"o": "post_attention_norm", "down": "post_ffw_norm"}
_GEMMA_PERIOD, _GEMMA_27B_BLOCKS = 6, 62
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma3_text": "gemma3",
}


@dataclass(frozen=True)
class LlamaCppSpec:
    """What llama.cpp calls this model's architecture, its settings and its tensors."""

    architecture: str
    metadata: dict[str, Any]
    tensors: dict[str, NDArray[np.float32]]
    """Those that hold settings rather than weights."""
    linears: dict[str, tuple[str, ...]]
    """Each matrix of a block, and the layers whose rows it stacks."""
    norms: dict[str, str]
    """Each norm of a block, and our group or layer."""
    interleaved: bool
    """Whether its RoPE rotates adjacent channels, as ours does."""


def _refuse(unless: object, what: str) -> None:
    require(unless, f"--target llama.cpp does not support {what}; use --target gguf or onnx")


def describe_for_llama_cpp(bundle: Bundle) -> LlamaCppSpec:
    architecture = bundle.origin
    if architecture is None:
        raise InputError("--target llama.cpp needs the original model: llama.cpp cannot run an hf folder's factors")
    source, exact, config = architecture.transformers_config, architecture.config, bundle.decoder.config
    kind = _ARCHITECTURES.get(source.model_type)
    _refuse(kind, f"the model type {source.model_type!r}")
    for name in ("hidden", "intermediate", "head_dim"):
        _refuse(getattr(exact, name) == getattr(config, name), f"a {name} width of {getattr(exact, name)}")
    square = exact.heads * exact.head_dim == exact.hidden
    _refuse(square or kind not in ("qwen2", "phi3"), f"an explicit head_dim in {source.model_type}")
    _refuse(
        kind == "llama" or not getattr(source, "attention_bias", False),
        f"attention_bias in {source.model_type}",
    )
    metadata: dict[str, Any] = {
        "block_count": len(exact.blocks),
        "context_length": exact.max_positions,
        "embedding_length": exact.hidden,
        "feed_forward_length": exact.intermediate,
        "vocab_size": exact.vocab,
        "attention.head_count": exact.heads,
        "attention.head_count_kv": exact.kv_heads,
        "attention.key_length": exact.head_dim,
        "attention.value_length": exact.head_dim,
        "attention.layer_norm_rms_epsilon": exact.norm_epsilon,
        "rope.dimension_count": 2 * len(exact.frequencies),
    }
    rope = source.rope_parameters
    if kind == "gemma3":
        metadata |= _gemma(architecture)
        rope = rope["full_attention"]
    elif exact.windows:  # llama.cpp ignores these windows, which changes nothing until a sequence outgrows one
        metadata["context_length"] = max(exact.windows)
    tensors = _rope(architecture, rope, metadata)
    groups = architecture.stacked_layers
    linears = {_FUSED.get(group) or _LINEARS[group[0]]: group for group in groups}
    norms = {
        _NORMS[key]: key
        for key in (
            ["q", "k", "attention", "o", "mlp", "down"]
            if exact.post_norms
            else ["attention", "mlp", *exact.output_norms]
        )
    }
    return LlamaCppSpec(str(kind), metadata, tensors, linears, norms, interleaved=kind == "llama")


def _gemma(architecture: Origin) -> dict[str, Any]:
    exact, source = architecture.config, architecture.transformers_config
    width = exact.hidden // exact.heads if len(exact.blocks) == _GEMMA_27B_BLOCKS else exact.head_dim
    _refuse(math.isclose(exact.attention_scale, width**-0.5), f"query_pre_attn_scalar = {source.query_pre_attn_scalar}")
    usual = [(index + 1) % _GEMMA_PERIOD > 0 for index in range(len(exact.blocks))]
    _refuse(list(map(bool, exact.windows)) == usual, "layer_types other than five sliding layers to a full one")
    local = source.rope_parameters["sliding_attention"]
    _refuse(local["rope_type"] == "default", "RoPE scaling in sliding layers")
    return {"attention.sliding_window": exact.windows[0], "rope.freq_base_swa": float(local["rope_theta"])}


def _rope(architecture: Origin, rope: dict[str, Any], metadata: dict[str, Any]) -> dict[str, np.ndarray]:
    """Adds the scaling's settings, and returns its tensors: what each plain frequency is divided by."""
    exact, stock, kind = (
        architecture.config,
        _ARCHITECTURES[architecture.transformers_config.model_type],
        rope["rope_type"],
    )
    metadata["rope.freq_base"] = base = float(rope["rope_theta"])
    plain = base ** -(np.arange(len(exact.frequencies)) / len(exact.frequencies))
    if kind == "default":
        return {}
    if stock == ("phi3" if kind == "longrope" else "llama"):
        metadata["rope.scaling.attn_factor"] = exact.amplitude
        lists = {"rope_freqs": exact.frequencies}
        if kind == "longrope":
            metadata["rope.scaling.original_context_length"] = exact.long_threshold
            lists = {"rope_factors_long": exact.long_frequencies, "rope_factors_short": exact.frequencies}
        return {f"{name}.weight": (plain / scaled).astype(np.float32) for name, scaled in lists.items()}
    usual = all(rope.get(key, value) in (value, None) for key, value in _YARN_DEFAULTS.items())
    _refuse(
        kind == "linear" or (kind == "yarn" and usual and stock != "gemma3"), f"this {kind} RoPE scaling in {stock}"
    )
    metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return {}
