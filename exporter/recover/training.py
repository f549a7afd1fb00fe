"""Distillation: train some of a compressed model's parameters to predict what the original predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job import cluster, memory
from exporter.job.cluster import Tensors
from exporter.job.workspace import Workspace
from exporter.nn.embedding import EmbeddingNet
from exporter.recover.student import Student
from exporter.recover.teacher import Teacher, TrainingData
from runtime_cpu.ir.decoder import Decoder
from targets.target import Capabilities

_SURVEYED_WINDOWS = 3
_WARM_UP_WINDOWS = 10
_SCALE_RATE = 0.004
_BIAS_RATE = 0.008
_ADAPTER_RATE = 0.006
_ROWS_OF_LOGITS = 256


@dataclass(frozen=True)
class _ParameterGroup:
    parameters: Sequence[Tensor]
    learning_rate: float


def tune(decoder: Decoder, data: TrainingData, windows: int, capabilities: Capabilities, work: Workspace) -> Decoder:
    """Train what stays continuous after quantizing."""
    student = Student(decoder)
    train(student, data, windows, "Tuning scales, biases and norms", work, free_gains=capabilities.rotations)
    return student.store(work)


def train(
    student: Student,
    data: TrainingData,
    windows: int,
    label: str,
    work: Workspace,
    adapters: Sequence[Tensor] = (),
    free_gains: bool = True,
) -> None:
    """Train scales, gains, biases and the given adapters, on one window a step in each process."""
    teacher = data.teacher
    student.fit_in_memory(memory.budget(), teacher.windows.shape[1])
    divergence, bias_groups = _survey(student, teacher)
    scales = [multiplier.change for multiplier in student.multipliers(free_gains)]
    groups = [_ParameterGroup(scales, _SCALE_RATE), *bias_groups, _ParameterGroup(adapters, _ADAPTER_RATE)]
    parameters = [parameter.requires_grad_() for group in groups for parameter in group.parameters]
    optimizer = torch.optim.Adam([{"params": group.parameters} for group in groups], betas=(0.9, 0.98), fused=True)

    # Adam's own noise costs in proportion to the squared rate, so rates scale with the root of the loss to win, and
    # with the root of the windows in a step.
    pace = (min(divergence, 1) * cluster.world()) ** 0.5
    steps = math.ceil(windows / cluster.world())
    warm_up = math.ceil(_WARM_UP_WINDOWS / cluster.world())
    order = data.next_windows(steps)
    for step in work.steps(label, steps, _start_state(optimizer, parameters)):
        for settings, group in zip(optimizer.param_groups, groups, strict=True):
            settings["lr"] = group.learning_rate * pace * min((step + 1) / warm_up, 1) * (1 - step / steps)
        window = order[step]
        student.backpropagate(teacher.windows[window, None], partial(_kl_gradient, student.embedding, teacher, window))
        _average_gradients(parameters)
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    student.requires_grad_(False)


def _start_state(optimizer: torch.optim.Adam, parameters: list[Tensor]) -> Tensors:
    """Every tensor that training changes. Adam's are made now, so that a resumed export can fill them."""
    state = {}
    for number, parameter in enumerate(parameters):
        optimizer.state[parameter] = {
            "step": torch.zeros(()),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
        state[f"{number}.value"] = parameter
        state |= {f"{number}.{key}": value for key, value in optimizer.state[parameter].items()}
    return state


def _kl_gradient(student: EmbeddingNet, teacher: Teacher, window: int, features: Tensor) -> Tensor:
    """The gradient of KL at the logits is the difference of the two distributions, so the loss is never formed."""
    gradients = []
    for start in range(0, features.shape[1], _ROWS_OF_LOGITS):
        tokens = slice(start, start + _ROWS_OF_LOGITS)
        difference = student.logits(features[0, tokens]).softmax(-1)
        difference -= teacher.logits(window, tokens).softmax(-1)
        gradients.append(difference @ student.head)
    return torch.cat(gradients)[None]


def _survey(student: Student, teacher: Teacher) -> tuple[float, list[_ParameterGroup]]:
    """The KL divergence now, and a group for each bias, whose rate follows its layer's typical output."""
    output_sizes: dict[nn.Module, float] = {}

    def record_size(linear: nn.Module, _inputs: tuple, output: Tensor) -> None:
        output_sizes[linear] = output.abs().float().median().item()

    hooks = [linear.register_forward_hook(record_size) for linear in student.linears()]
    total = 0.0
    for count in range(_SURVEYED_WINDOWS):
        window = count % len(teacher.windows)
        features = student(teacher.windows[window, None])[0]
        predicted = student.embedding.logits(features).float().log_softmax(-1)
        wanted = teacher.logits(window).float().log_softmax(-1)
        total += functional.kl_div(predicted, wanted, reduction="batchmean", log_target=True).item()
    for hook in hooks:
        hook.remove()

    biases = {linear: linear.bias for linear in student.linears() if linear.bias is not None}
    figures = torch.tensor([total / _SURVEYED_WINDOWS, *(output_sizes[linear] for linear in biases)])
    divergence, *sizes = cluster.mean(figures).tolist()
    groups = [_ParameterGroup([bias], _BIAS_RATE * size) for bias, size in zip(biases.values(), sizes, strict=True)]
    return max(divergence, 0), groups


def _average_gradients(parameters: list[Tensor]) -> None:
    if cluster.world() > 1:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        nn.utils.vector_to_parameters(cluster.mean(nn.utils.parameters_to_vector(gradients)), gradients)
