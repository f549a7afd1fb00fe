"""RoPE frequencies from a transformers config, scaled by transformers' own functions."""

from typing import TYPE_CHECKING

import torch

from runtime_cpu.errors import require
from runtime_cpu.ir.config import Rope

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


def has_rope_by_layer_type(hf_config: PreTrainedConfig) -> bool:
    parameters = getattr(hf_config, "rope_parameters", ())
    return FULL_ATTENTION in parameters or SLIDING_ATTENTION in parameters


def read_ropes(hf_config: PreTrainedConfig, head_dim: int, partial: bool) -> tuple[Rope, Rope]:
    """That of the layers with full attention, and that of the layers with a sliding window."""
    if not has_rope_by_layer_type(hf_config):
        rope = _read_rope(hf_config, head_dim, partial, layer_type=None)
        return rope, rope
    full = _read_rope(hf_config, head_dim, partial, FULL_ATTENTION)
    sliding = _read_rope(hf_config, head_dim, partial, SLIDING_ATTENTION)
    # Files store only the frequencies of the sliding layers.
    types = sorted({parameters["rope_type"] for parameters in hf_config.rope_parameters.values()})
    require(sliding.amplitude == 1 and "longrope" not in types, f"RoPE of types {types} by layer is not supported")
    return full, sliding


def _read_rope(hf_config: PreTrainedConfig, head_dim: int, partial: bool, layer_type: str | None) -> Rope:
    """Before scaling, pair i of a rotary width w has the frequency θ^(-2i / w)."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = hf_config.rope_parameters[layer_type] if layer_type else hf_config.rope_parameters
    rope_type = parameters["rope_type"]
    require(rope_type in _ROPE_TYPES, f"RoPE scaling of type {rope_type!r} is not supported")
    share = parameters.get("partial_rotary_factor", 1)
    require(share == 1 or partial, f"partial_rotary_factor = {share} is not supported")
    width = int(head_dim * share)
    require(width % 2 == 0, f"an odd rotary width, {width}, is not supported")

    if rope_type == "default":
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width)
        return Rope(tuple(frequencies.tolist()))
    scaled = ROPE_INIT_FUNCTIONS[rope_type]
    frequencies, amplitude = scaled(hf_config, layer_type=layer_type)
    if rope_type != "longrope":
        return Rope(tuple(frequencies.tolist()), float(amplitude))
    threshold = parameters["original_max_position_embeddings"]
    long_frequencies, _ = scaled(hf_config, seq_len=threshold + 1, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(amplitude), tuple(long_frequencies.tolist()), threshold)
