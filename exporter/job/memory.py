"""An export's budget of memory, and room on disk for the activations that exceed it."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch
from torch import Tensor

from exporter.job.devices import here

WINDOWS_AT_ONCE = 2
_LIVE_BUFFERS = 32  # a block keeps about half as many, and the solvers need the rest
_budget: ContextVar[tuple[float, Path | None]] = ContextVar("budget", default=(math.inf, None))


def capacity(device: torch.device) -> int:
    """What one process may use. Not what happens to be free, so that one command always takes the same path."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no file, or "max"
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def limited_to(budget: int, spill_folder: Path) -> Iterator[None]:
    token = _budget.set((budget, spill_folder))
    try:
        yield
    finally:
        _budget.reset(token)


def budget() -> float:
    return _budget.get()[0]


def room(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor for activations. A large one is a mapped file, which the system pages in and out."""
    (limit, folder), count = _budget.get(), math.prod(shape)
    if count * dtype.itemsize * _LIVE_BUFFERS <= limit:
        return torch.empty(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype, device="cpu").view(shape)


def batches(*inputs: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """A few windows at a time, which keeps intermediate values in the processor's cache."""
    for start in range(0, len(inputs[0]), WINDOWS_AT_ONCE):
        rows = slice(start, start + WINDOWS_AT_ONCE)
        yield rows, [here(values[rows]) for values in inputs]


def in_batches(function: Callable[..., Tensor], *inputs: Tensor, out: Tensor | None = None) -> Tensor:
    for rows, batch in batches(*inputs):
        result = function(*batch)
        if out is None:
            out = room((len(inputs[0]), *result.shape[1:]), result.dtype)
        out[rows] = result
    assert out is not None
    return out
