"""Factor and quantize linear layers W, given the Hessians of their inputs and outputs, H and G."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from exporter.compress.compact import Latent, choose_latent, round_input_thin, round_output_thin
from exporter.job.devices import array, precise, tensor
from exporter.models.layout import Form, Side, shared_thin_factor
from exporter.nn.linear import rotate
from exporter.stats.moments import OUTPUT_DAMPING
from exporter.stats.svd import output_weighted_gram, whitened_svd
from quant.formats.matrix import Matrix
from quant.solvers.hessian import Hessian
from quant.solvers.ldlq import damp, quantize
from quant.solvers.products import linear
from runtime_cpu.ir.decoder import Linear, ThinFactor

_ROUNDING_DAMPING = 0.4


@dataclass(frozen=True)
class Layer:
    weight: Tensor
    form: Form
    output_hessian: Tensor
    """G, undamped."""
    rounding_loss: float = 0
    """That of the whole matrix in its form's format. Only compact factors read it."""
    output_means: Tensor | float = 0
    """Of W x, which a centred H leaves out."""


def fit_shared_thin_factor(layers: Sequence[Layer], input_hessian: Tensor) -> ThinFactor:
    """For the layers of a group whose forms are compact on the input side."""
    shape = shared_thin_factor([layer.form for layer in layers], len(input_hessian))
    assert shape is not None
    gram = torch.zeros_like(input_hessian)
    column_norms = torch.zeros(len(input_hessian))
    for layer in layers:
        gram += output_weighted_gram(layer.weight, damp(layer.output_hessian, OUTPUT_DAMPING))
        column_norms += layer.weight.square().sum(0)
    rounding_loss = sum(layer.rounding_loss for layer in layers)
    latent = choose_latent(gram, input_hessian, column_norms.sqrt(), shape.rows, rounding_loss)
    return round_input_thin(latent, gram, input_hessian, shape.format)


def fit_layer(layer: Layer, input_hessian: Hessian, signs: Tensor) -> Linear:
    """From the damped H, and a random sign for each component of plain factors. After a shared thin factor, the weight
    is B and the Hessian the latent's."""
    form = layer.form
    if form.rank is None or form.compact is Side.INPUT:
        return Linear(((quantize(layer.weight, form.format, input_hessian, layer.output_hessian, _ROUNDING_DAMPING),),))
    if form.compact is Side.OUTPUT:
        return _fit_compact_output(layer, form.rank, input_hessian)
    weight = layer.weight
    segments: list[tuple[Matrix, ...]] = []
    for part in form.segments():
        if segments:  # a segment fits what those before it leave
            down, up = segments[-1]
            weight = weight - tensor(up.dense()) @ tensor(down.dense())
        segments.append(_fit_plain(weight, part, input_hessian, layer.output_hessian, signs[: part.rank]))
    return Linear(tuple(segments))


def _fit_compact_output(layer: Layer, rank: int, input_hessian: Hessian) -> Linear:
    """The input side's recipe on Wᵀ, in which H and G change places."""
    transposed = layer.weight.T
    number_format = layer.form.format
    damped_output = damp(layer.output_hessian, OUTPUT_DAMPING)
    gram = output_weighted_gram(transposed, input_hessian.matrix)
    latent = choose_latent(gram, damped_output, transposed.norm(dim=0), rank, layer.rounding_loss)
    thin = round_output_thin(latent, gram, damped_output, number_format, layer.output_means)

    latent = Latent.of(thin, on_input=False)
    weight = latent.second_factor(transposed, latent.regression(damped_output)).T
    first = quantize(weight, number_format, input_hessian, latent.hessian(layer.output_hessian), _ROUNDING_DAMPING)
    return Linear(((first,),), thin=thin)


def _fit_plain(
    weight: Tensor, form: Form, input_hessian: Hessian, output_hessian: Tensor, signs: Tensor
) -> tuple[Matrix, ...]:
    damped_output = damp(output_hessian, OUTPUT_DAMPING)
    up, down = factor(weight, input_hessian.matrix, damped_output, len(signs))
    if form.format.is_float:
        return as_floats(down, up)

    # A rotation between the factors costs nothing to run, and evens out both them and the int8 latent.
    up = rotate(up * signs)
    down = rotate(down.T * signs).T
    first = quantize(down, form.format, input_hessian, linear(linear(up.T, damped_output), up.T))
    del damped_output

    # Solve the second factor again, by least squares, for the first as it was rounded.
    down = tensor(first.dense())
    latent_by_input = linear(down, input_hessian.matrix)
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
