"""The shape of a decoder: its widths, and what each block is made of.

A block is a mixer, which moves information between tokens, and a feed-forward part. Each part declares its linear
layers in groups that read one input. Passes that factor, quantize or store layers read only those declarations.

Hidden and intermediate widths are multiples of 32 and head widths of 16; the exporter pads other models with zeros.
RoPE rotates adjacent channels, so a query or a key is a vector of complex numbers.
"""

from dataclasses import dataclass

from quant.formats import STEP_COLUMNS, TILE_ROWS
from quant.formats.matrix import round_up

PREFILL_BATCH = 192
"""Tokens in a step of prefill in our kernels, which sizes their working memory."""
ACTIVATIONS = ("silu", "gelu", "relu")
"""GELU is the tanh form. The first two act on a gate; ReLU acts on `up`, and its models have no gate."""

type Shapes = dict[str, tuple[int, int]]
"""The outputs and inputs of linear layers, by name."""


@dataclass(frozen=True)
class Group:
    """Linear layers that read the same input."""

    name: str
    layers: tuple[str, ...]
    reads_residual: bool
    """Whether the input is the normalized residual. The other groups' outputs are added to the residual."""


@dataclass(frozen=True)
class CacheShape:
    """Cached per token and block: this many keys and as many values, each this wide."""

    heads: int
    width: int


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position for each pair of a head's channels. A pair at 0 does not rotate."""
    amplitude: float = 1.0
    """Multiplies the pairs that rotate."""
    long_frequencies: tuple[float, ...] = ()
    long_threshold: int = 0
    """LongRoPE: a sequence longer than this uses `long_frequencies`, from its first token on."""

    def frequencies_at(self, length: int) -> tuple[float, ...]:
        return self.long_frequencies if 0 < self.long_threshold < length else self.frequencies


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0
    """How many positions a query sees, itself included. 0 means all."""
    qk_norm: bool = False
    qk_norm_epsilon: float = 0.0

    groups = (Group("attention", ("q", "k", "v"), True), Group("attended", ("o",), False))

    @property
    def full_cache(self) -> CacheShape:
        return CacheShape(self.kv_heads, self.head_dim)

    def shapes(self, hidden: int, cache: CacheShape | None = None) -> Shapes:
        """Values come out as they are cached, and so do keys unless a norm comes between."""
        cache = cache or self.full_cache
        queries = self.heads * self.head_dim
        values = cache.heads * cache.width
        keys = self.kv_heads * self.head_dim if self.qk_norm else values
        return {"q": (queries, hidden), "k": (keys, hidden), "v": (values, hidden), "o": (hidden, queries)}

    def expansion_shape(self, cache: CacheShape) -> tuple[int, int]:
        """Of the matrix from a low-rank cache's values back to whole heads."""
        return self.kv_heads * self.head_dim, round_up(cache.width, STEP_COLUMNS)

    @property
    def output_norms(self) -> dict[str, int]:
        return {"q": self.head_dim, "k": self.head_dim} if self.qk_norm else {}


type MixerConfig = AttentionConfig


@dataclass(frozen=True)
class FeedForwardConfig:
    width: int
    activation: str = "silu"

    @property
    def gated(self) -> bool:
        return self.activation != "relu"

    @property
    def groups(self) -> tuple[Group, Group]:
        widening = ("gate", "up") if self.gated else ("up",)
        return Group("mlp", widening, True), Group("gated", ("down",), False)

    def shapes(self, hidden: int) -> Shapes:
        widening = dict.fromkeys(self.groups[0].layers, (self.width, hidden))
        return widening | {"down": (hidden, self.width)}


@dataclass(frozen=True)
class BlockConfig:
    hidden: int
    mixer: MixerConfig
    feed_forward: FeedForwardConfig
    post_norms: bool = False
    """Whether each part's output is RMS-normalized before it is added to the residual."""

    @property
    def groups(self) -> tuple[Group, ...]:
        """In the order in which they run."""
        return *self.mixer.groups, *self.feed_forward.groups

    def absorbs_gain(self, group: Group) -> bool:
        """Whether a gain on the group's input can be folded into a norm, or into the rows of layer `up`."""
        return group.reads_residual or group in self.feed_forward.groups

    def shapes(self, cache: CacheShape | None = None) -> Shapes:
        """With a full cache, unless another is given."""
        return self.mixer.shapes(self.hidden, cache) | self.feed_forward.shapes(self.hidden)

    @property
    def output_norms(self) -> dict[str, int]:
        """The layers whose outputs are RMS-normalized, and how many channels at a time."""
        if not self.post_norms:
            return self.mixer.output_norms
        last_layers = [name for group in self.groups if not group.reads_residual for name in group.layers]
        return self.mixer.output_norms | dict.fromkeys(last_layers, self.hidden)


@dataclass(frozen=True)
class Config:
    hidden: int
    vocab: int
    max_positions: int
    norm_epsilon: float
    blocks: tuple[BlockConfig, ...]
    layer_norm: bool = False
    """The residual loses its mean before each norm, and the head has a bias. Otherwise the norms are RMS norms."""
    learned_positions: bool = False

    @property
    def embedding_rows(self) -> int:
        return round_up(self.vocab, TILE_ROWS)

    @property
    def position_rows(self) -> int:
        return round_up(self.max_positions, TILE_ROWS)

    @property
    def attention(self) -> AttentionConfig:
        """The first attention mixer. The others have its heads, and differ only in their windows and RoPE."""
        return self.blocks[0].mixer

    @property
    def linear_parameters(self) -> int:
        """Of all blocks' layers, whole and with a full cache."""
        return sum(rows * columns for block in self.blocks for rows, columns in block.shapes().values())
