"""What a family declares, and the parts that several families share."""

from dataclasses import dataclass, field

type Settings = dict[str, tuple[object, ...]]
"""Keys of config.json that change the arithmetic, and the values that we implement. An absent key is accepted."""

SILU: Settings = {"hidden_act": ("silu", "swish")}
FULL_ROPE: Settings = {"partial_rotary_factor": (None, 1), "rope_interleaved": (None, False)}

ATTENTION = {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "o": "self_attn.o_proj"}
GATED_MLP = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
PRE_NORMS = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
QK_NORMS = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}


@dataclass(frozen=True, kw_only=True)
class Family:
    """How transformers names an architecture's modules and settings. The defaults are Llama's."""

    settings: Settings

    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    final_norm: str = "model.norm"
    positions: str | None = None
    """The learned position embedding, in models that have no RoPE."""
    block: str = "model.layers.{}"
    """The prefix of a block's modules, with {} for its number."""
    linears: dict[str, str] = field(default_factory=lambda: ATTENTION | GATED_MLP)
    """The module of each of our layers. Layers that share a module are its rows, in this order."""
    input_norms: dict[str, str] = field(default_factory=lambda: PRE_NORMS)
    """By the group of layers that reads the norm's output."""
    output_norms: dict[str, str] = field(default_factory=dict)
    """By the layer whose output is normalized."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Patterns in the tensor names of other layouts of the checkpoint, and their replacements."""
    ignored: str = r"\.inv_freq$"
    """The pattern of tensors that play no part in the export."""

    activation: str = "silu"
    intermediate_key: str = "intermediate_size"
    layer_norm: bool = False
    norm_offset: float = 0.0
    """Added to each norm's weight."""
    scaled_embedding: bool = False
    """Whether a token's vector is multiplied by √hidden."""
    position_offset: int = 0
    """The row of `positions` that belongs to position 0."""
    partial_rope: bool = False
    """Whether transformers obeys `partial_rotary_factor` for this family."""

    native_class: str | None = None
    """A class that checkpoints name as their own code, although transformers has since taken it in."""
    text_model_type: str | None = None
    """For a model that also sees images: the type of its `text_config`, which is all that we export."""

    def block_modules(self, blocks: int, names: dict[str, str]) -> list[str]:
        """The full names of these modules in every block."""
        return [f"{self.block.format(index)}.{name}" for index in range(blocks) for name in names.values()]
