"""Choose the low-rank cache of one block: what groups of KV heads keep of their keys and values."""

from dataclasses import dataclass, replace

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from exporter.job.devices import array, precise
from exporter.nn.attention import as_real, by_pair
from exporter.nn.layers import rotate
from exporter.stats.svd import whitened_svd
from quant.formats import Format
from quant.solvers.ldlq import damp, quantize
from runtime_cpu.ir.config import CacheShape, Config
from runtime_cpu.ir.decoder import LowRankCache


@dataclass(frozen=True)
class Projection:
    """A layer's output y is cached as `down` @ y and stands for `up` @ that."""

    down: Tensor
    up: Tensor


def project_cache(
    config: Config, cache: CacheShape, moments: dict[str, Tensor], weightings: dict[str, Tensor], expansion: Format
) -> tuple[LowRankCache, dict[str, Projection]]:
    """`moments` are E y yᵀ of the layers k and v, and `weightings` the covariances of the loss's gradient there."""
    pairs, mix, blend, keys = _keys(
        config, cache, *(damp(precise(given["k"]), 1e-4) for given in (moments, weightings))
    )
    groups = zip(
        *(_diagonal_blocks(damp(precise(given["v"])), cache.heads) for given in (moments, weightings)), strict=True
    )
    ups, downs = [], []
    for moment, weighting in groups:
        factors = whitened_svd(torch.eye(len(moment)), moment, weighting, cache.width)
        size = factors.up.square().sum(1).mean().sqrt()  # keeps cached values within float16's range
        ups.append(rotate(factors.up / size).float())
        downs.append(rotate(factors.down.T * size).T.float())
    columns = config.expansion_shape(cache)[1]
    padded = functional.pad(torch.cat(ups), (0, columns - cache.width))
    latent = LowRankCache(cache.heads, array(pairs.int()), mix, quantize(padded, expansion, damp(torch.eye(columns))))
    projections = {"v": Projection(torch.block_diag(*downs), torch.block_diag(*ups))}
    return (replace(latent, blend=blend), projections) if config.head_norms else (latent, {"k": keys, **projections})


def _diagonal_blocks(matrix: Tensor, count: int) -> Tensor:
    return matrix.view(count, len(matrix) // count, count, -1).diagonal(0, 0, 2).permute(2, 0, 1)


def _by_frequency(matrix: Tensor, config: Config, groups: int) -> Tensor:
    """The complex moments between a group's heads at each frequency: [groups, frequencies, heads, heads]."""
    side = config.kv_heads // groups, config.head_dim // 2, 2
    parts = _diagonal_blocks(matrix, groups).reshape(groups, *side, *side).diagonal(0, 2, 5).permute(0, 5, 1, 3, 2, 4)
    return torch.complex(parts[..., 0, 0] + parts[..., 1, 1], parts[..., 1, 0] - parts[..., 0, 1])


def _keys(
    config: Config, cache: CacheShape, moment: Tensor, weighting: Tensor
) -> tuple[Tensor, NDArray, NDArray, Projection]:
    """Blend the heads frequency by frequency, and keep the blends that matter most, over all groups."""
    group = config.kv_heads // cache.heads
    moment, weighting = (_by_frequency(matrix, config, cache.heads) for matrix in (moment, weighting))
    factors = whitened_svd(torch.eye(group), moment, weighting)
    kept = factors.energies.sum(0).flatten().topk(cache.width // 2).indices.sort().values
    pairs, component = kept // group, kept % group
    up, down = (part[:, pairs, component] for part in (factors.up.mT, factors.down))  # [groups, channels, heads]
    size = up.norm(dim=-1, keepdim=True)
    up, down = (up / size).resolve_conj(), (down * size).resolve_conj()
    # ⟨q, u z⟩ = ⟨ū q, z⟩, so the query takes the conjugate of the key's expansion.
    mix, blend = (
        array(torch.view_as_real(part.resolve_conj().mT.contiguous()).reshape(config.kv_heads, -1).float())
        for part in (up.conj(), down)
    )
    down, up = by_pair(down, pairs, config), by_pair(up, pairs, config).T
    return pairs, mix, blend, Projection(as_real(down), as_real(up))
