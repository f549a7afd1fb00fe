"""Attention in PyTorch. A low-rank cache is expanded to whole heads, which is cheaper for whole windows."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job.devices import tensor
from runtime_cpu.ir.config import AttentionConfig, Rope
from runtime_cpu.ir.decoder import LowRankCache

_QUERIES_AT_ONCE = 64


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


class AttentionNet(nn.Module):
    """From projected queries, keys and values [batch, tokens, width] to the input of the output projection."""

    def __init__(self, config: AttentionConfig, low_rank_cache: LowRankCache | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self._expansions = low_rank_cache and self._expansions_of(low_rank_cache)
        self._kv_cache: Tensor | None = None
        self._position = 0

    def _expansions_of(self, cache: LowRankCache) -> tuple[Tensor, Tensor]:
        """The matrices from the outputs of layers k and v to whole heads."""
        pairs = torch.tensor(cache.pairs)
        head_dim = self.config.head_dim
        keys = key_projection(tensor(cache.mix), pairs, cache.heads, head_dim).T  # the adjoint of the queries' mix
        if cache.blend is not None:
            keys = keys @ key_projection(tensor(cache.blend), pairs, cache.heads, head_dim)
        by_group = tensor(cache.expansion.dense())[:, : cache.shape.width].chunk(cache.heads)
        return keys.to(self.dtype), torch.block_diag(*by_group).to(self.dtype)

    def start_decoding(self, batch: int, length: int) -> None:
        """From now on, each call takes the next token of each sequence."""
        shape = 2, batch, self.config.kv_heads, length, self.config.head_dim
        self._kv_cache = torch.empty(shape, dtype=self.dtype)
        self._position = 0

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self._expansions:
            keys = functional.linear(keys, self._expansions[0])
            values = functional.linear(values, self._expansions[1])
        factors = rope_factors(self.config.rope, torch.arange(self._position, self._position + keys.shape[1]))
        queries = apply_rope(queries, factors)
        queries = queries.unflatten(1, (self.config.kv_heads, -1))  # [batch, KV heads, group, tokens, head_dim]
        keys = apply_rope(keys, factors)
        values = values.unflatten(-1, (self.config.kv_heads, -1)).transpose(1, 2)
        if self._kv_cache is None:
            attended = self._prefill(queries, keys, values)
        else:
            attended = self._decode(queries, keys, values, self._kv_cache)
        return attended.flatten(1, 2).transpose(1, 2).flatten(2)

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

    def _decode(self, queries: Tensor, keys: Tensor, values: Tensor, kv_cache: Tensor) -> Tensor:
        kv_cache[:, :, :, self._position] = torch.stack([keys, values])[:, :, :, 0]
        keys, values = kv_cache[:, :, :, self._first_visible(self._position) : self._position + 1]
        self._position += 1
        attended = functional.scaled_dot_product_attention(queries[:, :, :, 0], keys, values, scale=self.config.scale)
        return attended[:, :, :, None]
