"""What a compressed decoder is, whatever file holds it.

Hidden and intermediate widths are multiples of 32 and head widths of 16; the exporter pads other models with zeros.
RoPE turns adjacent channels, so a query or a key is a vector of complex numbers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant.matrix import STEP_COLUMNS, TILE_ROWS, Matrix, round_up
from runtime_cpu.vocabulary import Vocabulary

READERS = {"attention": ("q", "k", "v"), "attended": ("o",), "mlp": ("gate", "up"), "gated": ("down",)}
"""Each inlet of a block and the linear layers that read it, in the order in which they run."""
INLET_OF = {name: inlet for inlet, names in READERS.items() for name in names}
NORMED = ("attention", "mlp")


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
    """Radians per position for each pair of a head's channels."""

    @property
    def full_cache(self) -> CacheShape:
        return CacheShape(self.kv_heads, self.head_dim)

    @property
    def table_rows(self) -> int:
        return round_up(self.vocab, TILE_ROWS)

    def shapes(self, cache: CacheShape) -> dict[str, tuple[int, int]]:
        """Outputs and inputs of each linear layer. Keys and values come out as they are cached."""
        hidden, queries, cached = self.hidden, self.heads * self.head_dim, cache.heads * cache.width
        return {
            "q": (queries, hidden),
            "k": (cached, hidden),
            "v": (cached, hidden),
            "o": (hidden, queries),
            "gate": (self.intermediate, hidden),
            "up": (self.intermediate, hidden),
            "down": (hidden, self.intermediate),
        }

    def expansion_shape(self, cache: CacheShape) -> tuple[int, int]:
        return self.kv_heads * self.head_dim, round_up(cache.width, STEP_COLUMNS)


@dataclass(frozen=True)
class Inlet:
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
class Latent:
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


@dataclass(frozen=True)
class Block:
    inlets: dict[str, Inlet]
    linears: dict[str, Linear]
    latent: Latent | None = None

    def cache_shape(self, config: Config) -> CacheShape:
        return CacheShape(self.latent.heads, 2 * len(self.latent.pairs)) if self.latent else config.full_cache

    def matrices(self) -> Iterator[Matrix]:
        """Those of the linear layers."""
        return (matrix for linear in self.linears.values() for segment in linear.segments for matrix in segment)


Table = tuple[Matrix, ...]
"""One row for each token, in bands of consecutive rows that each have a format."""


@dataclass(frozen=True)
class Decoder:
    """A token's vector is its row of `embedding`, rotated if `outlet` says so, times the outlet's gain."""

    config: Config
    embedding: Table
    outlet: Inlet
    blocks: Sequence[Block]
    final: Inlet
    """After the last norm, before the head."""
    head: Table | None = None
    """None where the head is the embedding."""


@dataclass(frozen=True)
class Bundle:
    """All that an exported model holds."""

    name: str
    decoder: Decoder
    vocabulary: Vocabulary
    original_parameters: int
    settings: dict[str, Any] = field(default_factory=dict)
