"""SVD-LLM's sequential recovery of float factors: adapt one factor of every layer and merge, then the other."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job.devices import array, seeded, tensor
from exporter.job.workspace import Workspace
from exporter.nn.layers import BlockNet, MatrixNet
from exporter.recover.student import Student
from exporter.recover.training import Teacher, train
from quant.formats.matrix import Matrix
from runtime_cpu.ir.decoder import Decoder

_ADAPTER_RANK = 16
_PLACES = {"u": 1, "v": 0}


class _Adapted(nn.Module):
    """A float factor plus a low-rank change (LoRA), in proportion to the size of each row."""

    def __init__(self, factor: MatrixNet, generator: torch.Generator) -> None:
        super().__init__()
        rows, columns = factor.matrix.rows, factor.matrix.columns
        self.factor, self.sizes = factor, factor.dense().square().mean(1, keepdim=True).sqrt()
        down = torch.randn(_ADAPTER_RANK, columns, generator=generator) / _ADAPTER_RANK**0.5
        self.down, self.up = nn.Parameter(down, False), nn.Parameter(torch.zeros(rows, _ADAPTER_RANK), False)

    def forward(self, x: Tensor) -> Tensor:
        change = functional.linear(functional.linear(x, self.down.to(x.dtype)), (self.sizes * self.up).to(x.dtype))
        return self.factor(x) + change

    def merged(self) -> MatrixNet:
        weight = tensor(self.factor.describe().dense()) + self.sizes * self.up @ self.down
        return MatrixNet(Matrix.from_floats(array(weight)), self.factor.dtype)


def _chains(block: BlockNet) -> list[Any]:
    segments: list[Any] = [segment for linear in block.linears.values() for segment in linear.segments]
    return [segment for segment in segments if len(segment) == 2]


def _merge(place: int, block: BlockNet) -> None:
    for chain in _chains(block):
        chain[place] = chain[place].merged()


def recover(decoder: Decoder, teacher: Teacher, windows: int, order: str, work: Workspace) -> Decoder:
    """`order` is "uv" or "vu"."""
    generator = seeded(teacher.seed)
    for name in order:
        student, place, adapters = Student(decoder), _PLACES[name], []
        for chain in [chain for block in student.blocks for chain in _chains(block)]:
            chain[place] = _Adapted(chain[place], generator)
            adapters += [chain[place].up, chain[place].down]
        train(student, teacher, adapters, math.ceil(windows / 2), f"Recovering W_{name}", work / name)
        decoder = student.store(work / name, partial(_merge, place))
    return decoder
