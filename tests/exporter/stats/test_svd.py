import pytest
import torch

from exporter.stats.moments import gram
from exporter.stats.svd import whitened_svd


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


def test_gram_matches_the_plain_product():
    x, weights = torch.randn(3000, 800), torch.rand(3000)
    assert torch.allclose(gram(x, weights), x.T * weights @ x, atol=1e-2)
