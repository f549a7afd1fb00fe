"""The weights of a compressed decoder, whatever file holds them. `config` gives their shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quant.formats.matrix import Matrix
from runtime_cpu.ir.config import BlockConfig, CacheShape, Config


@dataclass(frozen=True)
class ThinFactor:
    """The part [I | A] · P of compact factors, which joins a rank r to a width n with only r (n - r) numbers.

    The permutation P puts the r pivots first and the `rest` after them, both in rising order.
    On an input:  z = x[pivots] + A x[rest], with A [r, n - r].
    On an output: y[pivots] = z and y[rest] = A (gain ⊙ z), with A [n - r, r].
    """

    matrix: Matrix
    rest: NDArray[np.int32]
    gain: NDArray[np.float16] | None = None
    """Only on an output, whose channels differ too much in size to be rounded to int8 as they are."""

    @property
    def width(self) -> int:
        return self.matrix.rows + self.matrix.columns

    @property
    def rank(self) -> int:
        return self.width - len(self.rest)

    @property
    def pivots(self) -> NDArray[np.int32]:
        return np.delete(np.arange(self.width, dtype=np.int32), self.rest)


@dataclass(frozen=True)
class InputTransform:
    """The step before layers that share an input: x → gain ⊙ x, then any rotation, then any thin factor.

    The float16 gain is the product of a norm's weight, the rotation's signs and any balancing of channels.
    """

    gain: NDArray[np.float16]
    rotated: bool = False
    thin: ThinFactor | None = None
    """The first factor of all the layers, each of which is then one matrix on its output."""


@dataclass(frozen=True)
class Linear:
    """A sum of segments along the rank, plus a bias. A segment is two factors, first to last, or one whole matrix."""

    segments: tuple[tuple[Matrix, ...], ...]
    bias: NDArray[np.float16] | None = None
    thin: ThinFactor | None = None
    """The second factor, after a segment of one matrix and before the bias."""

    @property
    def rank(self) -> int | None:
        """None for a layer that is whole, apart from any thin factor of its group."""
        if self.thin:
            return self.thin.rank
        if all(len(segment) == 2 for segment in self.segments):
            return sum(first.rows for first, _ in self.segments)
        return None

    def matrices(self) -> Iterator[Matrix]:
        for segment in self.segments:
            yield from segment
        if self.thin:
            yield self.thin.matrix


@dataclass(frozen=True)
class LinearGroup:
    """The weights of a `Group`."""

    transform: InputTransform
    linears: dict[str, Linear]
    norms: dict[str, NDArray[np.float16]] = field(default_factory=dict)
    """The weights of those layers that are in `BlockConfig.output_norms`."""

    def rank_of(self, name: str) -> int | None:
        """None for a whole layer."""
        return self.transform.thin.rank if self.transform.thin else self.linears[name].rank

    def matrices(self) -> Iterator[Matrix]:
        if self.transform.thin:
            yield self.transform.thin.matrix
        for linear in self.linears.values():
            yield from linear.matrices()


@dataclass(frozen=True)
class LowRankCache:
    """A cache in which a group of KV heads shares one narrower key and value.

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
    """Like `mix`, the weights of the blend itself. Without QK norms they are folded into layer k instead."""

    @property
    def shape(self) -> CacheShape:
        return CacheShape(self.heads, 2 * len(self.pairs))


@dataclass(frozen=True)
class Attention:
    qkv: LinearGroup
    output: LinearGroup
    low_rank_cache: LowRankCache | None = None

    @property
    def groups(self) -> tuple[LinearGroup, ...]:
        return self.qkv, self.output


type Mixer = Attention


@dataclass(frozen=True)
class FeedForward:
    gate_up: LinearGroup
    down: LinearGroup

    @property
    def groups(self) -> tuple[LinearGroup, ...]:
        return self.gate_up, self.down


@dataclass(frozen=True)
class Block:
    config: BlockConfig
    mixer: Mixer
    feed_forward: FeedForward

    @classmethod
    def from_names(
        cls,
        config: BlockConfig,
        transforms: Mapping[str, InputTransform],
        linears: Mapping[str, Linear],
        low_rank_cache: LowRankCache | None = None,
        norms: Mapping[str, NDArray[np.float16]] = {},
    ) -> Self:
        """From weights under the names of their groups and layers, as files and checkpoints hold them."""
        groups = []
        for group in config.groups:
            own_linears = {name: linears[name] for name in group.layers}
            own_norms = {name: norms[name] for name in group.layers if name in norms}
            groups.append(LinearGroup(transforms[group.name], own_linears, own_norms))
        qkv, output, gate_up, down = groups
        return cls(config, Attention(qkv, output, low_rank_cache), FeedForward(gate_up, down))

    @property
    def groups(self) -> dict[str, LinearGroup]:
        """By name, in the order in which they run."""
        names = [group.name for group in self.config.groups]
        return dict(zip(names, (*self.mixer.groups, *self.feed_forward.groups), strict=True))

    @property
    def transforms(self) -> dict[str, InputTransform]:
        return {name: group.transform for name, group in self.groups.items()}

    @property
    def linears(self) -> dict[str, Linear]:
        return {name: linear for group in self.groups.values() for name, linear in group.linears.items()}

    @property
    def norms(self) -> dict[str, NDArray[np.float16]]:
        return {name: weight for group in self.groups.values() for name, weight in group.norms.items()}

    @property
    def low_rank_cache(self) -> LowRankCache | None:
        return self.mixer.low_rank_cache

    @property
    def cache_shape(self) -> CacheShape:
        return self.low_rank_cache.shape if self.low_rank_cache else self.config.mixer.full_cache

    def with_weights(
        self,
        transforms: Mapping[str, InputTransform] = {},
        linears: Mapping[str, Linear] = {},
        low_rank_cache: LowRankCache | None = None,
    ) -> Self:
        """A copy in which the given weights replace those of the same names."""
        return self.from_names(
            self.config,
            {**self.transforms, **transforms},
            {**self.linears, **linears},
            low_rank_cache or self.low_rank_cache,
            self.norms,
        )

    def matrices(self) -> Iterator[Matrix]:
        """Those of the linear layers."""
        for group in self.groups.values():
            yield from group.matrices()


type Embedding = tuple[Matrix, ...]
"""One row for each token, in bands of consecutive rows that each have a format."""


@dataclass(frozen=True)
class Decoder:
    config: Config
    embedding: Embedding
    embedding_transform: InputTransform
    """Applied in reverse to a token's row: first the rotation, then the gain."""
    blocks: Sequence[Block]
    head_transform: InputTransform
    """After the last norm, before the head."""
    head: Embedding | None = None
    """None where the head is the embedding."""
    head_bias: NDArray[np.float16] | None = None
    positions: Matrix | None = None
    """Row p is added to the vector of the token at position p."""
