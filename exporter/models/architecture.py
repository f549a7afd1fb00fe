"""Read a config.json, refuse what we do not implement, and describe the rest as our own config."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from exporter.job.reading import read_json, reading
from exporter.models.families import TEXT_PARTS, Family, family_of
from quant.formats import STEP_COLUMNS, TILE_ROWS
from quant.formats.matrix import round_up
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Origin
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.flat_config import FlatConfig
from runtime_cpu.ir.validation import MAX_BLOCKS, validate_config

_ROPES = ("default", "linear", "llama3", "yarn", "longrope")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_NOT_GENERATORS = ("Classification", "QuestionAnswering", "RewardModel")
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Architecture:
    family: Family
    source: Any
    """The config as transformers reads it."""
    exact: FlatConfig
    """At the model's own widths."""

    @property
    def blocks(self) -> int:
        return self.source.num_hidden_layers

    @property
    def tied(self) -> bool:
        return bool(self.source.tie_word_embeddings)

    @property
    def config(self) -> Config:
        """At the kernels' widths. Zero channels pad it, and the constants undo their effect."""
        exact = self.exact
        hidden = round_up(exact.hidden, STEP_COLUMNS)
        head_dim = round_up(exact.head_dim, STEP_COLUMNS if exact.heads % 2 else TILE_ROWS)

        def padded(frequencies: tuple[float, ...]) -> tuple[float, ...]:
            return frequencies + (0.0,) * (head_dim // 2 - len(frequencies)) if frequencies else ()

        flat = replace(
            exact,
            hidden=hidden,
            intermediate=round_up(exact.intermediate, STEP_COLUMNS),
            head_dim=head_dim,
            norm_epsilon=exact.norm_epsilon * exact.hidden / hidden,
            head_norm_epsilon=exact.head_norm_epsilon * exact.head_dim / head_dim,
            frequencies=padded(exact.frequencies or (0.0,)),
            long_frequencies=padded(exact.long_frequencies),
            local_frequencies=padded(exact.local_frequencies),
        )
        return flat.with_blocks(self.blocks)

    @property
    def origin(self) -> Origin:
        layers_of: dict[str, list[str]] = {}
        for layer, stored_name in self.family.linears.items():
            layers_of.setdefault(stored_name, []).append(layer)
        stacked = tuple(tuple(layers) for layers in layers_of.values())
        return Origin(self.source, self.exact.with_blocks(self.blocks), stacked)

    @property
    def parameters(self) -> int:
        """Of the matrices and the main norms."""
        exact = self.exact
        block = sum(map(math.prod, exact.with_blocks(self.blocks).blocks[0].shapes().values())) + 2 * exact.hidden
        rows = exact.vocab * (1 if self.tied else 2) + exact.max_positions * exact.learned_positions
        return self.blocks * block + (rows + 1) * exact.hidden


def read_architecture(path: Path) -> Architecture:
    from transformers import CONFIG_MAPPING

    outer = raw = read_json(path)
    kind = str(raw.get("model_type"))
    if kind in TEXT_PARTS:
        kind, raw = TEXT_PARTS[kind], raw.get("text_config", {})
    family = family_of(kind)
    with reading(str(path)):
        own_code = str(outer.get("auto_map", {}).get("AutoModelForCausalLM", ""))
        native = not own_code or (kind == "phi3" and own_code.endswith("Phi3ForCausalLM"))
        require(native, "this model needs its own code, which is never run")
        for name in outer.get("architectures") or ():
            require(not name.endswith(_NOT_GENERATORS), f"a {name} does not generate text")
        for key, allowed in (family.required | {"quantization_config": (None,)}).items():
            value = raw.get(key, outer.get(key, allowed[0]))
            require(value in allowed, f"the setting {key} = {value!r} is not supported")
        source = CONFIG_MAPPING[kind].from_dict(raw)
        require(0 < source.num_hidden_layers <= MAX_BLOCKS, f"the number of blocks is not between 1 and {MAX_BLOCKS}")
        architecture = Architecture(family, source, _describe(family, source))
        validate_config(architecture.config)
    return architecture


def _describe(family: Family, source: Any) -> FlatConfig:
    heads, hidden = source.num_attention_heads, source.hidden_size
    head_dim, epsilon = getattr(source, "head_dim", None) or hidden // heads, _LAYER_NORM_EPSILON
    embedded = getattr(source, "word_embed_proj_dim", hidden)
    require(embedded == hidden, f"the setting word_embed_proj_dim = {embedded} is not supported")
    if not family.layer_norm:
        epsilon = float(source.rms_norm_eps)
    config = FlatConfig(
        hidden=hidden,
        intermediate=getattr(source, family.intermediate),
        heads=heads,
        kv_heads=getattr(source, "num_key_value_heads", None) or heads,
        head_dim=head_dim,
        vocab=source.vocab_size,
        max_positions=source.max_position_embeddings,
        norm_epsilon=epsilon,
        attention_scale=getattr(source, "query_pre_attn_scalar", head_dim) ** -0.5,
        frequencies=(),
        windows=_windows(source),
        activation=family.activation,
        centred=family.layer_norm,
        learned_positions=family.positions is not None,
        head_norms="q" in family.norms,
        head_norm_epsilon=epsilon if "q" in family.norms else 0.0,
        post_norms="o" in family.norms,
    )
    return config if family.positions else _with_rope(config, source)


def _windows(source: Any) -> tuple[int, ...]:
    window = getattr(source, "sliding_window", None) or 0
    kinds = getattr(source, "layer_types", None) or [_LAYER_TYPES[1]] * source.num_hidden_layers
    for kind in kinds:
        require(kind in _LAYER_TYPES, f"layers of type {kind!r} are not supported")
    windows = tuple(window if kind == _LAYER_TYPES[1] else 0 for kind in kinds)
    return windows if any(windows) and (window < source.max_position_embeddings or _by_layer_type(source)) else ()


def _by_layer_type(source: Any) -> bool:
    return any(kind in getattr(source, "rope_parameters", ()) for kind in _LAYER_TYPES)


def _with_rope(config: FlatConfig, source: Any) -> FlatConfig:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    def turning(layer_type: str | None, length: int | None = None) -> tuple[tuple[float, ...], float]:
        rope = source.rope_parameters[layer_type] if layer_type else source.rope_parameters
        require(rope["rope_type"] in _ROPES, f"RoPE scaling of type {rope['rope_type']!r} is not supported")
        share = rope.get("partial_rotary_factor", 1)
        require(share == 1 or source.model_type == "phi3", f"partial_rotary_factor = {share} is not supported")
        width = int(config.head_dim * share)
        require(width % 2 == 0, f"an odd rotary width, {width}, is not supported")
        frequencies, amplitude = 1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
        if rope["rope_type"] != "default":
            scaling = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
            frequencies, amplitude = scaling(source, seq_len=length, layer_type=layer_type)
        return tuple(frequencies.tolist()), float(amplitude)

    full, sliding = _LAYER_TYPES if _by_layer_type(source) else (None, None)
    frequencies, amplitude = turning(full)
    config = replace(config, frequencies=frequencies, amplitude=amplitude)
    if sliding:
        local, amplitude = turning(sliding)
        kinds = {rope["rope_type"] for rope in source.rope_parameters.values()}
        require(amplitude == 1 and "longrope" not in kinds, f"RoPE of types {sorted(kinds)} by layer is not supported")
        return replace(config, local_frequencies=local)
    if source.rope_parameters["rope_type"] != "longrope":
        return config
    threshold = source.rope_parameters["original_max_position_embeddings"]
    return replace(config, long_frequencies=turning(None, threshold + 1)[0], long_threshold=threshold)
