"""OPT: learned positions, LayerNorm and a ReLU feed-forward part with no gate."""

from exporter.models.families.family import ATTENTION, Family

FAMILY = Family(
    settings={
        "activation_function": ("relu",),
        "do_layer_norm_before": (True,),
        "_remove_final_layer_norm": (False,),
        "layer_norm_elementwise_affine": (True,),
    },
    embedding="model.decoder.embed_tokens",
    final_norm="model.decoder.final_layer_norm",
    positions="model.decoder.embed_positions",
    block="model.decoder.layers.{}",
    linears=ATTENTION | {"o": "self_attn.out_proj", "up": "fc1", "down": "fc2"},
    input_norms={"attention": "self_attn_layer_norm", "mlp": "final_layer_norm"},
    renamed=((r"^decoder\.", "model.decoder."),),
    activation="relu",
    intermediate_key="ffn_dim",
    layer_norm=True,
    position_offset=2,
)
