"""Where tensors live. An export sets PyTorch's default device, and these helpers cross to and from it."""

import os
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime_cpu.errors import require


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA if there is any. Under torchrun, each process takes its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name == "cpu" or getattr(torch, name).is_available(), f"--device {name}: PyTorch finds no such device here")
    if name != "cuda":
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(index)
    return torch.device(name, index)


def working_on(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device == torch.get_default_device() else device


def fast_dtype() -> torch.dtype:
    """bfloat16 where the processor multiplies it natively, which is about four times as fast."""
    match torch.get_default_device().type:
        case "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        case "cpu":
            features = torch.cpu.get_capabilities()
            native = bool(features.get("avx512_bf16") or features.get("bf16"))
        case _:
            native = False
    return torch.bfloat16 if native else torch.float32


def precise(values: Tensor) -> Tensor:
    """In float64, which Apple's GPUs lack."""
    return values.float() if values.is_mps else values.double()


def here(values: Tensor) -> Tensor:
    """On the export's device."""
    return values.to(torch.get_default_device())


def seeded(seed: int) -> torch.Generator:
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def tensor(values: NDArray) -> Tensor:
    """A float32 copy."""
    return torch.as_tensor(values.astype(np.float32))


def array(values: Tensor) -> NDArray:
    return values.detach().cpu().numpy()


def halves(values: Tensor) -> NDArray[np.float16]:
    return array(values.clamp(-65504, 65504).half())
