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
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.hf_folder import MODEL_TYPE, CompactRank, Ranks, check_version, decoder_config, shared_rank
from runtime_cpu.ir.config import CacheShape, Config, Group


class SvdllmConfig(PreTrainedConfig):
    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **stored: Any) -> None:
        super().__init__(**stored)
        self.tie_word_embeddings = stored.get("tie_word_embeddings", False)
        self.use_cache = stored.get("use_cache", True)
        if shape := stored.get("shape"):
            check_version(stored["format_version"])
            self.vocab_size = shape["vocab"]
            self.hidden_size = shape["hidden"]
            self.num_hidden_layers = len(stored["ranks"])
            self.max_position_embeddings = shape["max_positions"]


def _vectors(widths: dict[str, int]) -> nn.ParameterDict:
    return nn.ParameterDict({key: nn.Parameter(torch.ones(width)) for key, width in widths.items()})


class _ThinFactor(nn.Module):
    """[I | A] · P, as `ThinFactor` defines it. A is a Linear module of its own, so that PEFT can adapt it."""

    def __init__(self, factor: nn.Linear, rest_count: int) -> None:
        super().__init__()
        self.width = factor.in_features + factor.out_features
        self.factor = factor
        self.rest = nn.Buffer(torch.zeros(rest_count).int())

    def _pivots(self) -> Tensor:
        """Checked here, because transformers loads a buffer without telling its module."""
        rest = self.rest.long()
        gaps = rest.diff(prepend=rest.new_tensor([-1]), append=rest.new_tensor([self.width]))
        require(bool((gaps > 0).all()), "the permutation of a thin factor is damaged")
        return rest.new_ones(self.width).index_fill(0, rest, 0).nonzero()[:, 0]


class _InputFactor(_ThinFactor):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__(nn.Linear(width - rank, rank, bias=False), width - rank)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self._pivots()) + self.factor(x.index_select(-1, self.rest))


class _OutputFactor(_ThinFactor):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__(nn.Linear(rank, width - rank, bias=False), width - rank)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, z: Tensor) -> Tensor:
        places = torch.cat([self._pivots(), self.rest]).argsort()
        return torch.cat([z, self.factor(z)], -1).index_select(-1, places) + self.bias


def _factors(rows: int, columns: int, rank: int | CompactRank) -> nn.Sequential:
    """Those of one layer, without a thin factor that its group shares."""
    match rank:
        case {"side": "input", "rank": int(width)}:
            return nn.Sequential(nn.Linear(width, rows))
        case {"side": "output", "rank": int(width)}:
            return nn.Sequential(nn.Linear(columns, width, bias=False), _OutputFactor(rows, width))
        case 0:
            return nn.Sequential(nn.Linear(columns, rows))
        case int():
            return nn.Sequential(nn.Linear(columns, rank, bias=False), nn.Linear(rank, rows))
    raise InputError(f"{rank!r} is not a layer's rank")


class _Layer(nn.Module):
    def __init__(self, config: Config, index: int, ranks: Ranks, cache: CacheShape | None) -> None:
        super().__init__()
        self.model_config = config
        self.block = config.blocks[index]
        self.index = index
        self.cache = cache
        shapes = self.block.shapes(cache)
        self.gains = _vectors({group.name: shapes[group.layers[0]][1] for group in self.block.groups})
        self.norms = _vectors(self.block.output_norms)
        self.thin = nn.ModuleDict()
        for group in self.block.groups:
            if rank := shared_rank(ranks, group):
                self.thin[group.name] = _InputFactor(shapes[group.layers[0]][1], rank)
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
        if group.name in self.thin:
            x = self.thin[group.name](x)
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
