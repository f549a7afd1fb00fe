"""Run a stage's mathematics with resuming and progress around it."""

from collections.abc import Callable

import torch

from exporter.job.cluster import Tensors
from exporter.job.stored_blocks import StoredBlocks
from exporter.job.workspace import Workspace
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Block


def block_by_block(
    label: str,
    make_block: Callable[[int], Block],
    config: Config,
    work: Workspace,
    state: Tensors,
    generator: torch.Generator | None = None,
) -> StoredBlocks:
    """Make each block in turn, and keep it on disk.

    `make_block` carries `state` and `generator` from one block to the next, in place. They are saved as it goes, so
    that a killed export goes on where it was.
    """
    blocks = StoredBlocks(work, config)
    for index in work.steps(label, len(blocks), state, generator):
        blocks[index] = make_block(index)
    return blocks
