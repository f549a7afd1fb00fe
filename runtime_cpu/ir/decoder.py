"""What a compressed decoder is, whatever file holds it.

Hidden and intermediate widths are multiples of 32 and head widths of 16; the exporter pads other models with zeros.
RoPE turns adjacent channels, so a query or a key is a vector of complex numbers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant.formats import STEP_COLUMNS, TILE_ROWS
from quant.formats.matrix import Matrix, round_up
from runtime_cpu.text.vocabulary import Vocabulary

_READERS = {"attention": ("q", "k", "v"), "attended": ("o",), "mlp": ("gate", "up"), "gated": ("down",)}
INPUT_OF = {name: inlet for inlet, names in _READERS.items() for name in names}
NORMED = ("attention", "mlp")
ACTIVATIONS = ("silu", "gelu", "relu")
"""GELU is the tanh form. The first two act on a gate; ReLU acts on `up`, and its models have no gate."""


@dataclass(frozen=True)
class CacheShape:
    """Cached per token and block: this many keys and as many values, each this wide."""

    heads: int
    width: int


@dataclass(frozen=True)
class Config:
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
    """Radians per position for each pair of a head's channels. A pair at 0 does not turn."""
    amplitude: float = 1.0
    """Multiplies the pairs that turn at `frequencies` or `long_frequencies`."""
    long_frequencies: tuple[float, ...] = ()
    long_threshold: int = 0
    """LongRoPE: a sequence longer than this turns at `long_frequencies`, from its first token on."""
    windows: tuple[int, ...] = ()
    """For each block, how many positions a query sees, itself included. 0, or no list, means all."""
    local_frequencies: tuple[float, ...] = ()
    """Of the blocks that have a window, where they differ."""
    activation: str = "silu"
    centred: bool = False
    """LayerNorm: the residual loses its mean before each norm, and the head has a bias."""
    learned_positions: bool = False
    head_norms: bool = False
    head_norm_epsilon: float = 0.0
    post_norms: bool = False

    def window(self, block: int) -> int:
        return self.windows[block] if self.windows else 0

    def rope(self, block: int, length: int = 0) -> tuple[tuple[float, ...], float]:
        """A block's frequencies and amplitude, in a sequence of this length."""
        if self.local_frequencies and self.window(block):
            return self.local_frequencies, 1.0
        return self.long_frequencies if 0 < self.long_threshold < length else self.frequencies, self.amplitude

    @property
    def readers(self) -> dict[str, tuple[str, ...]]:
        """Each inlet of a block and the linear layers that read it, in the order in which they run."""
        return {**_READERS, "mlp": ("up",)} if self.activation == "relu" else _READERS

    @property
    def output_norms(self) -> dict[str, int]:
        """The layers whose outputs are RMS-normalized, and how many channels at a time."""
        heads = dict.fromkeys(("q", "k") if self.head_norms else (), self.head_dim)
        return heads | dict.fromkeys(("o", "down") if self.post_norms else (), self.hidden)

    @property
    def position_rows(self) -> int:
        return round_up(self.max_positions, TILE_ROWS)

    @property
    def full_cache(self) -> CacheShape:
        return CacheShape(self.kv_heads, self.head_dim)

    @property
    def table_rows(self) -> int:
        return round_up(self.vocab, TILE_ROWS)

    def shapes(self, cache: CacheShape) -> dict[str, tuple[int, int]]:
        """Outputs and inputs of each linear layer. Values come out as they are cached, and so do keys unless a norm
        comes between."""
        hidden, queries, cached = self.hidden, self.heads * self.head_dim, cache.heads * cache.width
        shapes = {
            "q": (queries, hidden),
            "k": (self.kv_heads * self.head_dim if self.head_norms else cached, hidden),
            "v": (cached, hidden),
            "o": (hidden, queries),
            "gate": (self.intermediate, hidden),
            "up": (self.intermediate, hidden),
            "down": (hidden, self.intermediate),
        }
        return {name: shapes[name] for names in self.readers.values() for name in names}

    def expansion_shape(self, cache: CacheShape) -> tuple[int, int]:
        return self.kv_heads * self.head_dim, round_up(cache.width, STEP_COLUMNS)


