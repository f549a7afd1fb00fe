"""Attention in PyTorch. A low-rank cache is expanded to whole heads, which is cheaper for whole windows."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from runtime_cpu.description import Config, Latent

_QUERIES_AT_ONCE = 64


def as_real(matrix: Tensor) -> Tensor:
    """The real matrix that acts on interleaved real and imaginary parts as this complex one does."""
    real, imaginary = matrix.real.float().contiguous(), matrix.imag.float().contiguous()
    return torch.kron(real, torch.eye(2)) + torch.kron(imaginary, torch.tensor([[0.0, -1], [1, 0]]))


def by_pair(blends: Tensor, pairs: Tensor, config: Config) -> Tensor:
    """From complex weights [groups, channels, heads] to a matrix [all cached channels, all heads' pairs]."""
    spots = functional.one_hot(pairs, config.head_dim // 2)[:, None, :]
    return torch.block_diag(*(blends[..., None] * spots).flatten(2))


def key_expansion(latent: Latent, config: Config) -> Tensor:
    """The matrix from cached keys to the keys of all KV heads. It is the adjoint of the queries' mix."""
    mix = torch.view_as_complex(torch.tensor(latent.mix).view(latent.heads, -1, len(latent.pairs), 2))
    return as_real(by_pair(mix.mT, torch.tensor(latent.pairs).long(), config)).T


@cache
def _causal_mask(start: int, stop: int, group: int, dtype: torch.dtype) -> Tensor:
    return torch.full((stop - start, stop), -torch.inf, dtype=dtype).triu(start + 1).repeat(group, 1)


class AttentionNet(nn.Module):
    """From projected queries, keys and values [batch, tokens, width] to the input of the output projection."""

    def __init__(self, config: Config, latent: Latent | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.latent, self.frequencies = config, latent, torch.tensor(config.frequencies)
        self.past: Tensor | None = None
        """While the model writes, a token at a time: room for keys and values [2, batch, heads, positions, width]."""
        self.position = 0
        if latent:
            values = torch.from_numpy(latent.expansion.dense())[:, : 2 * len(latent.pairs)].chunk(latent.heads)
            self.expansions = key_expansion(latent, config).to(dtype), torch.block_diag(*values).to(dtype)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.latent:
            keys, values = functional.linear(keys, self.expansions[0]), functional.linear(values, self.expansions[1])
        angles = torch.arange(self.position, self.position + keys.shape[1])[:, None, None] * self.frequencies
        turns = torch.complex(angles.cos(), angles.sin())
        queries, keys = self._turned(queries, turns), self._turned(keys, turns)
        queries = queries.unflatten(1, (self.config.kv_heads, -1))  # [batch, KV heads, group, tokens, width]
        values = values.unflatten(-1, (self.config.kv_heads, -1)).transpose(1, 2)
        mixed = self._causal(queries, keys, values) if self.past is None else self._cached(queries, keys, values)
        return mixed.flatten(1, 2).transpose(1, 2).flatten(2)

    def _turned(self, x: Tensor, turns: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, self.config.head_dim // 2, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype).transpose(1, 2)

    def _causal(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """A strip of queries at a time. On a CPU this trains twice as fast as the fused attention."""
        keys, values, strips, start = keys.flatten(0, 1), values.flatten(0, 1), [], 0
        for strip in queries.split(_QUERIES_AT_ONCE, 3):
            stop = start + strip.shape[3]
            mask, rows = _causal_mask(start, stop, strip.shape[2], strip.dtype), strip.flatten(2, 3).flatten(0, 1)
            scores = torch.baddbmm(mask, rows, keys[:, :stop].mT, alpha=self.config.attention_scale)
            strips.append((scores.softmax(-1) @ values[:, :stop]).view(strip.shape))
            start = stop
        return torch.cat(strips, 3)

    def _cached(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        assert self.past is not None
        self.past[:, :, :, self.position] = torch.stack([keys, values])[:, :, :, 0]
        self.position += 1
        keys, values = self.past[:, :, :, : self.position]
        scale = self.config.attention_scale
        return functional.scaled_dot_product_attention(queries[:, :, :, 0], keys, values, scale=scale)[:, :, :, None]
