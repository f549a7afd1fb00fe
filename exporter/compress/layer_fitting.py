"""Factor and quantize one linear layer W, given the Hessians of its inputs and outputs, H and G."""

import torch
from torch import Tensor
from torch.nn import functional

from exporter.job.devices import array, precise, tensor
from exporter.models.layout import Form
from exporter.nn.linear import rotate
from exporter.stats.moments import OUTPUT_DAMPING
from exporter.stats.svd import whitened_svd
from quant.formats.matrix import Matrix
from quant.solvers.ldlq import damp, quantize
from quant.solvers.products import linear

_ROUNDING_DAMPING = 0.4


def fit_segments(
    weight: Tensor, form: Form, input_hessian: Tensor, output_hessian: Tensor, signs: Tensor
) -> list[tuple[Matrix, ...]]:
    """From the damped H, the undamped G, and a random sign for each component. A segment fits what those before it
    leave."""
    segments: list[tuple[Matrix, ...]] = []
    for part in form.segments():
        if segments:
            down, up = segments[-1]
            weight = weight - tensor(up.dense()) @ tensor(down.dense())
        segments.append(_fit_matrices(weight, part, input_hessian, output_hessian, signs[: part.rank]))
    return segments


def _fit_matrices(
    weight: Tensor, form: Form, input_hessian: Tensor, output_hessian: Tensor, signs: Tensor
) -> tuple[Matrix, ...]:
    if form.rank is None:
        return (quantize(weight, form.format, input_hessian, output_hessian, _ROUNDING_DAMPING),)
    damped_output = damp(output_hessian, OUTPUT_DAMPING)
    up, down = factor(weight, input_hessian, damped_output, form.rank)
    if form.format.is_float:
        return as_floats(down, up)

    # A rotation between the factors costs nothing to run, and evens out both them and the int8 latent.
    up = rotate(up * signs)
    down = rotate(down.T * signs).T
    first = quantize(down, form.format, input_hessian, linear(linear(up.T, damped_output), up.T))
    del damped_output

    # Solve the second factor again, by least squares, for the first as it was rounded.
    down = tensor(first.dense())
    latent_by_input = linear(down, input_hessian)
    latent_hessian = linear(latent_by_input, down)
    up = torch.linalg.solve(damp(precise(latent_hessian), 1e-4), precise(linear(latent_by_input, weight))).T
    return first, quantize(up, form.format, damp(latent_hessian), output_hessian, _ROUNDING_DAMPING)


def factor(weight: Tensor, input_hessian: Tensor, output_hessian: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """W_u and W_v, with a latent of unit variance."""
    factors = whitened_svd(weight, input_hessian, output_hessian, rank)
    missing = rank - len(factors.down)  # a matrix can be narrower than the smallest rank
    size = (linear(factors.down, input_hessian) * factors.down).sum(1).mean().sqrt() + 1e-30
    return functional.pad(factors.up * size, (0, missing)), functional.pad(factors.down / size, (0, 0, 0, missing))


def as_floats(*weights: Tensor) -> tuple[Matrix, ...]:
    return tuple(Matrix.from_floats(array(weight.float())) for weight in weights)
