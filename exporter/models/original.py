"""The uncompressed model in our description: float16, padded to the kernels' widths, read a block at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exporter.job.devices import halves
from exporter.models.architecture import Architecture
from exporter.models.padding import Axis
from exporter.models.weights import Weights
from quant.formats.matrix import Matrix
from runtime_cpu.errors import InputError, require
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear

_ROWS_AT_ONCE = 1024
"""Large matrices become float32 in pieces, to bound the memory."""


def read_original(architecture: Architecture, weights: Weights) -> Decoder:
    _check_tensor_names(architecture, weights)
    family = architecture.family
    config = architecture.config
    width = architecture.exact.hidden
    reader = _Reader(architecture, weights)
    tokens = Axis(config.vocab, config.embedding_rows)

    embedding = reader.tensor(f"{family.embedding}.weight", config.vocab, width)
    head = reader.tensor(f"{family.head}.weight", config.vocab, width)
    tied = architecture.tied and embedding.equal(head)
    embedding_gain = np.full(config.hidden, width**0.5 if family.scaled_embedding else 1, np.float16)

    head_bias = None
    if family.layer_norm:
        head_bias = halves(tokens.pad(reader.folded_bias(family.final_norm, head), 0))
    positions = None
    if family.positions:
        stored = reader.tensor(f"{family.positions}.weight", config.max_positions + family.position_offset, width)
        rows = Axis(config.max_positions, config.position_rows)
        positions = _matrix(stored[family.position_offset :], rows, reader.residual)

    return Decoder(
        config=config,
        embedding=(_matrix(embedding, tokens, reader.residual),),
        embedding_transform=InputTransform(embedding_gain),
        blocks=_Blocks(architecture, reader),
        head_transform=InputTransform(reader.norm(family.final_norm, reader.hidden)),
        head=None if tied else (_matrix(head, tokens, reader.hidden),),
        head_bias=head_bias,
        positions=positions,
    )


def _check_tensor_names(architecture: Architecture, weights: Weights) -> None:
    family = architecture.family
    linears = family.block_modules(architecture.blocks, family.linears)
    norms = [family.final_norm, *family.block_modules(architecture.blocks, family.input_norms | family.output_norms)]
    modules = [family.embedding, family.head, family.positions, *linears, *norms]
    required = {f"{module}.weight" for module in modules if module}
    if family.layer_norm:
        required |= {f"{module}.bias" for module in norms}
    optional = {f"{module}.bias" for module in linears}
    if unknown := weights.names - required - optional:
        raise InputError(f"the checkpoint's tensor {min(unknown)} belongs to no feature that we implement")
    if missing := required - set(weights.names):
        raise InputError(f"the checkpoint has no tensor {min(missing)}")


def _matrix(weight: Tensor, rows: Axis, columns: Axis) -> Matrix:
    pieces = rows.pad(weight, 0).split(_ROWS_AT_ONCE)
    return Matrix.stack([Matrix.from_floats(columns.pad(piece.float(), 1).numpy()) for piece in pieces])


class _Reader:
    """Reads tensors of known shapes."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.names = weights.names
        self._weights = weights
        self._norm_offset = architecture.family.norm_offset
        config = architecture.config
        self.hidden = Axis(architecture.exact.hidden, config.hidden)
        """Of what comes out of a norm."""
        self.residual = Axis(architecture.exact.hidden, config.hidden, pad_with_mean=config.layer_norm)
        """Of what is added to the residual."""

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._weights.read(name)
        require(tensor.shape == shape, f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def norm(self, module: str, axis: Axis) -> NDArray[np.float16]:
        """Padding shrinks the root mean square by √(size / padded size), so the weight shrinks with it."""
        weight = self.tensor(f"{module}.weight", axis.size).float() + self._norm_offset
        return halves(axis.pad(weight, 0) * (axis.size / axis.padded_size) ** 0.5)

    def folded_bias(self, norm: str, weight: Tensor) -> Tensor:
        """W b: a LayerNorm's bias b, as it comes out of the matrix W after it."""
        bias = self.tensor(f"{norm}.bias", weight.shape[1]).float()
        return torch.cat([rows.float() @ bias for rows in weight.split(_ROWS_AT_ONCE)])


class _Blocks(Sequence[Block]):
    """Each block is read from the checkpoint whenever it is used."""

    def __init__(self, architecture: Architecture, reader: _Reader) -> None:
        self._architecture = architecture
        self._reader = reader

    def __len__(self) -> int:
        return self._architecture.blocks

    def __getitem__(self, index: Any) -> Any:
        return _BlockReader(self._architecture, self._reader, range(len(self))[index]).read()


class _BlockReader:
    def __init__(self, architecture: Architecture, reader: _Reader, index: int) -> None:
        self._reader = reader
        self._family = architecture.family
        self._prefix = self._family.block.format(index)
        self._config = config = architecture.config.blocks[index]
        exact = architecture.exact.blocks[index]

        def heads(count: int, rotated: bool = False) -> Axis:
            rope_pairs = len(exact.mixer.rope.frequencies) if rotated else 0
            return Axis(exact.mixer.head_dim, config.mixer.head_dim, count, rope_pairs)

        intermediate = Axis(exact.feed_forward.width, config.feed_forward.width)
        self._inputs = {
            "attention": reader.hidden,
            "attended": heads(config.mixer.heads),
            "mlp": reader.hidden,
            "gated": intermediate,
        }
        """Of each group."""
        self._outputs = {
            "q": heads(config.mixer.heads, rotated=True),
            "k": heads(config.mixer.kv_heads, rotated=True),
            "v": heads(config.mixer.kv_heads),
            "o": reader.residual,
            "gate": intermediate,
            "up": intermediate,
            "down": reader.residual,
        }
        """Of each layer."""
        self._one_head = heads(1, rotated=True)

    def read(self) -> Block:
        transforms = {}
        linears = {}
        for group in self._config.groups:
            inputs = self._inputs[group.name]
            norm = f"{self._prefix}.{self._family.input_norms[group.name]}" if group.reads_residual else None
            gain = self._reader.norm(norm, inputs) if norm else np.ones(inputs.padded_size, np.float16)
            transforms[group.name] = InputTransform(gain)
            for layer in group.layers:
                linears[layer] = self._linear(layer, inputs, norm)

        norms = {}
        for layer, module in self._family.output_norms.items():
            axis = self._one_head if layer in self._config.mixer.output_norms else self._reader.hidden
            norms[layer] = self._reader.norm(f"{self._prefix}.{module}", axis)
        return Block.from_names(self._config, transforms, linears, norms=norms)

    def _linear(self, layer: str, inputs: Axis, input_norm: str | None) -> Linear:
        outputs = self._outputs[layer]
        weight = self._own_rows(layer, "weight", inputs.size)
        biases = []
        if f"{self._prefix}.{self._family.linears[layer]}.bias" in self._reader.names:
            biases.append(self._own_rows(layer, "bias").float())
        if input_norm and self._family.layer_norm:
            biases.append(self._reader.folded_bias(input_norm, weight))
        bias = halves(outputs.pad(torch.stack(biases).sum(0), 0)) if biases else None
        segment = (_matrix(weight, outputs, inputs),)
        return Linear((segment,), bias)

    def _own_rows(self, layer: str, kind: str, *columns: int) -> Tensor:
        """The layer's part of a weight or bias, in which the checkpoint may stack several layers."""
        module = self._family.linears[layer]
        stacked = [other for other, its_module in self._family.linears.items() if its_module == module]
        sizes = [self._outputs[other].size for other in stacked]
        whole = self._reader.tensor(f"{self._prefix}.{module}.{kind}", sum(sizes), *columns)
        return whole.split(sizes)[stacked.index(layer)]
