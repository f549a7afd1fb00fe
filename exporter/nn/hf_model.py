"""The transformers model that a folder of `--target hf` loads as. Importing this registers it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from exporter.nn.attention import apply_rope, key_blends, rope_factors
from exporter.nn.layers import ACTIVATIONS, normalize, own_norm
from runtime_cpu.io.hf_folder import MODEL_TYPE, decoder_config
from runtime_cpu.ir.config import CacheShape, Config
from runtime_cpu.ir.decoder import INPUT_OF


class SvdllmConfig(PreTrainedConfig):
    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **stored: Any) -> None:
        super().__init__(**stored)
        self.tie_word_embeddings, self.use_cache = (
            stored.get("tie_word_embeddings", False),
            stored.get("use_cache", True),
        )
        if own := stored.get("shape"):
            self.vocab_size, self.hidden_size, self.num_hidden_layers = (
                own["vocab"],
                own["hidden"],
                len(stored["ranks"]),
            )
            self.max_position_embeddings = own["max_positions"]


def _vectors(widths: dict[str, int]) -> nn.ParameterDict:
    return nn.ParameterDict({key: nn.Parameter(torch.ones(width)) for key, width in widths.items()})


class _Layer(nn.Module):
    def __init__(self, config: Config, index: int, ranks: dict[str, int], cache: CacheShape | None) -> None:
        super().__init__()
        self.own, self.index, self.cache = config, index, cache
        shapes = config.shapes(cache or config.full_cache)
        self.gains = _vectors({INPUT_OF[name]: columns for name, (_, columns) in shapes.items()})
        self.norms = _vectors(config.output_norms)
        for name, (rows, columns) in shapes.items():
            first = [nn.Linear(columns, ranks[name], bias=False)] if ranks[name] else []
            self.add_module(name, nn.Sequential(*first, nn.Linear(ranks[name] or columns, rows)))
        if cache:
            self.pairs, self.mix = (
                nn.Buffer(torch.zeros(cache.width // 2).int()),
                nn.Buffer(torch.zeros(config.kv_heads, cache.width)),
            )
            self.blend = nn.Buffer(torch.zeros_like(self.mix)) if config.head_norms else None
            self.expansion = nn.Parameter(torch.zeros(config.expansion_shape(cache)))

    def _stage(self, inlet: str, x: Tensor) -> list[Tensor]:
        x = x.to(self.gains[inlet].dtype) * self.gains[inlet]
        return [own_norm(getattr(self, name)(x), name, self.norms, self.own) for name in self.own.readers[inlet]]

    def _attend(self, x: Tensor, positions: Tensor, visible: Tensor, past: DynamicCache | None) -> Tensor:
        config, (queries, keys, values) = self.own, self._stage("attention", x)
        if cache := self.cache:
            if self.blend is not None:
                keys = functional.linear(keys, key_blends(self.blend, self.pairs, cache.heads, config).to(keys))
            keys = keys @ key_blends(self.mix, self.pairs, cache.heads, config).to(keys)
            values = functional.linear(values, torch.block_diag(*self.expansion[:, : cache.width].chunk(cache.heads)))
        turns = rope_factors(config, self.index, positions)
        queries, keys = apply_rope(queries, turns), apply_rope(keys, turns)
        values = values.unflatten(-1, (config.kv_heads, -1)).transpose(1, 2)
        if past is not None:
            keys, values = past.update(keys, values, self.index)
        places = torch.arange(keys.shape[2], device=x.device)
        ages = places[-x.shape[1] :, None] - places
        mask = (ages == 0) | (visible & (ages > 0) & (ages < (config.window(self.index) or len(places))))
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=config.attention_scale, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, hidden: Tensor, positions: Tensor, visible: Tensor, past: DynamicCache | None) -> Tensor:
        hidden = (
            hidden + self._stage("attended", self._attend(normalize(hidden, self.own), positions, visible, past))[0]
        )
        gated = ACTIVATIONS[self.own.activation](*self._stage("mlp", normalize(hidden, self.own)))
        return hidden + self._stage("gated", gated)[0]


class SvdllmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = SvdllmConfig
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012
    _no_split_modules = ("_Layer",)

    def __init__(self, config: SvdllmConfig) -> None:
        super().__init__(config)
        self.own, cache = (
            (own := decoder_config(config.shape, len(config.ranks))),
            config.cache and CacheShape(*config.cache),
        )
        self.embed_tokens = nn.Embedding(own.embedding_rows, own.hidden)
        self.positions = nn.Embedding(own.position_rows, own.hidden) if own.learned_positions else None
        self.outlet, self.final = nn.Parameter(torch.ones(own.hidden)), nn.Parameter(torch.ones(own.hidden))
        self.layers = nn.ModuleList(_Layer(own, index, ranks, cache) for index, ranks in enumerate(config.ranks))
        self.lm_head = nn.Linear(own.hidden, own.embedding_rows, bias=own.centred)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        hidden = (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds).float() * self.outlet
        past = DynamicCache() if cache is None and options.get("use_cache") else cache
        count = hidden.shape[1]
        if attention_mask is None:
            attention_mask = hidden.new_ones(1, count + (0 if past is None else past.get_seq_length())).long()
        if position_ids is None:
            position_ids = (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:]
        if self.positions is not None:
            hidden = hidden + self.positions(position_ids)
        for layer in self.layers:
            hidden = layer(hidden, position_ids, attention_mask.bool()[:, None, None], past)
        logits = self.lm_head(normalize(hidden, self.own).to(self.final.dtype) * self.final)[..., : self.own.vocab]
        loss = None if labels is None else self.loss_function(logits.contiguous(), labels, self.own.vocab, **options)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=past)


AutoConfig.register(MODEL_TYPE, SvdllmConfig)
AutoModelForCausalLM.register(SvdllmConfig, SvdllmForCausalLM)
