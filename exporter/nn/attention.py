"""Attention in PyTorch. A low-rank cache is expanded to whole heads, which is cheaper for whole windows."""

from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job.devices import tensor
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import LowRankCache

_QUERIES_AT_ONCE = 64


def as_real(matrix: Tensor) -> Tensor:
    """The real matrix that acts on interleaved real and imaginary parts as this complex one does."""
    real, imaginary = matrix.real.float().contiguous(), matrix.imag.float().contiguous()
    return torch.kron(real, real.new_tensor([[1, 0], [0, 1]])) + torch.kron(
        imaginary, real.new_tensor([[0, -1], [1, 0]])
    )


def by_pair(blends: Tensor, pairs: Tensor, config: Config) -> Tensor:
    """From complex weights [groups, channels, heads] to a matrix [all cached channels, all heads' pairs]."""
    spots = functional.one_hot(pairs, config.head_dim // 2)[:, None, :]
    return torch.block_diag(*(blends[..., None] * spots).flatten(2))


def key_blends(weights: Tensor, pairs: Tensor, heads: int, config: Config) -> Tensor:
    """A latent's `mix` or `blend` as the matrix from the keys of all KV heads to the cached keys."""
    blends = torch.view_as_complex(weights.float().view(heads, -1, len(pairs), 2))
    return as_real(by_pair(blends.mT, pairs.long(), config))


def rope_factors(config: Config, index: int, positions: Tensor) -> Tensor:
    """A block's complex RoPE factors [..., tokens, 1, pairs]."""
    frequencies, amplitude = config.rope(index, int(positions.max()) + 1 if config.long_threshold else 0)
    rates = torch.tensor(frequencies, device=positions.device)
    angles = positions[..., None, None] * rates
    return torch.complex(angles.cos(), angles.sin()) * torch.where(rates > 0, amplitude, 1)


def apply_rope(x: Tensor, turns: Tensor) -> Tensor:
    """From [batch, tokens, all heads] to [batch, heads, tokens, width]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, turns.shape[-1], 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype).transpose(1, 2)


@lru_cache(64)
def _mask(first: int, start: int, stop: int, window: int, group: int, dtype: torch.dtype, _: torch.device) -> Tensor:
    """For the queries from `start` and the keys from `first`, up to `stop`."""
    ages = torch.arange(start, stop)[:, None] - torch.arange(first, stop)
    return torch.where((ages < 0) | (ages >= (window or stop)), -torch.inf, 0).to(dtype).repeat(group, 1)


class AttentionNet(nn.Module):
    """From projected queries, keys and values [batch, tokens, width] to the input of the output projection."""

    def __init__(self, config: Config, index: int, latent: LowRankCache | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.index, self.low_rank_cache, self.window = config, index, latent, config.window(index)
        self.past: Tensor | None = None
        """While the model writes, a token at a time: room for keys and values [2, batch, heads, positions, width]."""
        self.position = 0
        if latent:
            blends = partial(key_blends, pairs=torch.tensor(latent.pairs), heads=latent.heads, config=config)
            keys = blends(tensor(latent.mix)).T  # the adjoint of the queries' mix
            if latent.blend is not None:
                keys = keys @ blends(tensor(latent.blend))
            values = tensor(latent.expansion.dense())[:, : 2 * len(latent.pairs)].chunk(latent.heads)
            self.expansions = keys.to(dtype), torch.block_diag(*values).to(dtype)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.low_rank_cache:
            keys, values = functional.linear(keys, self.expansions[0]), functional.linear(values, self.expansions[1])
        turns = rope_factors(self.config, self.index, torch.arange(self.position, self.position + keys.shape[1]))
        queries, keys = apply_rope(queries, turns), apply_rope(keys, turns)
        queries = queries.unflatten(1, (self.config.kv_heads, -1))  # [batch, KV heads, group, tokens, width]
        values = values.unflatten(-1, (self.config.kv_heads, -1)).transpose(1, 2)
        mixed = self._causal(queries, keys, values) if self.past is None else self._cached(queries, keys, values)
        return mixed.flatten(1, 2).transpose(1, 2).flatten(2)

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self.window, 0) if self.window else 0

    def _causal(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """A strip of queries at a time. On a CPU this trains twice as fast as the fused attention."""
        keys, values, strips, start = keys.flatten(0, 1), values.flatten(0, 1), [], 0
        for strip in queries.split(_QUERIES_AT_ONCE, 3):
            first, stop, rows = self._first_seen(start), start + strip.shape[3], strip.flatten(2, 3).flatten(0, 1)
            mask = _mask(first, start, stop, self.window, strip.shape[2], strip.dtype, strip.device)
            scores = torch.baddbmm(mask, rows, keys[:, first:stop].mT, alpha=self.config.attention_scale)
            strips.append((scores.softmax(-1) @ values[:, first:stop]).view(strip.shape))
            start = stop
        return torch.cat(strips, 3)

    def _cached(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        assert self.past is not None
        self.past[:, :, :, self.position] = torch.stack([keys, values])[:, :, :, 0]
        keys, values = self.past[:, :, :, self._first_seen(self.position) : self.position + 1]
        self.position += 1
        scale = self.config.attention_scale
        return functional.scaled_dot_product_attention(queries[:, :, :, 0], keys, values, scale=scale)[:, :, :, None]
