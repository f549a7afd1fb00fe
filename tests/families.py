"""Tiny models of every family, with the settings that change their arithmetic. `...` leaves a setting out."""

from tests import tiny

_ROPE = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ROPE}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ROPE}
_LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5}
_LONG = {"rope_type": "longrope", "partial_rotary_factor": 0.75, **_ROPE}
_LONG |= {"short_factor": [1 + at / 20 for at in range(12)], "long_factor": [1.0 + at for at in range(12)]}
_SQUARE = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": ...}
_ODD = {"hidden_size": 60, "intermediate_size": 100, "head_dim": 20, "num_attention_heads": 3, "num_key_value_heads": 3}
_OPT = {"head_dim": ..., "num_key_value_heads": ..., "intermediate_size": ..., "ffn_dim": 160, "init_std": 0.1}
_GEMMA = {"sliding_window": 24, "query_pre_attn_scalar": 32, "num_key_value_heads": 1, "num_hidden_layers": 6}
_GEMMA |= {
    "rope_parameters": {"full_attention": _LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 1e3}}
}

VARIANTS = {
    "llama": ("llama", {}),
    "llama, untied, sharded": (
        "llama",
        {"tie_word_embeddings": False, "shard_size": "200KB", "rope_parameters": _LINEAR},
    ),
    "llama, biases, yarn": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _YARN}),
    "llama 3, one KV head": ("llama", {"num_key_value_heads": 1, "rope_parameters": LLAMA3}),
    "llama, odd widths": ("llama", _ODD),
    "mistral": ("mistral", {"sliding_window": 24}),
    "opt": ("opt", _OPT),
    "opt, odd widths": ("opt", _OPT | {"hidden_size": 60, "num_attention_heads": 3, "ffn_dim": 100}),
    "qwen2": ("qwen2", _SQUARE | {"rope_parameters": _YARN}),
    "qwen2, a sliding layer": (
        "qwen2",
        _SQUARE | {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {}),
    "gemma3": ("gemma3_text", _GEMMA),
    "gemma3, odd widths": (
        "gemma3_text",
        _GEMMA | _ODD | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3": ("phi3", _SQUARE | {"sliding_window": 24, "tie_word_embeddings": False}),
    "phi4-mini": ("phi3", _SQUARE | {"rope_parameters": _LONG, "original_max_position_embeddings": 32}),
}


def save(folder, variant):
    kind, settings = VARIANTS[variant]
    return tiny.save_model(folder, kind, **settings)
