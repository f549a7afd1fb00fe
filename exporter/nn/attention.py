"""Attention in PyTorch. A low-rank cache is expanded to whole heads, which is cheaper for whole windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job.devices import tensor
from quant.formats.matrix import round_up
from runtime_cpu.ir.config import AttentionConfig, Rope
from runtime_cpu.ir.decoder import LowRankCache

_QUERIES_AT_ONCE = 64
_GROUP_ROWS = 16
_CACHE_PAGE = 32  # positions


def as_real(matrix: Tensor) -> Tensor:
    """The real matrix that acts on interleaved real and imaginary parts as this complex one does."""
    real = matrix.real.float().contiguous()
    imaginary = matrix.imag.float().contiguous()
    one = real.new_tensor([[1, 0], [0, 1]])
    imaginary_unit = real.new_tensor([[0, -1], [1, 0]])
    return torch.kron(real, one) + torch.kron(imaginary, imaginary_unit)


def blend_matrix(blends: Tensor, pairs: Tensor, head_dim: int) -> Tensor:
    """From complex weights [groups, channels, heads] to a matrix [all cached channels, all heads' pairs]."""
    chosen_pair = functional.one_hot(pairs, head_dim // 2)[:, None, :]
    return torch.block_diag(*(blends[..., None] * chosen_pair).flatten(2))


def key_projection(weights: Tensor, pairs: Tensor, cache_heads: int, head_dim: int) -> Tensor:
    """A low-rank cache's `mix` or `blend` as the matrix from the keys of all KV heads to the cached keys."""
    blends = torch.view_as_complex(weights.float().view(cache_heads, -1, len(pairs), 2))
    return as_real(blend_matrix(blends.mT, pairs.long(), head_dim))


def rope_factors(rope: Rope, positions: Tensor) -> Tensor:
    """Complex [..., tokens, 1, pairs]."""
    length = int(positions.max()) + 1 if rope.long_threshold else 0
    frequencies = torch.tensor(rope.frequencies_at(length), device=positions.device)
    angles = positions[..., None, None] * frequencies
    return torch.complex(angles.cos(), angles.sin()) * torch.where(frequencies > 0, rope.amplitude, 1)


def apply_rope(x: Tensor, factors: Tensor) -> Tensor:
    """From [batch, tokens, all heads] to [batch, heads, tokens, head_dim]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, factors.shape[-1], 2)))
    return torch.view_as_real(pairs * factors).flatten(-2).to(x.dtype).transpose(1, 2)


@lru_cache(64)
def _mask(first: int, start: int, stop: int, window: int, group: int, dtype: torch.dtype, _: torch.device) -> Tensor:
    """For the queries from `start` and the keys from `first`, up to `stop`."""
    distances = torch.arange(start, stop)[:, None] - torch.arange(first, stop)
    hidden = (distances < 0) | (distances >= (window or stop))
    return torch.where(hidden, -torch.inf, 0).to(dtype).repeat(group, 1)


@dataclass
class KvCache:
    """One block's keys and values, each as [2, rows, KV heads, length, head_dim]."""

    prefix: Tensor | None = None
    """Of one row, for a prompt that many rows start with."""
    groups: dict[int, Tensor] = field(default_factory=dict)
    """For each group of rows."""


class DecodingStep:
    """The position of each row's next token, and what all blocks derive from it.

    Neighbouring rows form groups, each with a cache just long enough for its longest row, which is read whole: on a
    CPU, products with a contiguous cache are a third quicker than fused attention on part of a longer one. A GPU
    spends its time on launching kernels, so there all rows are one group.
    """

    def __init__(self, positions: list[int], prefixed: Sequence[int] = ()) -> None:
        """The `prefixed` rows first take a copy of the cache's prefix."""
        self.positions = torch.tensor(positions)
        size = _GROUP_ROWS if self.positions.is_cpu else len(positions)
        self.row_numbers = torch.arange(size)
        groups = [slice(start, start + size) for start in range(0, len(positions), size)]
        self.groups = [(rows, round_up(max(positions[rows]) + 1, _CACHE_PAGE)) for rows in groups]
        self.prefixed: dict[int, list[int]] = {}
        for row in prefixed:
            self.prefixed.setdefault(row // size, []).append(row % size)
        self._factors: dict[Rope, Tensor] = {}
        self._masks: dict[int, list[Tensor]] = {}

    def rope_factors(self, rope: Rope) -> Tensor:
        if rope not in self._factors:
            self._factors[rope] = rope_factors(rope, self.positions[:, None])
        return self._factors[rope]

    def masks(self, window: int, dtype: torch.dtype) -> list[Tensor]:
        """For each group, [rows, 1, 1, length] to add to the scores."""
        if window not in self._masks:
            self._masks[window] = []
            for rows, length in self.groups:
                distances = self.positions[rows, None, None, None] - torch.arange(length)
                hidden = (distances < 0) | (distances >= (window or length))
                self._masks[window].append(torch.where(hidden, -torch.inf, 0).to(dtype))
        return self._masks[window]


class AttentionNet(nn.Module):
    """From projected queries, keys and values [batch, tokens, width] to the input of the output projection."""

    def __init__(self, config: AttentionConfig, low_rank_cache: LowRankCache | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self._expansions = low_rank_cache and self._expansions_of(low_rank_cache)

    def _expansions_of(self, cache: LowRankCache) -> tuple[Tensor, Tensor]:
        """The matrices from the outputs of layers k and v to whole heads."""
        pairs = torch.tensor(cache.pairs)
        head_dim = self.config.head_dim
        keys = key_projection(tensor(cache.mix), pairs, cache.heads, head_dim).T  # the adjoint of the queries' mix
        if cache.blend is not None:
            keys = keys @ key_projection(tensor(cache.blend), pairs, cache.heads, head_dim)
        by_group = tensor(cache.expansion.dense())[:, : cache.shape.width].chunk(cache.heads)
        return keys.to(self.dtype), torch.block_diag(*by_group).to(self.dtype)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        factors = rope_factors(self.config.rope, torch.arange(keys.shape[1]))
        attended = self._prefill(*self._heads(queries, keys, values, factors))
        return attended.flatten(1, 2).transpose(1, 2).flatten(2)

    def cache_bytes(self, length: int) -> int:
        """The most that `decode` keeps for one row."""
        return 2 * self.config.kv_heads * round_up(length, _CACHE_PAGE) * self.config.head_dim * self.dtype.itemsize

    def cache_prefix(self, kv_cache: KvCache, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`forward` for one row, whose keys and values become the cache's prefix."""
        factors = rope_factors(self.config.rope, torch.arange(keys.shape[1]))
        kv_cache.prefix = torch.stack(self._heads(queries, keys, values, factors)[1:])
        return self(queries, keys, values)

    def decode(self, kv_cache: KvCache, step: DecodingStep, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`forward` for one token of each row, each at its own position. A row may go back to an earlier one."""
        queries, keys, values = self._heads(queries, keys, values, step.rope_factors(self.config.rope))
        queries = queries[:, :, :, 0] * self.config.scale
        entries = torch.stack([keys, values])  # [2, rows, KV heads, 1, head_dim]
        masks = step.masks(self.config.window, queries.dtype)
        attended = []
        for group, (rows, length) in enumerate(step.groups):
            cache = kv_cache.groups.get(group, entries[:, rows, :, :0])
            if cache.shape[3] != length:
                cache = functional.pad(cache, (0, 0, 0, length - cache.shape[3]))
                kv_cache.groups[group] = cache
            if kv_cache.prefix is not None and group in step.prefixed:
                cache[:, step.prefixed[group], :, : kv_cache.prefix.shape[3]] = kv_cache.prefix
            row_numbers = step.row_numbers[: cache.shape[1]]
            cache.transpose(2, 3)[:, row_numbers, step.positions[rows]] = entries[:, rows, :, 0]
            scores = queries[rows] @ cache[0].mT + masks[group]
            attended.append(scores.softmax(-1) @ cache[1])
        return torch.cat(attended).flatten(1)[:, None]

    def _heads(self, queries: Tensor, keys: Tensor, values: Tensor, factors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [batch, KV heads, group, tokens, head_dim] and keys after RoPE, and values. Those have no group."""
        if self._expansions:
            keys = functional.linear(keys, self._expansions[0])
            values = functional.linear(values, self._expansions[1])
        queries = apply_rope(queries, factors).unflatten(1, (self.config.kv_heads, -1))
        keys = apply_rope(keys, factors)
        values = values.unflatten(-1, (self.config.kv_heads, -1)).transpose(1, 2)
        return queries, keys, values

    def _first_visible(self, position: int) -> int:
        return max(position + 1 - self.config.window, 0) if self.config.window else 0

    def _prefill(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """A strip of queries at a time. On a CPU this trains twice as fast as the fused attention."""
        keys = keys.flatten(0, 1)
        values = values.flatten(0, 1)
        strips = []
        start = 0
        for strip in queries.split(_QUERIES_AT_ONCE, 3):
            first = self._first_visible(start)
            stop = start + strip.shape[3]
            rows = strip.flatten(2, 3).flatten(0, 1)
            mask = _mask(first, start, stop, self.config.window, strip.shape[2], strip.dtype, strip.device)
            scores = torch.baddbmm(mask, rows, keys[:, first:stop].mT, alpha=self.config.scale)
            strips.append((scores.softmax(-1) @ values[:, first:stop]).view(strip.shape))
            start = stop
        return torch.cat(strips, 3)
