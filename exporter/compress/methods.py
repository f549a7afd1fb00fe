"""The published methods. Each is one truncated SVD, and they differ in how they weight a matrix's two sides."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.job.cluster import Tensors
from exporter.job.devices import precise
from exporter.job.workspace import Workspace
from exporter.stats.backward import Trace, backward_pass
from exporter.stats.moments import average, cross, evenly, gram, squared_norms
from runtime_cpu.ir.decoder import Decoder

# DipSVD's constants.
_PROTECTED_SHARE = 0.03
_PROTECTION = 30.0
_SENSITIVITY_POWER = 0.25
_RANK_SHARE = 0.95


def _identity(x: Tensor) -> Tensor:
    return torch.eye(x.shape[1])


def _magnitudes(x: Tensor) -> Tensor:
    """ASVD scales each channel by the root of its mean magnitude."""
    return average(x, evenly(x), torch.abs).diag()


def _second_moment(x: Tensor) -> Tensor:
    return gram(x, evenly(x))


def _protected_moment(x: Tensor) -> Tensor:
    moment = _second_moment(x)
    protected = moment.norm(dim=0).topk(max(1, round(_PROTECTED_SHARE * len(moment)))).indices
    weights = torch.ones(len(moment))
    weights[protected] = _PROTECTION
    return moment * weights * weights[:, None]


@dataclass(frozen=True)
class Method:
    column_weighting: Callable[[Tensor], Tensor]
    """From a layer's inputs [tokens, n] to a matrix [n, n]."""
    fisher_rows: bool = False
    """Whether each row is weighted by its Fisher information."""
    by_importance: bool = False
    """Whether important blocks keep more rank, and leading components more bits."""


METHODS = {
    "svd": Method(_identity),
    "fwsvd": Method(_identity, fisher_rows=True),
    "asvd": Method(_magnitudes),
    "svd-llm": Method(_second_moment),
    "dipsvd": Method(_protected_moment, by_importance=True),
}


def definite(moment: Tensor) -> Tensor:
    """With just enough on the diagonal for a singular moment to be factored."""
    moment = precise(moment)
    return moment + (1e-4 * (moment.diagonal() + moment.diagonal().median()) + 1e-20).diag()


@dataclass(frozen=True)
class BlockImportance:
    row_fisher: Tensors
    """Each layer's Fisher information by row."""
    sensitivity: float
    """Σ ‖∇W‖ / ‖W‖ over the layers."""
    effective_rank: float
    """The fewest singular values of the block's output that reach most of their sum."""

    @property
    def score(self) -> float:
        """DipSVD keeps a share of each block's parameters in proportion to this."""
        return (self.sensitivity + 1e-30) ** _SENSITIVITY_POWER * self.effective_rank ** (1 - _SENSITIVITY_POWER)


def measure_importance(
    original: Decoder, windows: Tensor, work: Workspace, seed: int
) -> Callable[[int], BlockImportance]:
    """By block."""
    backward_pass(original, windows, work, seed, _importance)

    def load(index: int) -> BlockImportance:
        saved = work.load(index)
        sensitivity = saved.pop("sensitivity").nan_to_num(0, 0).item()
        effective_rank = saved.pop("effective_rank").item()
        return BlockImportance(saved, sensitivity, effective_rank)

    return load


def _importance(trace: Trace) -> Tensors:
    net = trace.net
    row_fisher = {}
    sensitivity = torch.zeros(())
    for group in net.config.groups:
        x = trace.inputs[group.name]
        gain = net.transforms[group.name].value()
        sizes = squared_norms(x) / len(x)
        for name in group.layers:
            row_fisher[name] = average(trace.gradients[name], sizes, torch.square)
            weight_gradient = cross(trace.gradients[name], x, evenly(x)) * gain
            sensitivity += weight_gradient.norm() / net.linears[name].dense().norm()
    singular_values = torch.linalg.eigvalsh(precise(_second_moment(trace.output))).clamp(min=0).sqrt().flip(0)
    rank = (singular_values.cumsum(0) < _RANK_SHARE * singular_values.sum()).sum() + 1
    return {**row_fisher, "sensitivity": sensitivity, "effective_rank": rank.float()}
