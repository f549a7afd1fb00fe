"""Spread an export over the processes that torchrun starts. With one process, each of these does the obvious.

Every process reads its own share of the text, and moments and gradients are averaged, so all hold the same model.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
from safetensors.torch import load, save
from torch import Tensor, distributed

from runtime_cpu.errors import require

type Tensors = dict[str, Tensor]
_PATIENCE = timedelta(hours=12)  # one solve of a large matrix keeps the others waiting
_loads: list[int] = []


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    joining = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if joining:
        require(device.type != "mps", "--device mps works in one process only")
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    _loads[:] = [0] * world()
    yield
    if joining:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def mine(windows: Tensor) -> Tensor:
    require(len(windows) >= world(), f"{world()} processes need as many windows of text, and there are {len(windows)}")
    return windows[rank() :: world()]


def total(values: Tensor) -> Tensor:
    """The sum over the processes. It may overwrite `values`."""
    if world() > 1:
        values = values.contiguous()
        distributed.all_reduce(values)
    return values


def mean(values: Tensor) -> Tensor:
    return total(values).div_(world()) if world() > 1 else values


def shard(values: Tensor) -> Tensor:
    """This process's part of a tensor that every process has."""
    flat = values.flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % world())).chunk(world())[rank()].clone()


def unshard(part: Tensor, *shape: int) -> Tensor:
    whole = part.new_empty(world() * len(part))
    distributed.all_gather(list(whole.chunk(world())), part)
    return whole[: torch.Size(shape).numel()].view(shape)


def share(jobs: Sequence[Callable[[], Tensors]], costs: Sequence[int]) -> list[Tensors]:
    """Each job runs in the process that has had the least to do, and every process gets every result."""
    if world() == 1:
        return [job() for job in jobs]
    owners = {}
    for place in sorted(range(len(jobs)), key=lambda place: -costs[place]):
        owners[place] = _loads.index(min(_loads))
        _loads[owners[place]] += costs[place]
    results = [save(job()) if owners[place] == rank() else b"" for place, job in enumerate(jobs)]
    return [load(_broadcast(result, owners[place])) for place, result in enumerate(results)]


def _broadcast(message: bytes, owner: int) -> bytes:
    size = int(total(torch.tensor(len(message))))
    buffer = bytearray(message or size)
    distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), owner)
    return bytes(buffer)
