"""The memory and disk that an export needs, so that it can refuse before it starts. docs/scale.md has the sums."""

import math

from exporter.allocate.planning import Shape
from exporter.data.calibration import WINDOW
from exporter.job.devices import fast_dtype
from exporter.job.options import EFFORTS, Options
from runtime_cpu.errors import require

_BASE = 6 * 10**8  # Python and its libraries
_SQUARES, _BLOCK_COPIES, _TABLE_COPIES = 6, 3, 2


def least_memory(shape: Shape) -> int:
    """With every activation on disk: the solvers' squares of the widest side, one block, and the tables."""
    config = shape.config
    sizes = config.shapes(config.full_cache).values()
    block, table = sum(map(math.prod, sizes)), config.embedding_rows * config.hidden
    solving = 4 * _SQUARES * max(map(max, sizes)) ** 2 + 2 * _BLOCK_COPIES * block
    return _BASE + 2 * table * (1 if shape.tied else 2) + max(solving, 2 * _TABLE_COPIES * table)


def check_memory(shape: Shape, parameters: int, options: Options, capacity: int, budget: int) -> None:
    needed = least_memory(shape)
    require(needed <= capacity, f"this model needs {needed / 1e9:.1f} GB of memory, and there are {capacity / 1e9:.1f}")
    whole = parameters * (2 + fast_dtype().itemsize)
    require(
        options.calibration or whole <= 0.8 * budget,
        f"writing calibration text needs {whole / 0.8e9:.1f} GB of memory for this model: give --calibration a text",
    )


def work_bytes(shape: Shape, options: Options, output_bytes: int) -> int:
    """The most that the work folder holds."""
    config, effort = shape.config, EFFORTS[options.effort]
    sizes = config.shapes(config.full_cache).values()
    window = 4 * min(WINDOW, config.max_positions) * config.hidden
    measured = shape.blocks * (4 * sum(rows**2 for rows, _ in sizes) + effort.fitting_windows * window)
    floats = 2 * shape.blocks * sum(map(math.prod, sizes))
    published = (options.method != "auto") * (measured + floats * (3 if effort.steps else 1))
    report = bool(options.report) * (floats + 4 * config.embedding_rows * config.hidden)
    return measured + published + report + 2 * (3 * effort.fitting_windows + effort.steps) * window + 3 * output_bytes
