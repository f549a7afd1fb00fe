"""The memory and disk that an export needs, so that it can refuse before it starts. docs/scale.md has the sums."""

import math

from exporter.data.calibration import WINDOW
from exporter.job.devices import fast_dtype
from exporter.job.options import Effort
from runtime_cpu.errors import require
from runtime_cpu.ir.config import Config

_BASE_BYTES = 6 * 10**8  # Python and its libraries
_HESSIAN_COPIES = 6
_BLOCK_COPIES = 3
_EMBEDDING_COPIES = 2
_USABLE_SHARE = 0.8


def least_memory(config: Config, tied: bool) -> int:
    """With every activation on disk: the solvers' Hessians of the widest side, one block, and the embedding."""
    block_weights = max(sum(map(math.prod, block.shapes().values())) for block in config.blocks)
    widest = max(max(shape) for block in config.blocks for shape in block.shapes().values())
    embedding_bytes = 2 * config.embedding_rows * config.hidden
    solving = 4 * _HESSIAN_COPIES * widest**2 + 2 * _BLOCK_COPIES * block_weights
    return _BASE_BYTES + embedding_bytes * (1 if tied else 2) + max(solving, _EMBEDDING_COPIES * embedding_bytes)


def check_memory(config: Config, tied: bool, capacity: int) -> None:
    needed = least_memory(config, tied)
    require(needed <= capacity, f"this model needs {needed / 1e9:.1f} GB of memory, and there are {capacity / 1e9:.1f}")


def check_memory_to_write_text(parameters: int, budget: int) -> None:
    needed = parameters * (2 + fast_dtype().itemsize) / _USABLE_SHARE
    require(
        needed <= budget,
        f"writing calibration text needs {needed / 1e9:.1f} GB of memory for this model: give --calibration a text",
    )


def work_bytes(config: Config, effort: Effort, output_bytes: int, published_method: bool, report: bool) -> int:
    """The most that the work folder holds."""
    window = 4 * min(WINDOW, config.max_positions) * config.hidden
    output_hessians = 4 * sum(rows**2 for block in config.blocks for rows, _ in block.shapes().values())
    statistics = output_hessians + len(config.blocks) * effort.fitting_windows * window
    float_layers = 2 * config.linear_parameters
    activations = 2 * (3 * effort.fitting_windows + effort.steps) * window
    total = statistics + activations + 3 * output_bytes
    if published_method:
        total += statistics + float_layers * (3 if effort.steps else 1)
    if report:
        total += float_layers + 4 * config.embedding_rows * config.hidden
    return total
