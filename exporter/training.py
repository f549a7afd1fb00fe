"""Distillation: train some of a compressed model's parameters to predict what the original predicts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.network import (
    EndsNet,
    LinearNet,
    MatrixNet,
    Multiplier,
    block_nets,
    fast_dtype,
    final_features,
)
from exporter.progress import track
from quant.matrix import Matrix
from runtime_cpu.description import Decoder

WINDOWS_PER_STEP = 1
_SURVEYED = 3
_SCALE_RATE, _BIAS_RATE, _ADAPTER_RATE = 0.004, 0.008, 0.006
_ROWS_OF_LOGITS = 256
_ADAPTER_RANK = 16

Rates = tuple[list[Tensor], float]


class Teacher:
    """The original's predictions on the training windows, kept as what its head reads, and computed once."""

    def __init__(self, original: Decoder, windows: Tensor, steps: int, seed: int) -> None:
        self.ends = EndsNet(original, fast_dtype())
        self.windows = windows[: steps * WINDOWS_PER_STEP]
        self.features = final_features(self.ends, self.windows, "Recording the original")
        self.generator = torch.Generator().manual_seed(seed)
        self.batches = self._batches()

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            for rows in torch.randperm(len(self.windows), generator=self.generator).split(WINDOWS_PER_STEP):
                yield self.windows[rows], self.features[rows]


class Student(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.ends = EndsNet(decoder, fast_dtype())
        self.blocks = list(block_nets(decoder, fast_dtype()))
        self.stack = nn.Sequential(*self.blocks)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ends.features(self.stack(self.ends.embed(ids)))

    def linears(self) -> list[LinearNet]:
        return [linear for block in self.blocks for linear in block.linears.values()]

    def describe(self) -> Decoder:
        return self.ends.describe([block.describe() for block in self.blocks])


def _backpropagate_kl(student: Student, teacher: Teacher) -> None:
    """The gradient of KL at the logits is the difference of the two distributions, so the loss is never formed."""
    ids, wanted = next(teacher.batches)
    features = student(ids).flatten(0, 1)
    detached = features.detach().requires_grad_()
    for start in range(0, len(features), _ROWS_OF_LOGITS):
        rows = slice(start, start + _ROWS_OF_LOGITS)
        logits = student.ends.logits(detached[rows])
        logits.backward(logits.detach().softmax(-1).sub_(teacher.ends.logits(wanted.flatten(0, 1)[rows]).softmax(-1)))
    features.backward(detached.grad)


def _survey(student: Student, teacher: Teacher) -> tuple[float, list[Rates]]:
    """The KL divergence now, and rates for scales, gains and biases. A bias's follows its layer's typical output."""
    sizes: dict[nn.Module, float] = {}

    def note(linear: nn.Module, _inputs: tuple, output: Tensor) -> None:
        sizes[linear] = output.abs().float().median().item()

    hooks, divergences = [linear.register_forward_hook(note) for linear in student.linears()], []
    for ids, wanted in zip(teacher.windows[:_SURVEYED], teacher.features, strict=False):
        ours = student.ends.logits(student(ids[None])[0]).float().log_softmax(-1)
        theirs = teacher.ends.logits(wanted).float().log_softmax(-1)
        divergences.append(functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item())
    for hook in hooks:
        hook.remove()
    rates: list[Rates] = [
        ([module.change for module in student.modules() if isinstance(module, Multiplier)], _SCALE_RATE)
    ]
    rates += [([linear.bias], _BIAS_RATE * sizes[linear]) for linear in student.linears() if linear.bias is not None]
    return max(sum(divergences) / len(divergences), 0), rates


def _train(student: Student, teacher: Teacher, adapters: list[Tensor], steps: int, label: str) -> None:
    """Adam's own noise costs in proportion to the squared rate, so rates scale with the root of the loss to win."""
    divergence, rates = _survey(student, teacher)
    pace = min(divergence, 1) ** 0.5
    groups = [{"params": members, "lr": rate * pace} for members, rate in (*rates, (adapters, _ADAPTER_RATE))]
    parameters = list(student.requires_grad_().parameters())
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1) * (1 - step / steps))
    for _ in track(range(steps), label):
        _backpropagate_kl(student, teacher)
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    student.requires_grad_(False)


def tune(decoder: Decoder, teacher: Teacher, steps: int) -> Decoder:
    """Train what stays continuous after quantizing."""
    student = Student(decoder)
    _train(student, teacher, [], steps, "Tuning scales, biases and norms")
    return student.describe()


class _Adapted(nn.Module):
    """A float factor plus a low-rank change (LoRA), in proportion to the size of each row."""

    def __init__(self, factor: MatrixNet, generator: torch.Generator) -> None:
        super().__init__()
        rows, columns = factor.values.shape
        self.factor, self.sizes = factor, factor.dense().square().mean(1, keepdim=True).sqrt()
        self.down = nn.Parameter(torch.randn(_ADAPTER_RANK, columns, generator=generator) / _ADAPTER_RANK**0.5)
        self.up = nn.Parameter(torch.zeros(rows, _ADAPTER_RANK))

    def forward(self, x: Tensor) -> Tensor:
        change = functional.linear(functional.linear(x, self.down.to(x.dtype)), (self.sizes * self.up).to(x.dtype))
        return self.factor(x) + change

    def merged(self) -> MatrixNet:
        weight = torch.from_numpy(self.factor.describe().dense()) + (self.sizes * self.up @ self.down).detach()
        return MatrixNet(Matrix.from_floats(weight.numpy()), self.factor.values.dtype)


def recover(decoder: Decoder, teacher: Teacher, steps: int) -> Decoder:
    """SVD-LLM's sequential recovery of float factors: adapt every W_u and merge, then every W_v."""
    student = Student(decoder)
    segments: list[Any] = [segment for linear in student.linears() for segment in linear.segments]
    chains = [segment for segment in segments if len(segment) == 2]
    for place, name in ((1, "W_u"), (0, "W_v")):
        adapters: list[Tensor] = []
        for chain in chains:
            chain[place] = adapted = _Adapted(chain[place], teacher.generator)
            adapters += [adapted.up.requires_grad_(False), adapted.down.requires_grad_(False)]
        _train(student, teacher, adapters, math.ceil(steps / 2), f"Recovering {name}")
        for chain in chains:
            chain[place] = chain[place].merged()
    return student.describe()
