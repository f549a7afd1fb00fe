"""The published methods. Each is one truncated SVD, and they differ in how they weight a matrix's two sides."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.job.cluster import Tensors
from exporter.job.devices import here, precise
from exporter.stats.backward import Trace
from exporter.stats.moments import average, cross, energies, evenly, gram

_PROTECTED_SHARE, _PROTECTION = 0.03, 30.0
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
    weights = torch.ones(len(moment))
    weights[moment.norm(dim=0).topk(max(1, round(_PROTECTED_SHARE * len(moment)))).indices] = _PROTECTION
    return moment * weights * weights[:, None]


@dataclass(frozen=True)
class Method:
    inputs: Callable[[Tensor], Tensor]
    """From a layer's inputs [tokens, n] to the weighting of its columns."""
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


def importance(trace: Trace) -> Tensors:
    """Each layer's Fisher information by row, and DipSVD's two figures for the block."""
    found, sensitivity, net = {}, torch.zeros(()), trace.net
    for inlet, names in net.config.readers.items():
        x, gain = trace.inputs[inlet], net.transforms[inlet].value()
        sizes = energies(x) / len(x)
        for name in names:
            found[name] = average(trace.gradients[name], sizes, torch.square)
            sensitivity += (cross(trace.gradients[name], x, evenly(x)) * gain).norm() / net.linears[name].dense().norm()
    singular = torch.linalg.eigvalsh(precise(_second_moment(trace.output))).clamp(min=0).sqrt().flip(0)
    rank = (singular.cumsum(0) < _RANK_SHARE * singular.sum()).sum() + 1
    return {**found, "sensitivity": sensitivity, "effective_rank": rank.float()}


def block_score(found: Tensors) -> float:
    """DipSVD keeps a share of each block's parameters in proportion to this."""
    sensitivity = here(found["sensitivity"]).nan_to_num(0, 0).item() + 1e-30
    return sensitivity**_SENSITIVITY_POWER * found["effective_rank"].item() ** (1 - _SENSITIVITY_POWER)
