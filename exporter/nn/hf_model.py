"""The transformers model that a folder of `--target hf` loads as. Importing this registers it.

The names of its parameters are those of the folder's tensors, which docs/format.md lists.
"""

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

from exporter.nn.attention import apply_rope, key_projection, rope_factors
from exporter.nn.block import ACTIVATIONS, normalize, output_norm
from runtime_cpu.io.hf_folder import MODEL_TYPE, decoder_config
from runtime_cpu.ir.config import CacheShape, Config, Group


class SvdllmConfig(PreTrainedConfig):
    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **stored: Any) -> None:
        super().__init__(**stored)
        self.tie_word_embeddings = stored.get("tie_word_embeddings", False)
        self.use_cache = stored.get("use_cache", True)
        if shape := stored.get("shape"):
            self.vocab_size = shape["vocab"]
            self.hidden_size = shape["hidden"]
            self.num_hidden_layers = len(stored["ranks"])
            self.max_position_embeddings = shape["max_positions"]


def _vectors(widths: dict[str, int]) -> nn.ParameterDict:
    return nn.ParameterDict({key: nn.Parameter(torch.ones(width)) for key, width in widths.items()})


def _factors(rows: int, columns: int, rank: int) -> nn.Sequential:
    """A rank of 0 stands for a whole matrix."""
    if not rank:
        return nn.Sequential(nn.Linear(columns, rows))
    return nn.Sequential(nn.Linear(columns, rank, bias=False), nn.Linear(rank, rows))


class _Layer(nn.Module):
    def __init__(self, config: Config, index: int, ranks: dict[str, int], cache: CacheShape | None) -> None:
        super().__init__()
        self.model_config = config
        self.block = config.blocks[index]
        self.index = index
        self.cache = cache
        shapes = self.block.shapes(cache)
        self.gains = _vectors({group.name: shapes[group.layers[0]][1] for group in self.block.groups})
        self.norms = _vectors(self.block.output_norms)
        for name, (rows, columns) in shapes.items():
            self.add_module(name, _factors(rows, columns, ranks[name]))
        if cache:
            attention = self.block.mixer
            self.pairs = nn.Buffer(torch.zeros(cache.width // 2).int())
            self.mix = nn.Buffer(torch.zeros(attention.kv_heads, cache.width))
            self.blend = nn.Buffer(torch.zeros_like(self.mix)) if attention.qk_norm else None
            self.expansion = nn.Parameter(torch.zeros(attention.expansion_shape(cache)))

    def _run_group(self, group: Group, x: Tensor) -> list[Tensor]:
        gain = self.gains[group.name]
        x = x.to(gain.dtype) * gain
        return [
            output_norm(getattr(self, name)(x), name, self.norms.get(name), self.block, self.model_config)
            for name in group.layers
        ]

    def _expand(self, keys: Tensor, values: Tensor, cache: CacheShape) -> tuple[Tensor, Tensor]:
        """From a low-rank cache's keys and values to whole heads."""
        head_dim = self.block.mixer.head_dim
        if self.blend is not None:
            keys = functional.linear(keys, key_projection(self.blend, self.pairs, cache.heads, head_dim).to(keys))
        keys = keys @ key_projection(self.mix, self.pairs, cache.heads, head_dim).to(keys)
        by_group = self.expansion[:, : cache.width].chunk(cache.heads)
        return keys, functional.linear(values, torch.block_diag(*by_group))

    def _attend(self, x: Tensor, positions: Tensor, visible: Tensor, past: DynamicCache | None) -> Tensor:
        config = self.block.mixer
        queries, keys, values = self._run_group(config.groups[0], x)
        if self.cache:
            keys, values = self._expand(keys, values, self.cache)
        factors = rope_factors(config.rope, positions)
        queries = apply_rope(queries, factors)
        keys = apply_rope(keys, factors)
        values = values.unflatten(-1, (config.kv_heads, -1)).transpose(1, 2)
        if past is not None:
            keys, values = past.update(keys, values, self.index)
        places = torch.arange(keys.shape[2], device=x.device)
        distances = places[-x.shape[1] :, None] - places
        in_window = (distances > 0) & (distances < (config.window or len(places)))
        mask = (distances == 0) | (visible & in_window)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=config.scale, enable_gqa=True
        )
        return self._run_group(config.groups[1], attended.transpose(1, 2).flatten(2))[0]

    def _feed_forward(self, x: Tensor) -> Tensor:
        config = self.block.feed_forward
        gate_up, down = config.groups
        activated = ACTIVATIONS[config.activation](*self._run_group(gate_up, x))
        return self._run_group(down, activated)[0]

    def forward(self, hidden: Tensor, positions: Tensor, visible: Tensor, past: DynamicCache | None) -> Tensor:
        hidden = hidden + self._attend(normalize(hidden, self.model_config), positions, visible, past)
        return hidden + self._feed_forward(normalize(hidden, self.model_config))


class SvdllmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = SvdllmConfig
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012
    _no_split_modules = ("_Layer",)

    def __init__(self, config: SvdllmConfig) -> None:
        super().__init__(config)
        shape = self.model_config = decoder_config(config.shape, len(config.ranks))
        cache = config.cache and CacheShape(*config.cache)
        self.embed_tokens = nn.Embedding(shape.embedding_rows, shape.hidden)
        self.positions = nn.Embedding(shape.position_rows, shape.hidden) if shape.learned_positions else None
        self.outlet = nn.Parameter(torch.ones(shape.hidden))  # the embedding's gain
        self.final = nn.Parameter(torch.ones(shape.hidden))  # the last norm's weight
        self.layers = nn.ModuleList(_Layer(shape, index, ranks, cache) for index, ranks in enumerate(config.ranks))
        self.lm_head = nn.Linear(shape.hidden, shape.embedding_rows, bias=shape.layer_norm)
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
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(input_ids)
        if cache is None and options.get("use_cache"):
            cache = DynamicCache()
        hidden = inputs_embeds.float() * self.outlet
        count = hidden.shape[1]
        if attention_mask is None:
            cached = 0 if cache is None else cache.get_seq_length()
            attention_mask = hidden.new_ones(1, cached + count).long()
        if position_ids is None:
            position_ids = (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:]
        if self.positions is not None:
            hidden = hidden + self.positions(position_ids)
        for layer in self.layers:
            hidden = layer(hidden, position_ids, attention_mask.bool()[:, None, None], cache)
        vocab = self.model_config.vocab
        features = normalize(hidden, self.model_config).to(self.final.dtype) * self.final
        logits = self.lm_head(features)[..., :vocab]
        loss = None if labels is None else self.loss_function(logits.contiguous(), labels, vocab, **options)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)


AutoConfig.register(MODEL_TYPE, SvdllmConfig)
AutoModelForCausalLM.register(SvdllmConfig, SvdllmForCausalLM)
