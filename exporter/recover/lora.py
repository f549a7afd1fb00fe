"""SVD-LLM's sequential recovery of float factors: adapt one factor of every layer and merge, then the other."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job.devices import array, seeded, tensor
from exporter.job.workspace import Workspace
from exporter.nn.block import BlockNet
from exporter.nn.linear import MatrixNet
from exporter.recover.student import Student
from exporter.recover.teacher import TrainingData
from exporter.recover.training import train
from quant.formats.matrix import Matrix
from runtime_cpu.ir.decoder import Decoder

_ADAPTER_RANK = 16
_PLACES = {"v": 0, "u": 1}  # W_v runs first


class _LoraFactor(nn.Module):
    """A float factor plus a low-rank change, in proportion to the size of each row."""

    def __init__(self, factor: MatrixNet, generator: torch.Generator) -> None:
        super().__init__()
        self.factor = factor
        self.row_sizes = factor.dense().square().mean(1, keepdim=True).sqrt()
        down = torch.randn(_ADAPTER_RANK, factor.matrix.columns, generator=generator) / _ADAPTER_RANK**0.5
        self.down = nn.Parameter(down, requires_grad=False)
        self.up = nn.Parameter(torch.zeros(factor.matrix.rows, _ADAPTER_RANK), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        latent = functional.linear(x, self.down.to(x.dtype))
        change = functional.linear(latent, (self.row_sizes * self.up).to(x.dtype))
        return self.factor(x) + change

    def merged(self) -> MatrixNet:
        weight = tensor(self.factor.describe().dense()) + self.row_sizes * self.up @ self.down
        return MatrixNet(Matrix.from_floats(array(weight)), self.factor.dtype)


def _factors(block: BlockNet, place: int) -> Iterator[tuple[nn.Module, str]]:
    """Each first factor (place 0) or second factor (1), as the module that holds it and its name there."""
    for group in block.config.groups:
        shared = block.transforms[group.name].thin
        if shared is not None and place == 0:
            yield shared, "factor"
        for name in group.layers:
            layer = block.linears[name]
            for segment in layer.segments:
                own = [(segment, key) for key, _ in segment.named_children()]
                if layer.thin is not None:
                    own.append((layer.thin, "factor"))
                if len(own) == 2:
                    yield own[place]
                elif shared is not None and place == 1:
                    yield own[0]


def _merge(place: int, block: BlockNet) -> None:
    for holder, name in list(_factors(block, place)):
        setattr(holder, name, getattr(holder, name).merged())


def recover(decoder: Decoder, data: TrainingData, windows: int, order: str, seed: int, work: Workspace) -> Decoder:
    """`order` is "uv" or "vu"."""
    generator = seeded(seed)
    for name in order:
        student = Student(decoder)
        place = _PLACES[name]
        adapters = []
        for block in student.blocks:
            for holder, key in list(_factors(block, place)):
                adapted = _LoraFactor(getattr(holder, key), generator)
                setattr(holder, key, adapted)
                adapters += [adapted.up, adapted.down]
        train(student, data, math.ceil(windows / 2), f"Recovering W_{name}", work / name, adapters)
        decoder = student.store(work / name, partial(_merge, place))
    return decoder
