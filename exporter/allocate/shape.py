"""All that planning needs to know of a model."""

import math
from dataclasses import dataclass

from exporter.job.options import Budget
from exporter.models.layout import Layout
from quant.formats import TILE_ROWS
from runtime_cpu.errors import require
from runtime_cpu.ir.config import AttentionConfig, CacheShape, Config

_GROUP_SIZES = (2, 3, 5)


@dataclass(frozen=True)
class ModelShape:
    config: Config
    tied: bool
    factored: Layout | None = None
    """Of a model that has been factored already, whose ranks and cache stay."""
    stacked_layers: tuple[tuple[str, ...], ...] = ()
    """Every layer, in groups that must share a format, where the target stacks them."""
    biased_layers: tuple[frozenset[str], ...] = ()
    """For each block, the layers that have a bias in the original, once its weights have been read."""

    @property
    def parameters(self) -> int:
        """Of the original's linear layers, embedding and head."""
        return self.config.linear_parameters + self.config.vocab * self.config.hidden * (1 if self.tied else 2)

    def cache(self, budget: Budget) -> CacheShape:
        return self.factored.cache if self.factored else cache_shape(self.config.attention, budget.kv_ratio)


def cache_shape(attention: AttentionConfig, removed: float) -> CacheShape:
    """Share a latent within the smallest groups that divide the KV heads, since each query reads all of it."""
    group = next((size for size in _GROUP_SIZES if attention.kv_heads % size == 0), 1)
    full_width = group * attention.head_dim
    if removed == 0 or full_width == TILE_ROWS:  # the latter is as narrow as a cache gets
        return attention.full_cache
    width = math.floor(full_width * (1 - removed) / TILE_ROWS + 1e-9) * TILE_ROWS
    most = math.floor(100 * (1 - TILE_ROWS / full_width)) / 100
    require(width > 0, f"--kv-ratio {removed} leaves no cache; the most for this model is {most}")
    return CacheShape(attention.kv_heads // group, width)
