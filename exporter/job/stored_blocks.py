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
from runtime_cpu.io.gguf_schema import Parts, block_tensors, matrix_tensors
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Block


def as_tensors(arrays: Iterable[tuple[str, NDArray]]) -> Tensors:
    def convert(values: NDArray) -> torch.Tensor:
        if values.dtype == bfloat16.DTYPE:
            return convert(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))

    return {name: convert(values) for name, values in arrays}


def as_parts(tensors: Tensors) -> Parts:
    def convert(values: torch.Tensor) -> NDArray:
        if values.dtype != torch.bfloat16:
            return values.numpy()
        return values.view(torch.int16).numpy().view(bfloat16.DTYPE)

    return Parts({name: convert(values) for name, values in tensors.items()}, stock_formats=True)


def pack(matrices: Iterable[Matrix], name: str = "matrix") -> Tensors:
    return as_tensors(pair for at, matrix in enumerate(matrices) for pair in matrix_tensors(f"{name}.{at}", matrix))


def unpack(tensors: Tensors, name: str = "matrix") -> tuple[Matrix, ...]:
    return as_parts(tensors).matrices(name)


@dataclass(frozen=True)
class StoredBlocks(Sequence[Block]):
    """Blocks in a workspace, each mapped only while something holds it."""

    work: Workspace
    config: Config
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        tensors = self.work.load(f"block-{range(self.length)[index]}")
        return as_parts(tensors).block("", self.config.blocks[index], int(tensors["cache.heads"]))

    def __setitem__(self, index: int, block: Block) -> None:
        heads = torch.tensor(block.cache_shape.heads)
        self.work.save(f"block-{index}", {**as_tensors(block_tensors(block)), "cache.heads": heads})
