"""Widen a model to the multiples that the kernels need, without changing what it computes."""

from dataclasses import replace

import torch
from torch import Tensor

from quant.formats import STEP_COLUMNS, TILE_ROWS
from quant.formats.matrix import round_up
from runtime_cpu.ir.config import AttentionConfig, Config


def pad_config(exact: Config) -> Config:
    """Zero channels shrink a mean square by width / padded width, so each norm's epsilon shrinks with it."""
    hidden = round_up(exact.hidden, STEP_COLUMNS)
    blocks = []
    for block in exact.blocks:
        feed_forward = replace(block.feed_forward, width=round_up(block.feed_forward.width, STEP_COLUMNS))
        blocks.append(replace(block, hidden=hidden, mixer=_pad_attention(block.mixer), feed_forward=feed_forward))
    return replace(exact, hidden=hidden, norm_epsilon=exact.norm_epsilon * exact.hidden / hidden, blocks=tuple(blocks))


def _pad_attention(exact: AttentionConfig) -> AttentionConfig:
    # All heads together must fill whole steps.
    head_dim = round_up(exact.head_dim, STEP_COLUMNS if exact.heads % 2 else TILE_ROWS)
    unrotated = (0.0,) * (head_dim // 2 - len(exact.rope.frequencies))
    rope = replace(exact.rope, frequencies=exact.rope.frequencies + unrotated)
    if rope.long_frequencies:
        rope = replace(rope, long_frequencies=rope.long_frequencies + unrotated)
    epsilon = exact.qk_norm_epsilon * exact.head_dim / head_dim
    return replace(exact, head_dim=head_dim, rope=rope, qk_norm_epsilon=epsilon)


class Axis:
    """Where each of a checkpoint's channels goes along one of our padded axes.

    The axis is `heads` runs of `width` channels, each padded to `padded_width`. transformers rotates channel i of a
    head together with channel i + `rope_pairs`; we put the two side by side. The padding is zero, or with
    `pad_with_mean` the channels' mean, which a LayerNorm then turns into zero.
    """

    def __init__(
        self, width: int, padded_width: int, heads: int = 1, rope_pairs: int = 0, pad_with_mean: bool = False
    ) -> None:
        self.size = heads * width
        self.padded_size = heads * padded_width
        self._unchanged = width == padded_width and not rope_pairs
        self._pad_with_mean = pad_with_mean

        within_head = torch.arange(width)
        within_head[:rope_pairs] = 2 * torch.arange(rope_pairs)
        within_head[rope_pairs : 2 * rope_pairs] = 2 * torch.arange(rope_pairs) + 1
        head_starts = padded_width * torch.arange(heads)
        self._destinations = (head_starts[:, None] + within_head).flatten()

    def pad(self, tensor: Tensor, dim: int) -> Tensor:
        if self._unchanged:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = self.padded_size
        padded = tensor.new_zeros(shape)
        if self._pad_with_mean:
            tensor = tensor.float()
            padded = padded + tensor.mean(dim, keepdim=True)
        return padded.index_copy_(dim, self._destinations, tensor)
