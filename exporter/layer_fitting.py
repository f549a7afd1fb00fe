"""Factor and quantize one linear layer, given the statistics of its inputs and outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from exporter.factoring import whitened_svd
from exporter.layout import Form
from exporter.moments import INPUT_DAMPING, OUTPUT_DAMPING
from exporter.network import rotate
from exporter.tables import random_signs
from quant.formats import FLOAT16
from quant.matrix import Matrix
from quant.solvers.ldlq import damp, quantize

_ROUNDING_DAMPING = 0.4


def fit_matrices(
    weight: Tensor, form: Form, inputs: Tensor, outputs: Tensor, generator: torch.Generator
) -> tuple[Matrix, ...]:
    """The whole matrix or its two factors, from the undamped H and G."""
    inputs = damp(inputs, INPUT_DAMPING)
    if form.rank is None:
        return (quantize(weight, form.format, inputs, outputs, _ROUNDING_DAMPING),)
    weighting = damp(outputs, OUTPUT_DAMPING)
    up, down = factor(weight, inputs, weighting, form.rank)
    if form.format is FLOAT16:
        return as_floats(down, up)

    # A rotation between the factors costs nothing to run, and evens out both them and the int8 latent.
    signs = random_signs(form.rank, generator)
    up, down = rotate(up * signs), rotate(down.T * signs).T
    first = quantize(down, form.format, inputs, up.T @ weighting @ up)
    # Solve the second factor again for the first as it was rounded.
    down = torch.from_numpy(first.dense())
    carried = down @ inputs
    latent = carried @ down.T
    up = torch.linalg.solve(damp(latent.double(), 1e-4), (carried @ weight.T).double()).T
    return first, quantize(up, form.format, damp(latent), outputs, _ROUNDING_DAMPING)


def factor(weight: Tensor, inputs: Tensor, outputs: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """W_u and W_v, with a latent of unit variance."""
    factors = whitened_svd(weight, inputs, outputs, rank)
    missing = rank - len(factors.down)  # a matrix can be narrower than the smallest rank
    size = (factors.down @ inputs * factors.down).sum(1).mean().sqrt() + 1e-30
    return functional.pad(factors.up * size, (0, missing)), functional.pad(factors.down / size, (0, 0, 0, missing))


def as_floats(*weights: Tensor) -> tuple[Matrix, ...]:
    return tuple(Matrix.from_floats(weight.float().numpy()) for weight in weights)
