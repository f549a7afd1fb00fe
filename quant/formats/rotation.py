"""An orthogonal transform that spreads every coordinate over all of them, at any width.

For a width of odd × 2ᵏ it is Hartley(odd) ⊗ Hadamard(2ᵏ). Both are symmetric, so it is its own inverse. Random signs
before it make it QuIP#'s randomized Hadamard transform.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray


def power_of_two(width: int) -> int:
    """The largest power of two that divides the width."""
    return width & -width


def hartley(size: int) -> NDArray[np.float64]:
    """The discrete Hartley transform. It exists at every size, and no entry exceeds √2 times a Hadamard matrix's."""
    angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size))
    return (np.cos(angles) + np.sin(angles)) / np.sqrt(size)


def hadamard(size: int) -> NDArray[np.float64]:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) & 1, -1, 1) / np.sqrt(size)


@cache
def kronecker_factors(width: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Small matrices A and B such that the transform of x is A @ x.reshape(len(A), len(B)) @ B."""
    power = power_of_two(width)
    inner = min(power, 64)
    outer = np.kron(hartley(width // power), hadamard(power // inner))
    return outer.astype(np.float32), hadamard(inner).astype(np.float32)


def rotate(x: NDArray) -> NDArray:
    """Transform the last axis."""
    outer, inner = kronecker_factors(x.shape[-1])
    return (outer @ (x.reshape(-1, len(inner)) @ inner).reshape(-1, len(outer), len(inner))).reshape(x.shape)
