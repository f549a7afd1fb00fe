"""Lay out stages of work as the flat list of tasks that the kernels run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quant.formats import FLOAT16, FORMATS, TILE_ROWS
from quant.matrix import Matrix, round_up
from quant.rotation import hartley, power_of_two
from runtime_cpu.description import Inlet, Linear
from runtime_cpu.records import HEADER_BYTES, INPUT, PANEL_ROWS, PRODUCT, SPARE_ROWS, SUMS_BYTES, TASK, Kind
from runtime_cpu.team import address, pages

_FORMAT_NUMBERS = {name: number for number, name in enumerate(FORMATS)}
_TASK_BYTES = 1 << 20  # large stages get several tasks a thread, so that fast cores take more of them


@dataclass(frozen=True, eq=False)
class Source:
    """A float32 buffer [tokens, width] and what is done to it before a product."""

    values: NDArray
    inlet: Inlet | None = None
    epsilon: float | None = None
    """RMS-normalize first."""
    gated: bool = False
    """The values are a gate, and what it multiplies follows them in each row."""


@dataclass(frozen=True)
class Product:
    source: Source
    matrix: Matrix
    out: NDArray
    bias: NDArray | None = None
    accumulate: bool = False


def stride(buffer: NDArray) -> int:
    return buffer.strides[0] // 4


@cache
def odd_rotation(width: int) -> NDArray[np.float32]:
    """The dense part of the rotation at this width, with the normalization of its butterflies."""
    power = power_of_two(width)
    return (hartley(width // power) / np.sqrt(power)).astype(np.float32)


def product_fields(matrix: Matrix, first: int, tiles: int) -> dict[str, int]:
    return {
        "format": _FORMAT_NUMBERS[matrix.format.name],
        "codes": address(matrix.codes) + first * matrix.codes.strides[0],
        "scales": address(matrix.scales) + first * TILE_ROWS * 2,
        "tiles": tiles,
        "steps": matrix.codes.shape[1],
        "twice_zero": int(2 * matrix.format.zero),
    }


class Program:
    """Builds tasks for steps of at most `tokens` tokens, and owns the memory that they point to."""

    def __init__(self, tokens: int, threads: int) -> None:
        self.tokens, self.threads = tokens, threads
        self.work_bytes = self.private_bytes = 0
        self._tasks: list[tuple[int, ...]] = []
        self._kept: list[object] = []
        self._buffers: dict[tuple[str, int], NDArray] = {}

    def buffer(self, purpose: str, width: int) -> NDArray:
        """[tokens, width] floats, shared with every other request for the same purpose and width."""
        if (purpose, width) not in self._buffers:
            padded = width + TILE_ROWS  # rows a power of two apart would fall in the same cache sets
            rows = pages((self.tokens + SPARE_ROWS) * padded, np.float32).reshape(-1, padded)
            self._buffers[purpose, width] = rows[: self.tokens, :width]
        return self._buffers[purpose, width]

    def keep(self, array: NDArray) -> int:
        self._kept.append(array)
        return address(array)

    def records(self, layout: np.dtype, *entries: dict) -> int:
        names = layout.names or ()
        return self.keep(np.array([tuple(entry.get(name, 0) for name in names) for entry in entries], layout))

    def reserve(self, work_bytes: int = 0, private_bytes: int = 0) -> None:
        self.work_bytes, self.private_bytes = max(self.work_bytes, work_bytes), max(self.private_bytes, private_bytes)

    def stage(self, kind: Kind, spec: int, parts: int, count: int = 1) -> None:
        self._tasks += [(kind, spec, count, part, parts, 0) for part in range(parts)]

    def over_tokens(self, kind: Kind, spec: int, count: int = 1) -> None:
        self.stage(kind, spec, min(self.threads, self.tokens), count)

    def finish(self) -> NDArray:
        """The tasks added since the last call."""
        tasks, self._tasks = np.array(self._tasks, TASK), []
        # A thread that has to wait is likely to get the last part of the next product.
        ends = np.flatnonzero((tasks["upcoming"] > 0) & (tasks["part"] == tasks["parts"] - 1))
        following = ends.searchsorted(np.arange(len(tasks)) - tasks["part"] + tasks["parts"])
        tasks["upcoming"] = np.append(tasks["upcoming"][ends], 0)[following]
        return tasks

    def linears(self, source: Source, layers: Sequence[tuple[Linear, NDArray]], accumulate: bool = False) -> None:
        """Layers that read one source, each with its output. All their first factors make one stage."""
        ranks = [segment[0].rows for linear, _ in layers for segment in linear.segments if len(segment) == 2]
        latents = iter(np.split(self.buffer("latents", sum(ranks)), np.cumsum(ranks), axis=1))
        stages: dict[int, list[Product]] = {0: []}
        for linear, out in layers:
            turn = -1  # segments add to the same output, so they take turns
            for index, segment in enumerate(linear.segments):
                last, turn = source, max(turn + 1, len(segment) - 1)
                if len(segment) == 2:
                    last = Source(next(latents))
                    stages[0].append(Product(source, segment[0], last.values))
                product = Product(last, segment[-1], out, None if index else linear.bias, accumulate or index > 0)
                stages.setdefault(turn, []).append(product)
        for turn in sorted(stages):
            self.products(stages[turn])

    def products(self, products: Sequence[Product]) -> None:
        """One stage of independent products."""
        self._kept.append(products)
        inputs = self._inputs(products)
        total = sum(product.matrix.codes.size for product in products)
        kind, unit, rounds = Kind.PREPARE_AND_MULTIPLY, 1, min(max(total // (self.threads * _TASK_BYTES), 1), 4)
        if self.tokens > 1:
            kind, unit, rounds = Kind.MULTIPLY, 2, 4
        shares = list(_shares(products, self.threads * rounds if self.threads > 1 else 1, unit))
        for part, share in enumerate(shares):
            entries = [
                {
                    **product_fields(product.matrix, first, tiles),
                    "input": inputs[product.source, product.matrix.format is FLOAT16],
                    "bias": address(product.bias) + first * TILE_ROWS * 2 if product.bias is not None else 0,
                    "out": address(product.out) + first * TILE_ROWS * 4,
                    "out_stride": stride(product.out),
                    "accumulate": product.accumulate,
                }
                for product, first, tiles in share
            ]
            self._tasks.append(
                (kind, self.records(PRODUCT, *entries), len(share), part, len(shares), entries[0]["codes"])
            )

    def _inputs(self, products: Sequence[Product]) -> dict[tuple[Source, bool], int]:
        """The record of each distinct input, which is a source as floats or as int8. Prepares them for a batch."""
        keys = list(dict.fromkeys((product.source, product.matrix.format is FLOAT16) for product in products))
        sizes = [HEADER_BYTES + round_up(source.values.shape[1] * (4 if floats else 1), 64) for source, floats in keys]
        widest = max(source.values.shape[1] for source, _ in keys)
        self.reserve(SUMS_BYTES + PANEL_ROWS * widest, max(sizes))
        rows = self.buffer("prepared", 1 << (sum(sizes) // 4).bit_length())
        entries = [
            {
                "source": address(source.values),
                "stride": stride(source.values),
                "width": source.values.shape[1],
                "gain": address(source.inlet.gain) if source.inlet else 0,
                "normed": source.epsilon is not None,
                "epsilon": source.epsilon or 0,
                "gated": source.gated,
                "hartley": address(odd_rotation(source.values.shape[1]))
                if source.inlet and source.inlet.rotated
                else 0,
                "floats": floats,
                "rows": address(rows) + sum(sizes[:index]) * (self.tokens + SPARE_ROWS),
                "row_stride": sizes[index],
            }
            for index, (source, floats) in enumerate(keys)
        ]
        first = self.records(INPUT, *entries)
        if self.tokens > 1:
            self.over_tokens(Kind.PREPARE, first, len(keys))
        return {key: first + index * INPUT.itemsize for index, key in enumerate(keys)}


def _shares(products: Sequence[Product], parts: int, unit: int) -> Iterator[list[tuple[Product, int, int]]]:
    """Cut products into at most `parts` runs of about equal bytes, each a list of (product, first tile, tiles)."""
    total = sum(product.matrix.codes.size for product in products)
    for part in range(parts):
        share, before = [], 0
        for product in products:
            codes = product.matrix.codes
            first, stop = (
                min(max(round((total * cut // parts - before) / (unit * codes.strides[0])), 0) * unit, len(codes))
                if total * cut // parts - before < codes.size
                else len(codes)
                for cut in (part, part + 1)
            )
            if first < stop:
                share.append((product, first, stop - first))
            before += codes.size
        if share:
            yield share
