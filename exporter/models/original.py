"""The uncompressed model in our description: float16, padded to the kernels' widths, read a block at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exporter.job.devices import halves
from exporter.models.architecture import Architecture
from exporter.models.weights import Weights
from quant.formats.matrix import Matrix
from runtime_cpu.errors import InputError, require
from runtime_cpu.ir.decoder import INPUT_OF, Block, Decoder, InputTransform, Linear

_ROWS_AT_ONCE = 1024


class _Axis:
    """Where each of the checkpoint's channels goes along one of our padded axes."""

    def __init__(self, size: int, padded: int, heads: int = 1, pairs: int = 0, averaged: bool = False) -> None:
        places = np.arange(size)
        if pairs:  # transformers turns channel i with i + pairs; we keep the two side by side
            places[: 2 * pairs] = places[: 2 * pairs] % pairs * 2 + places[: 2 * pairs] // pairs
        self.places = torch.from_numpy((places + padded * np.arange(heads)[:, None]).ravel())
        self.padded, self.unchanged, self.averaged = heads * padded, size == padded and not pairs, averaged

    def spread(self, tensor: Tensor, dim: int) -> Tensor:
        """The padding is zero, or the mean where a LayerNorm will take that away."""
        if self.unchanged:
            return tensor
        result = tensor.new_zeros([self.padded if axis == dim else size for axis, size in enumerate(tensor.shape)])
        if self.averaged:
            tensor = tensor.float()
            result = result + tensor.mean(dim, keepdim=True)
        return result.index_copy_(dim, self.places, tensor)


def _matrix(weight: Tensor, rows: _Axis, columns: _Axis) -> Matrix:
    pieces = rows.spread(weight, 0).split(_ROWS_AT_ONCE)
    return Matrix.stack([Matrix.from_floats(columns.spread(piece.float(), 1).numpy()) for piece in pieces])


class _Reader(Sequence[Block]):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self._weights, self._family, self._length = weights, architecture.family, architecture.blocks
        exact, self._config = architecture.exact, (config := architecture.config)
        self.hidden = hidden = _Axis(exact.hidden, config.hidden)
        self.residual = _Axis(exact.hidden, config.hidden, averaged=config.centred)
        inner, head = _Axis(exact.intermediate, config.intermediate), (exact.head_dim, config.head_dim)
        self._head = _Axis(*head, pairs=(pairs := len(exact.frequencies)))
        self._axes = {
            "q": (_Axis(*head, config.heads, pairs), hidden),
            "k": (_Axis(*head, config.kv_heads, pairs), hidden),
            "v": (_Axis(*head, config.kv_heads), hidden),
            "o": (self.residual, _Axis(*head, config.heads)),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "down": (self.residual, inner),
        }

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._weights.read(name)
        require(tensor.shape == shape, f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def norm(self, name: str, axis: _Axis) -> np.ndarray:
        weight = self.read(f"{name}.weight", len(axis.places)).float() + self._family.norm_offset
        return halves(axis.spread(weight, 0) * (len(axis.places) / axis.padded) ** 0.5)

    def carried_bias(self, norm: str, weight: Tensor) -> Tensor:
        """A LayerNorm's bias, as it comes out of the matrix after it."""
        bias = self.read(f"{norm}.bias", weight.shape[1]).float()
        return torch.cat([rows.float() @ bias for rows in weight.split(_ROWS_AT_ONCE)])

    def _linear(self, prefix: str, name: str) -> Linear:
        family, (rows, columns) = self._family, self._axes[name]
        path = f"{prefix}.{family.linears[name]}"
        fused = {
            key: len(self._axes[key][0].places) for key, at in family.linears.items() if at == family.linears[name]
        }

        def own(kind: str, *rest: int) -> Tensor:
            whole = self.read(f"{path}.{kind}", sum(fused.values()), *rest)
            return whole.split(list(fused.values()))[list(fused).index(name)]

        weight = own("weight", len(columns.places))
        biases = [own("bias").float()] if f"{path}.bias" in self._weights.names else []
        if family.layer_norm and INPUT_OF[name] in family.norms:
            biases.append(self.carried_bias(f"{prefix}.{family.norms[INPUT_OF[name]]}", weight))
        bias = halves(rows.spread(torch.stack(biases).sum(0), 0)) if biases else None
        return Linear(((_matrix(weight, rows, columns),),), bias)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        family, config = self._family, self._config
        prefix = family.block.format(range(len(self))[index])
        norms = {
            key: self.norm(f"{prefix}.{name}", self._head if key in ("q", "k") else self.hidden)
            for key, name in family.norms.items()
        }
        inlets = {
            inlet: InputTransform(norms.pop(inlet, np.ones(self._axes[names[0]][1].padded, np.float16)))
            for inlet, names in config.readers.items()
        }
        linears = {name: self._linear(prefix, name) for name in family.linears}
        return Block.from_names(config.blocks[index], inlets, linears, norms=norms)


def _refuse_unknown_tensors(architecture: Architecture, weights: Weights) -> None:
    family = architecture.family
    blocks = [family.block.format(index) for index in range(architecture.blocks)]
    linears = [f"{block}.{name}" for block in blocks for name in family.linears.values()]
    norms = [family.final_norm, *(f"{block}.{name}" for block in blocks for name in family.norms.values())]
    needed = {f"{name}.weight" for name in (family.embedding, family.positions, *linears, *norms) if name}
    known = {f"{family.head}.weight", *(f"{name}.bias" for name in linears + norms * family.layer_norm)}
    if unknown := weights.names - needed - known:
        raise InputError(f"the checkpoint's tensor {min(unknown)} belongs to no feature that we implement")
    if missing := needed - weights.names:
        raise InputError(f"the checkpoint has no tensor {min(missing)}")


def read_original(architecture: Architecture, weights: Weights) -> Decoder:
    _refuse_unknown_tensors(architecture, weights)
    family, config, width = architecture.family, architecture.config, architecture.exact.hidden
    reader, tokens = _Reader(architecture, weights), _Axis(config.vocab, config.embedding_rows)
    rows = head_rows = reader.read(f"{family.embedding}.weight", config.vocab, width)
    head = bias = positions = None
    if not architecture.tied or f"{family.head}.weight" in weights.names:
        head_rows = reader.read(f"{family.head}.weight", config.vocab, width)
        if not (architecture.tied and rows.dtype == head_rows.dtype and rows.equal(head_rows)):
            head = (_matrix(head_rows, tokens, reader.hidden),)
    if family.layer_norm:
        bias = halves(tokens.spread(reader.carried_bias(family.final_norm, head_rows), 0))
    if family.positions:
        table = reader.read(f"{family.positions}.weight", config.max_positions + family.position_offset, width)
        places = _Axis(config.max_positions, config.position_rows)
        positions = _matrix(table[family.position_offset :], places, reader.residual)
    outlet = InputTransform(np.full(config.hidden, width**0.5 if family.scaled_embedding else 1, np.float16))
    final = InputTransform(reader.norm(family.final_norm, reader.hidden))
    return Decoder(config, (_matrix(rows, tokens, reader.residual),), outlet, reader, final, head, bias, positions)
