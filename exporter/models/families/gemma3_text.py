"""Gemma 3's language model: norms on both sides of each branch, and local and global attention."""

from exporter.models.families.family import FULL_ROPE, QK_NORMS, Family

FAMILY = Family(
    settings={
        **FULL_ROPE,
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (None,),
        "final_logit_softcapping": (None,),
        "use_bidirectional_attention": (None, False),
    },
    input_norms={"attention": "input_layernorm", "mlp": "pre_feedforward_layernorm"},
    output_norms=QK_NORMS | {"o": "post_attention_layernorm", "down": "post_feedforward_layernorm"},
    renamed=((r"^language_model\.", ""), (r"^model\.language_model\.", "model.")),
    ignored="vision_tower|multi_modal_projector",
    activation="gelu",
    norm_offset=1.0,
    scaled_embedding=True,
)
