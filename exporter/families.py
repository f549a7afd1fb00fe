"""How each supported architecture maps onto the one model description."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    embedding: str
    head: str
    final_norm: str
    block: str
    """The prefix of a block's tensors, with {} for its number."""
    norms: dict[str, str]
    linears: dict[str, str]
    required: dict[str, tuple[Any, ...]]
    """Settings that change the arithmetic, and the values that we implement."""


FAMILIES = {
    "llama": Family(
        embedding="model.embed_tokens",
        head="lm_head",
        final_norm="model.norm",
        block="model.layers.{}",
        norms={"attention": "input_layernorm", "mlp": "post_attention_layernorm"},
        linears={
            **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
            **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        },
        required={
            "hidden_act": ("silu", "swish"),
            "partial_rotary_factor": (None, 1),
            "quantization_config": (None,),
            "rope_interleaved": (None, False),
            "sliding_window": (None,),
        },
    ),
}
