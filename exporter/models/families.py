"""How each supported architecture maps onto the one model description."""

from dataclasses import dataclass, field, replace
from typing import Any

from runtime_cpu.errors import InputError


@dataclass(frozen=True)
class Family:
    """The names of tensors and settings in transformers. The defaults are Llama's."""

    required: dict[str, tuple[Any, ...]]
    """Settings that change the arithmetic, and the values that we implement."""
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    final_norm: str = "model.norm"
    block: str = "model.layers.{}"
    """The prefix of a block's tensors, with {} for its number."""
    norms: dict[str, str] = field(
        default_factory=lambda: {"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
    )
    """By the inlet that follows a norm, or the layer that it follows."""
    linears: dict[str, str] = field(
        default_factory=lambda: {
            **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
            **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        }
    )
    """Layers that share a name are its rows, in this order."""
    activation: str = "silu"
    intermediate: str = "intermediate_size"
    layer_norm: bool = False
    positions: str | None = None
    position_offset: int = 0
    norm_offset: float = 0.0
    """Added to each norm's weight."""
    scaled_embedding: bool = False
    """By the root of the hidden width."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Patterns in other layouts of the checkpoint, and their replacements."""
    ignored: str = r"\.inv_freq$"


_SILU = {"hidden_act": ("silu", "swish")}
_WHOLE_ROPE = {"partial_rotary_factor": (None, 1), "rope_interleaved": (None, False)}
_HEAD_NORMS = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}
_MISTRAL = Family(_SILU | _WHOLE_ROPE)

FAMILIES = {
    "llama": replace(_MISTRAL, required=_MISTRAL.required | {"sliding_window": (None,)}),
    "mistral": _MISTRAL,
    "qwen2": replace(_MISTRAL, required=_MISTRAL.required | {"use_mrope": (None, False)}),
    "qwen3": replace(_MISTRAL, norms=_MISTRAL.norms | _HEAD_NORMS),
    "phi3": Family(
        _SILU,
        linears=_MISTRAL.linears
        | dict.fromkeys(("q", "k", "v"), "self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    ),
    "gemma3_text": Family(
        {
            **_WHOLE_ROPE,
            "hidden_activation": ("gelu_pytorch_tanh",),
            "attn_logit_softcapping": (None,),
            "final_logit_softcapping": (None,),
            "use_bidirectional_attention": (None, False),
        },
        norms={
            **_HEAD_NORMS,
            "attention": "input_layernorm",
            "o": "post_attention_layernorm",
            "mlp": "pre_feedforward_layernorm",
            "down": "post_feedforward_layernorm",
        },
        activation="gelu",
        norm_offset=1.0,
        scaled_embedding=True,
        renamed=((r"^language_model\.", ""), (r"^model\.language_model\.", "model.")),
        ignored="vision_tower|multi_modal_projector",
    ),
    "opt": Family(
        {
            "activation_function": ("relu",),
            "do_layer_norm_before": (True,),
            "_remove_final_layer_norm": (False,),
            "layer_norm_elementwise_affine": (True,),
        },
        embedding="model.decoder.embed_tokens",
        final_norm="model.decoder.final_layer_norm",
        block="model.decoder.layers.{}",
        norms={"attention": "self_attn_layer_norm", "mlp": "final_layer_norm"},
        linears={
            **{name: f"self_attn.{name}_proj" for name in "qkv"},
            "o": "self_attn.out_proj",
            "up": "fc1",
            "down": "fc2",
        },
        activation="relu",
        intermediate="ffn_dim",
        layer_norm=True,
        positions="model.decoder.embed_positions",
        position_offset=2,
        renamed=((r"^decoder\.", "model.decoder."),),
    ),
}
TEXT_PARTS = {"gemma3": "gemma3_text"}
"""Models that also see images, of which we export the language model."""


def family_of(kind: str) -> Family:
    if kind not in FAMILIES:
        raise InputError(f"model type {kind!r} is not supported; supported types: {', '.join(FAMILIES)}")
    return FAMILIES[kind]