@dataclass(frozen=True)
class InputTransform:
    """The step before layers that share an input: x → gain ⊙ x, then the rotation if there is one.

    The float16 gain is the product of a norm's weight, the rotation's signs and any balancing of channels.
    """

    gain: NDArray[np.float16]
    rotated: bool = False


@dataclass(frozen=True)
class Linear:
    """A sum of segments along the rank, plus a bias. A segment is two factors, first to last, or one whole matrix."""

    segments: tuple[tuple[Matrix, ...], ...]
    bias: NDArray[np.float16] | None = None

    @property
    def factored(self) -> bool:
        return all(len(segment) == 2 for segment in self.segments)


@dataclass(frozen=True)
class LowRankCache:
    """A low-rank cache, in which a group of KV heads shares one narrower key and value.

    Complex channel c of a cached key blends pair `pairs[c]` of the group's keys. A query meets it with its own pair
    `pairs[c]` times `mix[kv_head, c]`. Complex products commute with RoPE, so no key is ever rebuilt. Each head's
    weighted sum of cached values goes through its KV head's rows of `expansion`.
    """

    heads: int
    pairs: NDArray[np.int32]
    mix: NDArray[np.float32]
    """[kv_heads, width], real and imaginary parts in turn."""
    expansion: Matrix
    blend: NDArray[np.float32] | None = None
    """Like `mix`, the weights of the blend itself. Without head norms they are folded into layer k instead."""


@dataclass(frozen=True)
class Block:
    transforms: dict[str, InputTransform]
    linears: dict[str, Linear]
    low_rank_cache: LowRankCache | None = None
    norms: dict[str, NDArray[np.float16]] = field(default_factory=dict)
    """The weights of `Config.output_norms`."""

    def cache_shape(self, config: Config) -> CacheShape:
        return (
            CacheShape(self.low_rank_cache.heads, 2 * len(self.low_rank_cache.pairs))
            if self.low_rank_cache
            else config.full_cache
        )

    def matrices(self) -> Iterator[Matrix]:
        """Those of the linear layers."""
        return (matrix for linear in self.linears.values() for segment in linear.segments for matrix in segment)


Embedding = tuple[Matrix, ...]
"""One row for each token, in bands of consecutive rows that each have a format."""


@dataclass(frozen=True)
class Decoder:
    """A token's vector is its row of `embedding`, rotated if `outlet` says so, times the outlet's gain."""

    config: Config
    embedding: Embedding
    embedding_transform: InputTransform
    blocks: Sequence[Block]
    head_transform: InputTransform
    """After the last norm, before the head."""
    head: Embedding | None = None
    """None where the head is the embedding."""
    head_bias: NDArray[np.float16] | None = None
    positions: Matrix | None = None
    """Row p is added to the vector of the token at position p."""


@dataclass(frozen=True)
class Bundle:
    """All that an exported model holds."""

    name: str
    decoder: Decoder
    vocabulary: Vocabulary
    original_parameters: int
    settings: dict[str, Any] = field(default_factory=dict)
    llama_cpp: LlamaCppSpec | None = None


@dataclass(frozen=True)
class LlamaCppSpec:
    """What llama.cpp calls this model's architecture, its settings and its tensors. Only that target reads it."""

    architecture: str
    metadata: dict[str, Any]
    tensors: dict[str, NDArray[np.float32]]
    """Those that hold settings rather than weights."""
    linears: dict[str, tuple[str, ...]]
    """Each matrix of a block, and the layers whose rows it stacks."""
    norms: dict[str, str]
    """Each norm of a block, and our inlet or layer."""
    interleaved: bool
    """Whether its RoPE turns adjacent channels, as ours does."""
