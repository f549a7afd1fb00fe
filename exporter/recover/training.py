"""Distillation: train some of a compressed model's parameters to predict what the original predicts."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job import cluster, memory
from exporter.job.devices import fast_dtype, here, seeded
from exporter.job.workspace import Workspace
from exporter.nn.embedding import EmbeddingNet, final_features
from exporter.nn.layers import Multiplier
from exporter.recover.student import Student
from runtime_cpu.ir.decoder import Decoder

_SURVEYED = 3
_SCALE_RATE, _BIAS_RATE, _ADAPTER_RATE = 0.004, 0.008, 0.006
_ROWS_OF_LOGITS = 256

Rates = tuple[list[Tensor], float]


class Recording:
    """The original's predictions on the training windows, kept as what its head reads."""

    def __init__(self, original: Decoder, windows: Tensor, steps: int, work: Workspace) -> None:
        self.ends, self.windows = (
            EmbeddingNet(original, fast_dtype()),
            cluster.mine(windows[: max(steps, cluster.world())]),
        )
        self.features = final_features(self.ends, self.windows, "Recording the original", work)

    def logits(self, window: int, tokens: slice = slice(None)) -> Tensor:
        return self.ends.logits(here(self.features[window, tokens]))


class Teacher:
    """Takes one model through a recording, over all its stages of training."""

    def __init__(self, recording: Recording, seed: int) -> None:
        self.windows, self.logits, self.seed = recording.windows, recording.logits, seed
        self._generator, self._queue = seeded(seed), list[int]()

    def lessons(self, count: int) -> list[int]:
        """The next windows to train on. None comes twice before every one has come."""
        while len(self._queue) < count:
            self._queue += torch.randperm(len(self.windows), generator=self._generator).tolist()
        taken, self._queue = self._queue[:count], self._queue[count:]
        return taken


def _kl_gradient(student: EmbeddingNet, teacher: Teacher, window: int, features: Tensor) -> Tensor:
    """The gradient of KL at the logits is the difference of the two distributions, so the loss is never formed."""
    slopes = []
    for start in range(0, features.shape[1], _ROWS_OF_LOGITS):
        tokens = slice(start, start + _ROWS_OF_LOGITS)
        difference = student.logits(features[0, tokens]).softmax(-1).sub_(teacher.logits(window, tokens).softmax(-1))
        slopes.append(difference @ student.head)
    return torch.cat(slopes)[None]


def _survey(student: Student, teacher: Teacher) -> tuple[float, list[Rates]]:
    """The KL divergence now, and rates for scales, gains and biases. A bias's follows its layer's typical output."""
    sizes: dict[nn.Module, float] = {}

    def note(linear: nn.Module, _inputs: tuple, output: Tensor) -> None:
        sizes[linear] = output.abs().float().median().item()

    hooks, divergences = [linear.register_forward_hook(note) for linear in student.linears()], []
    for window in (at % len(teacher.windows) for at in range(_SURVEYED)):
        ours = student.ends.logits(student(teacher.windows[window, None])[0]).float().log_softmax(-1)
        theirs = teacher.logits(window).float().log_softmax(-1)
        divergences.append(functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item())
    for hook in hooks:
        hook.remove()
    biased = [linear for linear in student.linears() if linear.bias is not None]
    divergence, *typical = cluster.mean(torch.tensor([sum(divergences) / _SURVEYED, *map(sizes.get, biased)])).tolist()
    multipliers = [each for each in student.modules() if isinstance(each, Multiplier) and each not in student.frozen]
    rates: list[Rates] = [([multiplier.change for multiplier in multipliers], _SCALE_RATE)]
    for linear, size in zip(biased, typical, strict=True):
        assert linear.bias is not None
        rates.append(([linear.bias], _BIAS_RATE * size))
    return max(divergence, 0), rates


def train(
    student: Student, teacher: Teacher, adapters: list[Tensor], windows: int, label: str, work: Workspace
) -> None:
    """One window a step in each process. Adam's own noise costs in proportion to the squared rate, so rates scale
    with the root of the loss to win, and with the root of the windows in a step."""
    student.settle(memory.budget(), teacher.windows.shape[1])
    (divergence, rates), steps = _survey(student, teacher), math.ceil(windows / cluster.world())
    pace, rates = (min(divergence, 1) * cluster.world()) ** 0.5, [*rates, (adapters, _ADAPTER_RATE)]
    parameters = [parameter.requires_grad_() for members, _ in rates for parameter in members]
    optimizer = torch.optim.Adam([{"params": members} for members, _ in rates], betas=(0.9, 0.98), fused=True)
    state: dict[str, Tensor] = {}
    for number, parameter in enumerate(parameters):
        moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = kept = {"step": torch.zeros(()), **moments}
        state |= {f"{number}.{key}": value for key, value in {**kept, "value": parameter}.items()}
    lessons, warm_up = teacher.lessons(steps), math.ceil(10 / cluster.world())
    for step in work.steps(label, steps, state):
        for group, (_, rate) in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * pace * min((step + 1) / warm_up, 1) * (1 - step / steps)
        window = lessons[step]
        student.backpropagate(teacher.windows[window, None], partial(_kl_gradient, student.ends, teacher, window))
        _average_gradients(parameters)
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    student.requires_grad_(False)


def _average_gradients(parameters: list[Tensor]) -> None:
    if cluster.world() > 1:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        nn.utils.vector_to_parameters(cluster.mean(nn.utils.parameters_to_vector(gradients)), gradients)


def tune(decoder: Decoder, teacher: Teacher, windows: int, stock: bool, work: Workspace) -> Decoder:
    """Train what stays continuous after quantizing."""
    student = Student(decoder, stock)
    train(student, teacher, [], windows, "Tuning scales, biases and norms", work)
    return student.store(work)
