"""The uncompressed model in our description: float16, padded to the kernels' widths, read a block at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exporter.checkpoint import Checkpoint
from quant.matrix import STEP_COLUMNS, TILE_ROWS, Matrix, round_up
from runtime_cpu.description import READERS, Block, Config, Decoder, Inlet, Linear
from runtime_cpu.errors import require
from runtime_cpu.validation import MAX_BLOCKS, validate_config

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def describe(source: Any) -> Config:
    """Our config for one of transformers'. Zero channels pad it, and the constants undo their effect."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, head_dim, heads = source.rope_parameters, source.head_dim, source.num_attention_heads
    require(rope["rope_type"] in _FIXED_ROPES, f"RoPE scaling of type {rope['rope_type']!r} is not supported")
    require(rope.get("partial_rotary_factor", 1) == 1 and head_dim % 2 == 0, "partial rotary is not supported")
    require(0 < source.num_hidden_layers <= MAX_BLOCKS, f"the number of blocks is not between 1 and {MAX_BLOCKS}")
    frequencies, amplitude = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    if rope["rope_type"] != "default":
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](source)
    hidden = round_up(source.hidden_size, STEP_COLUMNS)
    padded_head = round_up(head_dim, STEP_COLUMNS if heads % 2 else TILE_ROWS)
    config = Config(
        hidden=hidden,
        intermediate=round_up(source.intermediate_size, STEP_COLUMNS),
        heads=heads,
        kv_heads=source.num_key_value_heads,
        head_dim=padded_head,
        vocab=source.vocab_size,
        max_positions=source.max_position_embeddings,
        norm_epsilon=source.rms_norm_eps * source.hidden_size / hidden,
        attention_scale=float(amplitude**2 / head_dim**0.5),
        frequencies=(*frequencies.tolist(), *[0.0] * ((padded_head - head_dim) // 2)),
    )
    validate_config(config)
    return config


def count_parameters(source: Any) -> int:
    """Of the matrices and norms, from the config alone."""
    heads = 2 * (source.num_attention_heads + source.num_key_value_heads) * source.head_dim
    block = heads + 3 * source.intermediate_size + 2
    tables = source.vocab_size * (1 if source.tie_word_embeddings else 2)
    return source.hidden_size * (source.num_hidden_layers * block + tables + 1)


class _Axis:
    """Where each of the checkpoint's channels goes along one of our padded axes."""

    def __init__(self, size: int, padded: int, heads: int = 1, rotary: bool = False) -> None:
        places = torch.arange(size)
        if rotary:  # transformers pairs channel i with i + size / 2; we keep the two side by side
            places = places % (size // 2) * 2 + places // (size // 2)
        self.places = (places + padded * torch.arange(heads)[:, None]).flatten()
        self.padded, self.unchanged = heads * padded, size == padded and not rotary

    def spread(self, tensor: Tensor, dim: int) -> Tensor:
        if self.unchanged:
            return tensor
        shape = [self.padded if axis == dim else size for axis, size in enumerate(tensor.shape)]
        return tensor.new_zeros(shape).index_copy_(dim, self.places, tensor)


class _Reader(Sequence[Block]):
    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self._checkpoint, self._config, source = checkpoint, config, checkpoint.config
        self.hidden = hidden = _Axis(source.hidden_size, config.hidden)
        inner, head = _Axis(source.intermediate_size, config.intermediate), (source.head_dim, config.head_dim)
        self._axes = {
            "q": (_Axis(*head, config.heads, rotary=True), hidden),
            "k": (_Axis(*head, config.kv_heads, rotary=True), hidden),
            "v": (_Axis(*head, config.kv_heads), hidden),
            "o": (hidden, _Axis(*head, config.heads)),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "down": (hidden, inner),
        }

    def _read(self, name: str, *axes: _Axis) -> NDArray[np.float32]:
        tensor = self._checkpoint.tensor(name, *(len(axis.places) for axis in axes))
        for dim, axis in enumerate(axes):
            tensor = axis.spread(tensor, dim)
        return tensor.numpy()

    def matrix(self, name: str, rows: _Axis, columns: _Axis) -> Matrix:
        return Matrix.from_floats(self._read(f"{name}.weight", rows, columns))

    def norm(self, name: str) -> Inlet:
        share = len(self.hidden.places) / self.hidden.padded
        return Inlet((self._read(f"{name}.weight", self.hidden) * share**0.5).astype(np.float16))

    def __len__(self) -> int:
        return self._checkpoint.config.num_hidden_layers

    def __getitem__(self, index: Any) -> Any:
        family = self._checkpoint.family
        prefix, linears = family.block.format(range(len(self))[index]), {}
        for name, (rows, columns) in self._axes.items():
            path = f"{prefix}.{family.linears[name]}"
            bias = self._read(f"{path}.bias", rows) if f"{path}.bias" in self._checkpoint.files else None
            linears[name] = Linear(((self.matrix(path, rows, columns),),), None if bias is None else bias.astype("f2"))
        inlets = {
            inlet: self.norm(f"{prefix}.{family.norms[inlet]}")
            if inlet in family.norms
            else Inlet(np.ones(self._axes[names[0]][1].padded, np.float16))
            for inlet, names in READERS.items()
        }
        return Block(inlets, linears)


def _refuse_unknown_tensors(checkpoint: Checkpoint) -> None:
    family = checkpoint.family
    blocks = [family.block.format(index) for index in range(checkpoint.config.num_hidden_layers)]
    linears = [f"{block}.{name}" for block in blocks for name in family.linears.values()]
    norms = [f"{block}.{name}" for block in blocks for name in family.norms.values()]
    known = {f"{name}.weight" for name in (family.embedding, family.head, family.final_norm, *linears, *norms)}
    for name in checkpoint.files.keys() - known - {f"{name}.bias" for name in linears}:
        require(name.endswith(".inv_freq"), f"the checkpoint's tensor {name} belongs to no feature that we implement")


def read_original(checkpoint: Checkpoint, config: Config) -> Decoder:
    _refuse_unknown_tensors(checkpoint)
    family, reader, tokens = checkpoint.family, _Reader(checkpoint, config), _Axis(config.vocab, config.table_rows)
    embedding, head = reader.matrix(family.embedding, tokens, reader.hidden), None
    if not checkpoint.config.tie_word_embeddings or f"{family.head}.weight" in checkpoint.files:
        matrix = reader.matrix(family.head, tokens, reader.hidden)
        same = np.array_equal(matrix.codes, embedding.codes) and np.array_equal(matrix.scales, embedding.scales)
        head = None if same and checkpoint.config.tie_word_embeddings else (matrix,)
    outlet = Inlet(np.ones(config.hidden, np.float16))
    return Decoder(config, (embedding,), outlet, reader, reader.norm(family.final_norm), head)
