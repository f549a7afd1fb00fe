"""Factor and quantize one linear layer, given the statistics of its inputs and outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from exporter.job.devices import array, precise, tensor
from exporter.models.layout import Form
from exporter.nn.layers import rotate
from exporter.stats.moments import INPUT_DAMPING, OUTPUT_DAMPING
from exporter.stats.svd import whitened_svd
from quant.formats.matrix import Matrix
from quant.solvers.ldlq import damp, quantize
from quant.solvers.products import linear

_ROUNDING_DAMPING = 0.4


def fit_segments(
    weight: Tensor, form: Form, inputs: Tensor, outputs: Tensor, signs: Tensor
) -> tuple[tuple[Matrix, ...], ...]:
    """From the undamped H and G, and a random sign for each component. A segment fits what those before it leave."""
    segments: list[tuple[Matrix, ...]] = []
    for part in form.segments():
        if segments:
            weight = weight - tensor(segments[-1][1].dense()) @ tensor(segments[-1][0].dense())
        segments.append(_fit_matrices(weight, part, inputs, outputs, signs[: part.rank]))
    return tuple(segments)


def _fit_matrices(weight: Tensor, form: Form, inputs: Tensor, outputs: Tensor, signs: Tensor) -> tuple[Matrix, ...]:
    inputs = damp(inputs, INPUT_DAMPING)
    if form.rank is None:
        return (quantize(weight, form.format, inputs, outputs, _ROUNDING_DAMPING),)
    weighting = damp(outputs, OUTPUT_DAMPING)
    up, down = factor(weight, inputs, weighting, form.rank)
    if form.format.is_float:
        return as_floats(down, up)

    # A rotation between the factors costs nothing to run, and evens out both them and the int8 latent.
    up, down = rotate(up * signs), rotate(down.T * signs).T
    first = quantize(down, form.format, inputs, linear(linear(up.T, weighting), up.T))
    del weighting
    # Solve the second factor again for the first as it was rounded.
    down = tensor(first.dense())
    carried = linear(down, inputs)
    latent = linear(carried, down)
    up = torch.linalg.solve(damp(precise(latent), 1e-4), precise(linear(carried, weight))).T
    return first, quantize(up, form.format, damp(latent), outputs, _ROUNDING_DAMPING)


def factor(weight: Tensor, inputs: Tensor, outputs: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """W_u and W_v, with a latent of unit variance."""
    factors = whitened_svd(weight, inputs, outputs, rank)
    missing = rank - len(factors.down)  # a matrix can be narrower than the smallest rank
    size = (linear(factors.down, inputs) * factors.down).sum(1).mean().sqrt() + 1e-30
    return functional.pad(factors.up * size, (0, missing)), functional.pad(factors.down / size, (0, 0, 0, missing))


def as_floats(*weights: Tensor) -> tuple[Matrix, ...]:
    return tuple(Matrix.from_floats(array(weight.float())) for weight in weights)
