"""Train the tables of the trellis formats on unit Gaussians, and print them as quant/formats/trellis.py holds them.

    python -m benchmarks.trellis_tables [NAME ...]

Takes about 10 seconds for each format on one core.
"""

import sys
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from quant.formats.base import LANES, TILE_ROWS
from quant.formats.trellis import TRELLIS_FORMATS, Trellis, indices
from quant.solvers import viterbi
from quant.solvers.trellis import TYPICAL_COST, search_codebooks


@dataclass
class Trainer:
    """Tables are [2 or 3, 16], in units of the Gaussian. Of the format, only the layout and the grid matter."""

    format: Trellis
    random: np.random.Generator

    @property
    def added(self) -> bool:
        """Whether a value is the sum of an entry from each table."""
        return max(self.format.stream_planes) == 1

    def sample(self, steps: int) -> NDArray:
        """[steps × streams, 16, planes × 4], with zeros where a stream has no plane."""
        planes = np.tile(self.format.stream_planes, steps)
        values = self.random.standard_normal((len(planes), TILE_ROWS, 4 * planes.max()), np.float32)
        values *= np.arange(values.shape[2]) < 4 * planes[:, None, None]
        return np.abs(values) if self.format.signed else values

    def encode(self, values: NDArray, tables: NDArray) -> tuple[NDArray, NDArray]:
        """The errors, and the nibbles."""
        planes = self.format.stream_planes
        gain = (TYPICAL_COST * 4**self.format.bits) ** 0.5
        row_gains = np.full(values.shape[:2], gain, np.float32)
        column_gains = np.ones((len(values), values.shape[2]), np.float32)
        streams = np.arange(len(values)) % len(planes)
        codebooks = search_codebooks(tables, planes, 0)
        rounded, nibbles = viterbi.encode(values, row_gains, column_gains, codebooks, np.array(planes), streams, False)
        return values - rounded, nibbles

    def error(self, values: NDArray, tables: NDArray) -> float:
        return float(np.square(self.encode(values, tables)[0]).sum() / np.count_nonzero(values))

    def lloyd(self, tables: NDArray, steps: int, rounds: int, free: NDArray | bool = True) -> NDArray:
        """Move each free entry by the mean error where it is used, and overshoot, since that converges slowly."""
        for _ in range(rounds):
            values = self.sample(steps)
            errors, nibbles = self.encode(values, tables)
            a, b = indices(nibbles)
            moves = np.empty_like(tables)
            for number, index in enumerate((a, b, a ^ b)[: len(tables)]):
                first = 0 if self.added else 4 * number
                used = values[..., first : first + 4].reshape(-1, LANES) != 0
                sums = np.bincount(index[used], errors[..., first : first + 4].reshape(-1, LANES)[used], 16)
                moves[number] = sums / np.bincount(index[used], minlength=16).clip(min=1)
            tables = tables + 1.8 * moves * free
        return tables

    def start(self) -> NDArray:
        """Quantiles, ordered by random linear maps of the index's bits, which can spread a state's branches evenly."""
        shares = (np.arange(16) + 0.5) / 16
        quantiles = np.array(
            [NormalDist().inv_cdf((1 + share) / 2 if self.format.signed else share) for share in shares]
        )
        tables = [quantiles]
        while len(tables) < len(self.format.tables):
            bits = np.arange(16)[:, None] >> np.arange(4) & 1
            order = np.bitwise_xor.reduce(bits * self.random.integers(16, size=4), 1)
            if len(set(order)) == 16:
                tables.append(quantiles[order])
        if self.added:
            angle = self.random.uniform(0.2, np.pi / 4)
            return np.array(tables) * [[np.cos(angle)], [np.sin(angle)]]
        return np.array(tables)

    def best(self, candidates: list[NDArray], steps: int, count: int) -> list[NDArray]:
        values = self.sample(steps)
        return sorted(candidates, key=lambda tables: self.error(values, tables))[:count]

    def snap(self, tables: NDArray, step: float) -> NDArray:
        """Fix entries at multiples of the step a few at a time, nearest first, while the others adapt."""
        zero = self.format.zero
        low = 0.5 if self.format.signed else -zero
        high = 2**self.format.level_bits - 1 - zero
        if self.added:  # the tables share the range
            first_low, first_high = np.round(np.array([tables[0].min(), tables[0].max()]) / step)
            low = np.array([[first_low], [low - first_low]])
            high = np.array([[first_high], [high - first_high]])
        free = np.ones(tables.shape, bool)
        for remaining in range(8, 0, -1):
            nearest = (np.round(tables / step + zero) - zero).clip(low, high) * step
            distances = np.where(free, np.abs(tables - nearest), np.inf)
            fixed = distances <= np.sort(distances, None)[max(free.sum() // remaining - 1, 0)]
            tables = np.where(fixed, nearest, tables)
            free &= ~fixed
            tables = self.lloyd(tables, 60, 4, free)
        return tables

    def train(self) -> tuple[NDArray, float, float]:
        """The levels, the step and the error."""
        candidates = self.best([self.start() for _ in range(200)], 20, 16)
        candidates = self.best([self.lloyd(tables, 20, 20) for tables in candidates], 200, 4)
        grids = []
        for tables in candidates:
            tables = self.lloyd(tables, 100, 25)
            peak = np.abs(tables).max(1).sum() if self.added else np.abs(tables).max()
            for step in peak / self.format.zero * np.linspace(0.96, 1.12, 7):
                grids.append((self.snap(tables, step) / step, step))
        values = self.sample(1000)
        grid, step = min(grids, key=lambda entry: self.error(values, entry[0] * entry[1]))
        step = min(step * np.linspace(0.97, 1.03, 7), key=lambda step: self.error(values, grid * step))
        levels = grid + self.format.zero
        if self.added:
            levels = grid + np.array([[-grid[0].min()], [self.format.zero + grid[0].min()]])
        return levels.round().astype(int), step, self.error(self.sample(4000), grid * step)


def main() -> None:
    for entry in TRELLIS_FORMATS:
        if entry.name in sys.argv[1:] or not sys.argv[1:]:
            levels, step, error = Trainer(entry, np.random.default_rng(0)).train()
            print(f"{entry.name}: step={step:.4g}, error={error:.3g}, tables={tuple(map(tuple, levels.tolist()))}")


if __name__ == "__main__":
    main()
