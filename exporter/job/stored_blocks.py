"""Parts of a model as plain tensors, to wait on disk or to travel between processes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from exporter.job.cluster import Tensors
from exporter.job.workspace import Workspace
from quant.formats import bfloat16
from quant.formats.matrix import Matrix
from runtime_cpu.io.gguf_schema import Parts, block_tensors, linear_tensors, matrix_tensors, thin_tensors
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Block, Linear, ThinFactor

_CACHE_HEADS = "cache.heads"


def _as_tensor(values: NDArray) -> torch.Tensor:
    if values.dtype == bfloat16.DTYPE:
        return _as_tensor(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _as_array(values: torch.Tensor) -> NDArray:
    if values.dtype == torch.bfloat16:
        return values.view(torch.int16).numpy().view(bfloat16.DTYPE)
    return values.numpy()


def _as_parts(tensors: Tensors) -> Parts:
    return Parts({name: _as_array(values) for name, values in tensors.items()}, True)


def pack(matrices: Iterable[Matrix]) -> Tensors:
    tensors = {}
    for index, matrix in enumerate(matrices):
        for key, values in matrix_tensors(f"matrix.{index}", matrix):
            tensors[key] = _as_tensor(values)
    return tensors


def unpack(tensors: Tensors) -> tuple[Matrix, ...]:
    return _as_parts(tensors).matrices("matrix")


def pack_linear(linear: Linear) -> Tensors:
    return {name: _as_tensor(values) for name, values in linear_tensors({"layer": linear})}


def unpack_linear(tensors: Tensors) -> Linear:
    return _as_parts(tensors).linear("layer")


def pack_thin(thin: ThinFactor) -> Tensors:
    return {name: _as_tensor(values) for name, values in thin_tensors("group", thin)}


def unpack_thin(tensors: Tensors) -> ThinFactor:
    thin = _as_parts(tensors).thin("group")
    assert thin is not None
    return thin


@dataclass(frozen=True)
class StoredBlocks(Sequence[Block]):
    """Blocks in a workspace, each mapped only while something holds it."""

    work: Workspace
    config: Config

    def __len__(self) -> int:
        return len(self.config.blocks)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        tensors = self.work.load(f"block-{index}")
        return _as_parts(tensors).block("", self.config.blocks[index], int(tensors[_CACHE_HEADS]))

    def __setitem__(self, index: int, block: Block) -> None:
        tensors = {name: _as_tensor(values) for name, values in block_tensors(block)}
        tensors[_CACHE_HEADS] = torch.tensor(block.cache_shape.heads)
        self.work.save(f"block-{index}", tensors)
