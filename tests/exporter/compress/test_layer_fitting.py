"""Plain and compact factors against the SVD's theorem, and against what the planner predicts."""

from dataclasses import replace

import pytest
import torch

from exporter.compress.compact import Latent
from exporter.compress.layer_fitting import Layer, fit_layer, fit_shared_thin_factor
from exporter.models.layout import Form, Side
from exporter.nn.linear import LinearNet, ThinFactorNet
from exporter.stats.losses import Spectrum, rounding_error
from exporter.stats.moments import OUTPUT_DAMPING
from exporter.stats.prediction import typical_eigenvalue
from exporter.stats.svd import output_weighted_gram, whitened_directions
from quant.formats import FLOAT16, FORMATS
from quant.solvers.hessian import Hessian
from quant.solvers.ldlq import damp


def hessian(width):
    basis = torch.linalg.qr(torch.randn(width, width)).Q
    return basis * torch.logspace(1, -1, width) @ basis.T


def fitted(layer, inputs):
    """The matrix that the layer's factors multiply out to."""
    signs = torch.randn(layer.form.rank).sign()
    if layer.form.compact is not Side.INPUT:
        return LinearNet(fit_layer(layer, Hessian(inputs), signs), torch.float32, False).dense()
    thin = fit_shared_thin_factor([layer], inputs)
    latent = Latent.of(thin, on_input=True)
    second = replace(layer, weight=latent.second_factor(layer.weight, latent.regression(inputs)))
    linear = fit_layer(second, Hessian(damp(latent.hessian(inputs), 1e-6)), signs)
    return ThinFactorNet(thin, torch.float32).after_input(LinearNet(linear, torch.float32, False).dense())


def loss(error, inputs, outputs):
    return ((damp(outputs, OUTPUT_DAMPING) @ error) * (error @ inputs)).sum().item()


@pytest.mark.parametrize(("side", "shape"), [(None, (96, 128)), (Side.INPUT, (160, 96)), (Side.OUTPUT, (96, 160))])
@pytest.mark.parametrize("rank", [32, 64])
def test_float_factors_lose_the_dropped_squared_singular_values(side, shape, rank):
    torch.manual_seed(0)
    weight, inputs, outputs = torch.randn(shape), hessian(shape[1]), hessian(shape[0])
    whitened = torch.linalg.cholesky(damp(outputs, OUTPUT_DAMPING)).T @ weight @ torch.linalg.cholesky(inputs)
    dropped = torch.linalg.svdvals(whitened)[rank:].square().sum().item()
    error = weight - fitted(Layer(weight, Form(FLOAT16, rank, compact=side), outputs), inputs)
    assert loss(error, inputs, outputs) == pytest.approx(dropped, rel=0.01)


@pytest.mark.parametrize("side", [None, *Side])
@pytest.mark.parametrize(("name", "most"), [("f16", 1e-4), ("int4", 0.02), ("e8p", 0.15), ("trellis2", 0.15)])
def test_dead_channels_and_too_few_tokens_still_give_useful_factors(side, name, most):
    torch.manual_seed(0)
    weight, x = torch.randn(96, 128), torch.randn(128, 12)
    x[::3] = 0
    weight[5] = 0
    layer = Layer(weight, Form(FORMATS[name], 64, compact=side), torch.eye(96))
    error = weight - fitted(layer, damp(x @ x.T, 0.1))
    assert (error @ x).square().sum() < most * (weight @ x).square().sum()


@pytest.mark.parametrize("name", ["trellis2", "int4"])
@pytest.mark.parametrize("rank", [192, 224])
def test_shrinking_the_thin_factor_helps_and_the_loss_is_predicted(name, rank):
    torch.manual_seed(0)
    weight, inputs, outputs = torch.randn(256, 256), hessian(256), torch.eye(256)
    number_format = FORMATS[name]
    damped = damp(outputs, OUTPUT_DAMPING)
    scale = typical_eigenvalue(inputs) * typical_eigenvalue(damped)
    rounding_loss = weight.square().sum().item() * scale * rounding_error(number_format)
    form = Form(number_format, rank, compact=Side.INPUT)
    shrunk, plain_svd = (
        loss(weight - fitted(Layer(weight, form, outputs, given), inputs), inputs, outputs)
        for given in (rounding_loss, 0)
    )
    assert shrunk < 0.95 * plain_svd

    energies, directions = whitened_directions(output_weighted_gram(weight, damped), inputs)
    spectrum = Spectrum(energies.numpy(), directions.square().sum(0).numpy() / typical_eigenvalue(inputs))
    assert spectrum.compact_losses([rank], [rounding_loss]).item() == pytest.approx(shrunk, rel=0.15)


def test_an_output_factor_survives_int8_activations_beside_outliers():
    torch.manual_seed(0)
    sizes = torch.ones(128).index_fill_(0, torch.arange(0, 128, 32), 300)
    weight = sizes[:, None] * (torch.randn(128, 64) @ torch.randn(64, 192))
    layer = Layer(weight, Form(FORMATS["int8"], 96, compact=Side.OUTPUT), torch.eye(128))
    linear = fit_layer(layer, Hessian(torch.eye(192)), torch.ones(96))
    x = torch.randn(50, 192)
    z = x @ torch.tensor(linear.segments[0][0].dense()).T * torch.tensor(linear.thin.gain)
    step = z.abs().amax(1, keepdim=True) / 127
    found = (z / step).round() * step @ torch.tensor(linear.thin.matrix.dense()).T
    wanted = (x @ weight.T)[:, linear.thin.rest]
    assert ((found - wanted).norm(dim=0) / wanted.norm(dim=0)).median() < 0.1
