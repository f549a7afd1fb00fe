"""An export's budget of memory, and room on disk for the activations that exceed it."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil
import torch
from torch import Tensor

from exporter.job.devices import here

WINDOWS_AT_ONCE = 2
_LIVE_BUFFERS = 32  # a block keeps about half as many, and the solvers need the rest
_ZEROS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _Limit:
    budget: int
    spill_folder: Path


_limit: ContextVar[_Limit | None] = ContextVar("limit", default=None)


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
    token = _limit.set(_Limit(budget, spill_folder))
    try:
        yield
    finally:
        _limit.reset(token)


def budget() -> float:
    limit = _limit.get()
    return limit.budget if limit else math.inf


def room(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor for activations. A large one is a mapped file, which the system pages in and out."""
    limit = _limit.get()
    count = math.prod(shape)
    size = count * dtype.itemsize
    if limit is None or size * _LIVE_BUFFERS <= limit.budget:
        return torch.empty(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile(dir=limit.spill_folder, buffering=0) as file:
        try:
            _allocate(file, size)
        except OSError as error:
            purpose = f"{size / 1e6:.1f} MB of activations to {limit.spill_folder}"
            raise OSError(f"cannot spill {purpose}: {error.strerror}") from error
        # tempfile's name is absolute, and PyTorch takes only UTF-8, which the current folder's path may not be.
        path = limit.spill_folder / Path(file.name).name
        return torch.from_file(str(path), shared=True, size=count, dtype=dtype, device="cpu").view(shape)


def _allocate(file: IO[bytes], size: int) -> None:
    """Take the disk's blocks now. Writing to a mapped hole on a full disk would kill the process with SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    while file.tell() < size:  # macOS
        file.write(bytes(min(_ZEROS_AT_ONCE, size - file.tell())))


def batches(*inputs: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """A few windows at a time, which keeps intermediate values in the processor's cache."""
    for start in range(0, len(inputs[0]), WINDOWS_AT_ONCE):
        rows = slice(start, start + WINDOWS_AT_ONCE)
        yield rows, [here(values[rows]) for values in inputs]


def in_batches(function: Callable[..., Tensor], *inputs: Tensor, out: Tensor | None = None) -> Tensor:
    """`function` of the inputs' windows, gathered in `out`, which may be one of the inputs."""
    for rows, batch in batches(*inputs):
        result = function(*batch)
        if out is None:
            out = room((len(inputs[0]), *result.shape[1:]), result.dtype)
        out[rows] = result
    assert out is not None
    return out
