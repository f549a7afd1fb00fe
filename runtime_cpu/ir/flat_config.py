"""A config as files store it: one value of each setting for the whole model. Its fields are part of the formats."""

from dataclasses import dataclass
from typing import Self

from runtime_cpu.errors import require
from runtime_cpu.ir.config import AttentionConfig, BlockConfig, Config, FeedForwardConfig, Rope


@dataclass(frozen=True)
class FlatConfig:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    norm_epsilon: float
    attention_scale: float
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_threshold: int = 0
    windows: tuple[int, ...] = ()
    """For each block. No list means that none has a window."""
    local_frequencies: tuple[float, ...] = ()
    """Of the blocks that have a window, where they differ."""
    activation: str = "silu"
    centred: bool = False
    learned_positions: bool = False
    head_norms: bool = False
    head_norm_epsilon: float = 0.0
    post_norms: bool = False

    @classmethod
    def of(cls, config: Config) -> Self:
        first = config.blocks[0]
        mixers = [block.mixer for block in config.blocks]
        windows = tuple(mixer.window for mixer in mixers)
        rope = next((mixer.rope for mixer in mixers if not mixer.window), first.mixer.rope)
        local_frequencies = next((mixer.rope.frequencies for mixer in mixers if mixer.rope != rope), ())
        return cls(
            hidden=config.hidden,
            intermediate=first.feed_forward.width,
            heads=first.mixer.heads,
            kv_heads=first.mixer.kv_heads,
            head_dim=first.mixer.head_dim,
            vocab=config.vocab,
            max_positions=config.max_positions,
            norm_epsilon=config.norm_epsilon,
            attention_scale=first.mixer.scale,
            frequencies=rope.frequencies,
            amplitude=rope.amplitude,
            long_frequencies=rope.long_frequencies,
            long_threshold=rope.long_threshold,
            windows=windows if any(windows) else (),
            local_frequencies=local_frequencies,
            activation=first.feed_forward.activation,
            centred=config.layer_norm,
            learned_positions=config.learned_positions,
            head_norms=first.mixer.qk_norm,
            head_norm_epsilon=first.mixer.qk_norm_epsilon,
            post_norms=first.post_norms,
        )

    def with_blocks(self, count: int) -> Config:
        require(len(self.windows) in (0, count), "the list of windows does not fit the number of blocks")
        blocks = tuple(self._block(window) for window in self.windows or [0] * count)
        return Config(
            self.hidden, self.vocab, self.max_positions, self.norm_epsilon, blocks, self.centred, self.learned_positions
        )

    def _block(self, window: int) -> BlockConfig:
        if window and self.local_frequencies:
            rope = Rope(self.local_frequencies)
        else:
            rope = Rope(self.frequencies, self.amplitude, self.long_frequencies, self.long_threshold)
        attention = AttentionConfig(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.attention_scale,
            rope=rope,
            window=window,
            qk_norm=self.head_norms,
            qk_norm_epsilon=self.head_norm_epsilon,
        )
        feed_forward = FeedForwardConfig(self.intermediate, self.activation)
        return BlockConfig(self.hidden, attention, feed_forward, self.post_norms)
