"""Large float32 matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

_WORTHWHILE = 1 << 26  # multiplications


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. On a CPU, oneDNN's product is up to twice as fast as the BLAS that PyTorch uses by default."""
    supported = x.is_cpu and x.dtype == torch.float32 and weight.ndim == 2
    needs_gradient = x.requires_grad or weight.requires_grad
    large = x.numel() * len(weight) >= _WORTHWHILE
    if supported and large and not needs_gradient and torch.backends.mkldnn.is_available():
        return functional.linear(x.to_mkldnn(), weight.contiguous()).to_dense()
    return x @ weight.mT


def times(a: Tensor, b: Tensor) -> Tensor:
    """a @ b."""
    return linear(a, b.mT)
