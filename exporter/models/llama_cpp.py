"""Describe a model as stock llama.cpp knows it, or refuse what llama.cpp would compute differently."""

import math
from typing import Any

import numpy as np

from exporter.models.architecture import Architecture
from runtime_cpu.errors import InputError, require
from runtime_cpu.ir.decoder import LlamaCppSpec

_LINEARS = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
_LINEARS |= {name: f"ffn_{name}" for name in ("gate", "up", "down")}
_FUSED = {("q", "k", "v"): "attn_qkv", ("gate", "up"): "ffn_up"}
_NORMS = {"attention": "attn_norm", "mlp": "ffn_norm", "q": "attn_q_norm", "k": "attn_k_norm"}
_NORMS |= {"o": "post_attention_norm", "down": "post_ffw_norm"}
_GEMMA_PERIOD, _GEMMA_27B_BLOCKS = 6, 62
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def _refuse(unless: object, what: str) -> None:
    require(unless, f"--target llama.cpp does not support {what}; use --target gguf or onnx")


def describe_for_llama_cpp(architecture: Architecture | None) -> LlamaCppSpec:
    if architecture is None:
        raise InputError("--target llama.cpp needs the original model: llama.cpp cannot run an hf folder's factors")
    family, source, exact, config = architecture.family, architecture.source, architecture.exact, architecture.config
    _refuse(family.stock, f"the model type {source.model_type!r}")
    for name in ("hidden", "intermediate", "head_dim"):
        _refuse(getattr(exact, name) == getattr(config, name), f"a {name} width of {getattr(exact, name)}")
    square = exact.heads * exact.head_dim == exact.hidden
    _refuse(square or family.stock not in ("qwen2", "phi3"), f"an explicit head_dim in {source.model_type}")
    _refuse(
        family.stock == "llama" or not getattr(source, "attention_bias", False),
        f"attention_bias in {source.model_type}",
    )
    metadata: dict[str, Any] = {
        "block_count": architecture.blocks,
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
    if family.stock == "gemma3":
        metadata |= _gemma(architecture)
        rope = rope["full_attention"]
    elif exact.windows:  # llama.cpp ignores these windows, which changes nothing until a sequence outgrows one
        metadata["context_length"] = max(exact.windows)
    tensors = _rope(architecture, rope, metadata)
    groups = dict.fromkeys(
        tuple(n for n in family.linears if family.linears[n] == at) for at in family.linears.values()
    )
    linears = {_FUSED.get(group) or _LINEARS[group[0]]: group for group in groups}
    norms = {_NORMS[key]: key for key in family.norms}
    return LlamaCppSpec(str(family.stock), metadata, tensors, linears, norms, interleaved=family.stock == "llama")


def _gemma(architecture: Architecture) -> dict[str, Any]:
    exact, source = architecture.exact, architecture.source
    width = exact.hidden // exact.heads if architecture.blocks == _GEMMA_27B_BLOCKS else exact.head_dim
    _refuse(math.isclose(exact.attention_scale, width**-0.5), f"query_pre_attn_scalar = {source.query_pre_attn_scalar}")
    usual = [(index + 1) % _GEMMA_PERIOD > 0 for index in range(architecture.blocks)]
    _refuse(list(map(bool, exact.windows)) == usual, "layer_types other than five sliding layers to a full one")
    local = source.rope_parameters["sliding_attention"]
    _refuse(local["rope_type"] == "default", "RoPE scaling in sliding layers")
    return {"attention.sliding_window": exact.windows[0], "rope.freq_base_swa": float(local["rope_theta"])}


def _rope(architecture: Architecture, rope: dict[str, Any], metadata: dict[str, Any]) -> dict[str, np.ndarray]:
    """Adds the scaling's settings, and returns its tensors: what each plain frequency is divided by."""
    exact, stock, kind = architecture.exact, architecture.family.stock, rope["rope_type"]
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
