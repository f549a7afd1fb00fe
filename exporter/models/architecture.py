"""Read a config.json, refuse what we do not implement, and describe the rest as our own config."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exporter.job.reading import read_json, reading
from exporter.models.families import family_of
from exporter.models.families.family import Family
from exporter.models.padding import pad_config
from exporter.models.rope import FULL_ATTENTION, SLIDING_ATTENTION, has_rope_by_layer_type, read_ropes
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Origin
from runtime_cpu.ir.config import AttentionConfig, BlockConfig, Config, FeedForwardConfig, Rope
from runtime_cpu.ir.validation import MAX_BLOCKS, validate_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NOT_GENERATORS = ("Classification", "QuestionAnswering", "RewardModel")
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Architecture:
    family: Family
    hf_config: PreTrainedConfig
    exact: Config
    """At the model's own widths."""

    @cached_property
    def config(self) -> Config:
        """At the kernels' widths."""
        return pad_config(self.exact)

    @property
    def blocks(self) -> int:
        return len(self.exact.blocks)

    @property
    def tied(self) -> bool:
        return bool(self.hf_config.tie_word_embeddings)

    @property
    def origin(self) -> Origin:
        layers_of: dict[str, list[str]] = {}
        for layer, module in self.family.linears.items():
            layers_of.setdefault(module, []).append(layer)
        stacked_layers = tuple(tuple(layers) for layers in layers_of.values())
        return Origin(self.hf_config, self.exact, stacked_layers)

    @property
    def parameters(self) -> int:
        """Of the matrices, and of the norms that read the residual."""
        exact = self.exact
        norms = len(self.family.input_norms) * self.blocks + 1
        rows = exact.vocab if self.tied else 2 * exact.vocab
        if exact.learned_positions:
            rows += exact.max_positions
        return exact.linear_parameters + (rows + norms) * exact.hidden

    def with_embedding(self, vocab: int, tied: bool) -> Self:
        """After an adapter has resized the embedding, or parted it from the head."""
        hf_config = copy.copy(self.hf_config)
        hf_config.vocab_size = vocab
        hf_config.tie_word_embeddings = tied
        changed = replace(self, hf_config=hf_config, exact=replace(self.exact, vocab=vocab))
        validate_config(changed.config)
        return changed


def read_architecture(path: Path) -> Architecture:
    from transformers import CONFIG_MAPPING

    stored = read_json(path)
    model_type = str(stored.get("model_type"))
    family = family_of(model_type)
    with reading(str(path)):
        text_settings = stored.get("text_config", {}) if family.text_model_type else stored
        _refuse_other_classes(family, stored)
        _refuse_other_settings(family, stored | text_settings)
        hf_config = CONFIG_MAPPING[family.text_model_type or model_type].from_dict(text_settings)
        architecture = Architecture(family, hf_config, _describe(family, hf_config))
        validate_config(architecture.config)
    return architecture


def _refuse_other_classes(family: Family, stored: dict[str, Any]) -> None:
    own_code = stored.get("auto_map", {}).get("AutoModelForCausalLM")
    if own_code:
        own_class = str(own_code).rpartition(".")[2]
        require(own_class == family.native_class, "this model needs its own code, which is never run")
    for name in stored.get("architectures") or ():
        require(not name.endswith(_NOT_GENERATORS), f"a {name} does not generate text")


def _refuse_other_settings(family: Family, stored: dict[str, Any]) -> None:
    quantized = stored.get("quantization_config") is not None
    require(not quantized, "the model is quantized already (it has a quantization_config); use its float original")
    for key, allowed in family.settings.items():
        if key in stored:
            require(stored[key] in allowed, f"the setting {key} = {stored[key]!r} is not supported")


def _describe(family: Family, hf_config: PreTrainedConfig) -> Config:
    require(0 < hf_config.num_hidden_layers <= MAX_BLOCKS, f"the number of blocks is not between 1 and {MAX_BLOCKS}")
    hidden = hf_config.hidden_size
    embedding_width = getattr(hf_config, "word_embed_proj_dim", hidden)
    require(embedding_width == hidden, f"the setting word_embed_proj_dim = {embedding_width} is not supported")
    epsilon = _LAYER_NORM_EPSILON if family.layer_norm else float(hf_config.rms_norm_eps)

    feed_forward = FeedForwardConfig(getattr(hf_config, family.intermediate_key), family.activation)
    post_norms = "down" in family.output_norms
    mixers = _describe_attention(family, hf_config, epsilon)
    return Config(
        hidden=hidden,
        vocab=hf_config.vocab_size,
        max_positions=hf_config.max_position_embeddings,
        norm_epsilon=epsilon,
        blocks=tuple(BlockConfig(hidden, mixer, feed_forward, post_norms) for mixer in mixers),
        layer_norm=family.layer_norm,
        learned_positions=family.positions is not None,
    )


def _describe_attention(family: Family, hf_config: PreTrainedConfig, epsilon: float) -> list[AttentionConfig]:
    """That of each block."""
    heads = hf_config.num_attention_heads
    head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // heads
    qk_norm = "q" in family.output_norms
    if family.positions:
        full_rope = sliding_rope = Rope(frequencies=())
    else:
        full_rope, sliding_rope = read_ropes(hf_config, head_dim, family.partial_rope)
    return [
        AttentionConfig(
            heads=heads,
            kv_heads=getattr(hf_config, "num_key_value_heads", None) or heads,
            head_dim=head_dim,
            scale=getattr(hf_config, "query_pre_attn_scalar", head_dim) ** -0.5,
            rope=sliding_rope if window else full_rope,
            window=window,
            qk_norm=qk_norm,
            qk_norm_epsilon=epsilon if qk_norm else 0.0,
        )
        for window in _windows(hf_config)
    ]


def _windows(hf_config: PreTrainedConfig) -> list[int]:
    """That of each block, or 0 where it sees every position."""
    blocks = hf_config.num_hidden_layers
    layer_types = getattr(hf_config, "layer_types", None) or [SLIDING_ATTENTION] * blocks
    require(len(layer_types) == blocks, "layer_types does not have one entry for each block")
    for layer_type in layer_types:
        require(layer_type in (FULL_ATTENTION, SLIDING_ATTENTION), f"layers of type {layer_type!r} are not supported")
    window = getattr(hf_config, "sliding_window", None) or 0
    # A window as long as the context hides nothing, and matters only where it marks a layer as having its own RoPE.
    if window >= hf_config.max_position_embeddings and not has_rope_by_layer_type(hf_config):
        window = 0
    return [window if layer_type == SLIDING_ATTENTION else 0 for layer_type in layer_types]
