"""Phi-3 and Phi-4-mini: Llama with fused projections, and RoPE on part of each head."""

from exporter.models.families.family import SILU, Family

FAMILY = Family(
    settings=SILU,
    linears={
        "q": "self_attn.qkv_proj",
        "k": "self_attn.qkv_proj",
        "v": "self_attn.qkv_proj",
        "o": "self_attn.o_proj",
        "gate": "mlp.gate_up_proj",
        "up": "mlp.gate_up_proj",
        "down": "mlp.down_proj",
    },
    partial_rope=True,
    native_class="Phi3ForCausalLM",
)
