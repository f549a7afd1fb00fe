import torch

from exporter.compress.cache_projection import project_cache
from exporter.nn.attention import key_projection
from quant.formats import FLOAT16
from runtime_cpu.ir.config import CacheShape
from tests.exporter.stats.test_svd import correlated
from tests.tiny import CONFIG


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
