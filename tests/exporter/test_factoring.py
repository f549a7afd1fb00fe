import pytest
import torch

from exporter.compress.cache_projection import project_cache
from exporter.compress.layer_fitting import fit_segments
from exporter.models.layout import Form
from exporter.nn.attention import key_projection
from exporter.nn.sampling import draw
from exporter.stats.moments import gram
from exporter.stats.svd import whitened_svd
from quant.formats import FLOAT16, FORMATS
from quant.solvers.ldlq import damp
from runtime_cpu.ir.config import CacheShape
from tests.tiny import CONFIG


def correlated(width, count):
    return (torch.randn(width, width) * torch.logspace(0, -2, width) @ torch.randn(width, count)).double()


@pytest.mark.parametrize("shape", [(40, 64), (64, 40)])
@pytest.mark.parametrize("rank", [1, 13, 39])
def test_truncation_loss_is_the_sum_of_the_dropped_squared_singular_values(shape, rank):
    torch.manual_seed(0)
    weight, x = torch.randn(shape).double(), correlated(shape[1], 500)
    factors = whitened_svd(weight, x @ x.T, torch.eye(shape[0]).double(), rank)
    dropped = torch.linalg.svdvals(weight @ torch.linalg.cholesky(x @ x.T))[rank:].square().sum().item()
    assert (weight @ x - factors.up @ factors.down @ x).square().sum().item() == pytest.approx(dropped, rel=1e-6)
    assert factors.energies[rank:].sum().item() == pytest.approx(dropped, rel=1e-6)


def test_weighted_truncation_is_optimal_in_the_weighted_norm():
    torch.manual_seed(0)
    weight, x, g = torch.randn(48, 32).double(), correlated(32, 200), correlated(48, 200)
    factors = whitened_svd(weight, x @ x.T, g @ g.T, 10)
    best = torch.linalg.svdvals(g.T @ weight @ x)[10:].square().sum().item()  # Eckart and Young
    assert (g.T @ (weight - factors.up @ factors.down) @ x).square().sum().item() == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize(("name", "most"), [("f16", 1e-4), ("int4", 0.02), ("e8p", 0.15)])
def test_dead_channels_and_too_few_tokens_still_give_useful_factors(name, most):
    torch.manual_seed(0)
    weight, x = torch.randn(96, 128), torch.randn(128, 12)
    x[::3], weight[5] = 0, 0
    ((first, second),) = fit_segments(
        weight, Form(FORMATS[name], 64), damp(x @ x.T, 0.1), torch.eye(96), torch.randn(64).sign()
    )
    error = (weight - torch.tensor(second.dense() @ first.dense())) @ x
    assert error.square().sum() < most * (weight @ x).square().sum()


def test_gram_matches_the_plain_product():
    x, weights = torch.randn(3000, 800), torch.rand(3000)
    assert torch.allclose(gram(x, weights), x.T * weights @ x, atol=1e-2)


def projected(width):
    torch.manual_seed(0)
    moments = [{name: (y := correlated(64, 300).float()) @ y.T for name in "kv"} for _ in range(2)]
    return project_cache(CONFIG.attention, CacheShape(2, width), *moments, FLOAT16)


def test_a_cache_of_full_width_loses_nothing():
    latent, projections = projected(32)
    expansion = key_projection(torch.tensor(latent.mix), torch.tensor(latent.pairs), latent.heads, 16).T
    assert torch.allclose(expansion, projections["k"].up, atol=1e-6)
    for projection in projections.values():
        assert torch.allclose(projection.up @ projection.down, torch.eye(64), atol=1e-3)


def test_key_projection_commutes_with_rope():
    keys = projected(16)[1]["k"]
    turns = [
        torch.tensor([[a.cos(), -a.sin()], [a.sin(), a.cos()]])
        for a in 37 * torch.tensor(CONFIG.attention.rope.frequencies)
    ]
    rope, projector = torch.block_diag(*turns * CONFIG.attention.kv_heads), keys.up @ keys.down
    assert torch.linalg.matrix_rank(projector, rtol=1e-4) == 32
    assert torch.allclose(rope @ projector, projector @ rope, atol=1e-4)


def test_drawn_tokens_follow_their_chances():
    chances = torch.zeros(300)
    chances[[3, 130, 299]] = torch.tensor([0.5, 0.3, 0.2])
    drawn = draw(chances.expand(20000, -1), torch.Generator().manual_seed(0))
    assert torch.allclose(drawn.bincount() / 20000, chances, atol=0.015)
