"""Choose the low-rank cache of one block: what groups of KV heads keep of their keys and values."""

from dataclasses import dataclass

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from exporter.job.cluster import Tensors
from exporter.job.devices import array, precise
from exporter.nn.attention import as_real, blend_matrix
from exporter.nn.linear import rotate
from exporter.stats.svd import whitened_svd
from quant.formats import Format
from quant.solvers.ldlq import damp, quantize
from runtime_cpu.ir.config import AttentionConfig, CacheShape
from runtime_cpu.ir.decoder import LowRankCache

_KEY_DAMPING = 1e-4


@dataclass(frozen=True)
class Projection:
    """A layer's output y is cached as `down` @ y and stands for `up` @ that."""

    down: Tensor
    up: Tensor


@dataclass(frozen=True)
class _KeyBlends:
    """Each cached channel's RoPE pair, and its complex weights [groups, channels, heads] into and out of the cache."""

    pairs: Tensor
    down: Tensor
    up: Tensor


def project_cache(
    attention: AttentionConfig, cache: CacheShape, moments: Tensors, hessians: Tensors, expansion_format: Format
) -> tuple[LowRankCache, dict[str, Projection]]:
    """`moments` are E y yᵀ of the layers k and v, and `hessians` the covariances of the loss's gradient there."""
    keys = _blend_keys(attention, cache, moments["k"], hessians["k"])
    values = _project_values(cache, moments["v"], hessians["v"])

    columns = attention.expansion_shape(cache)[1]
    padded = functional.pad(torch.cat([group.up for group in values]), (0, columns - cache.width))
    low_rank_cache = LowRankCache(
        heads=cache.heads,
        pairs=array(keys.pairs.int()),
        mix=_by_kv_head(keys.up.conj(), attention),  # ⟨q, u z⟩ = ⟨ū q, z⟩
        expansion=quantize(padded, expansion_format, damp(torch.eye(columns))),
        blend=_by_kv_head(keys.down, attention) if attention.qk_norm else None,
    )

    projections = {}
    if not attention.qk_norm:  # nothing comes between layer k and the blend, so the blend is folded into it
        down = blend_matrix(keys.down, keys.pairs, attention.head_dim)
        up = blend_matrix(keys.up, keys.pairs, attention.head_dim).T
        projections["k"] = Projection(as_real(down), as_real(up))
    projections["v"] = Projection(
        torch.block_diag(*(group.down for group in values)), torch.block_diag(*(group.up for group in values))
    )
    return low_rank_cache, projections


def _diagonal_blocks(matrix: Tensor, count: int) -> Tensor:
    return matrix.view(count, len(matrix) // count, count, -1).diagonal(0, 0, 2).permute(2, 0, 1)


def _project_values(cache: CacheShape, moment: Tensor, hessian: Tensor) -> list[Projection]:
    """For each group of KV heads, the whitened SVD of the identity."""
    moments = _diagonal_blocks(damp(precise(moment)), cache.heads)
    hessians = _diagonal_blocks(damp(precise(hessian)), cache.heads)
    projections = []
    for group_moment, group_hessian in zip(moments, hessians, strict=True):
        factors = whitened_svd(torch.eye(len(group_moment)), group_moment, group_hessian, cache.width)
        size = factors.up.square().sum(1).mean().sqrt()  # keeps cached values within float16's range
        down = rotate(factors.down.T * size).T.float()
        up = rotate(factors.up / size).float()
        projections.append(Projection(down, up))
    return projections


def _by_frequency(matrix: Tensor, attention: AttentionConfig, groups: int) -> Tensor:
    """The complex moments between a group's heads at each frequency: [groups, frequencies, heads, heads]."""
    side = attention.kv_heads // groups, attention.head_dim // 2, 2
    by_group = _diagonal_blocks(damp(precise(matrix), _KEY_DAMPING), groups).reshape(groups, *side, *side)
    parts = by_group.diagonal(0, 2, 5).permute(0, 5, 1, 3, 2, 4)
    return torch.complex(parts[..., 0, 0] + parts[..., 1, 1], parts[..., 1, 0] - parts[..., 0, 1])


def _blend_keys(attention: AttentionConfig, cache: CacheShape, moment: Tensor, hessian: Tensor) -> _KeyBlends:
    """Blend the heads frequency by frequency, and keep the blends that matter most, over all groups."""
    heads = attention.kv_heads // cache.heads
    moment = _by_frequency(moment, attention, cache.heads)
    hessian = _by_frequency(hessian, attention, cache.heads)
    factors = whitened_svd(torch.eye(heads), moment, hessian)
    kept = factors.energies.sum(0).flatten().topk(cache.width // 2).indices.sort().values
    pairs = kept // heads
    components = kept % heads
    up = factors.up.mT[:, pairs, components]
    down = factors.down[:, pairs, components]
    size = up.norm(dim=-1, keepdim=True)
    return _KeyBlends(pairs, (down * size).resolve_conj(), (up / size).resolve_conj())


def _by_kv_head(blends: Tensor, attention: AttentionConfig) -> NDArray:
    """From complex [groups, channels, heads] to real [kv_heads, width]."""
    parts = torch.view_as_real(blends.resolve_conj().mT.contiguous())
    return array(parts.reshape(attention.kv_heads, -1).float())
