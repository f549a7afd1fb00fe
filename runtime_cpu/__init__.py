"""Describe a compressed model and run it on the CPU. Nothing here imports PyTorch."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_cpu.errors import InputError

if TYPE_CHECKING:
    from runtime_cpu.model import Model

__all__ = ["InputError", "load"]


def load(path: str | PathLike[str], threads: int | None = None, context: int | None = None) -> Model:
    """Open an exported model. Threads default to the fast cores, and the context to the model's, at most 8,192."""
    from runtime_cpu.loading import open_model  # keeps `--help` from importing NumPy and LLVM

    return open_model(Path(path), threads, context)
