"""Rounding to a trellis format. A block of LDLQ is one stream: 16 rows × the 4 groups of each of its planes."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quant.formats import bfloat16
from quant.formats.base import GROUP, LANES, STEP_COLUMNS, TILE_ROWS, groups_to_lines
from quant.formats.matrix import Matrix
from quant.formats.trellis import Trellis, codebook
from quant.solvers import viterbi
from quant.solvers.hessian import PADDING, Blocking
from quant.solvers.rounder import Problem, Rounder, widened_scales

TYPICAL_COST = 256
"""What the format's mean squared error costs at a stream's most important weight, in the search's integer units."""

_LEAST_IMPORTANCE = 1 / 16  # relative to the most in a stream, below which costs would round to nothing
_STREAMS_PER_THREAD = 16  # fewer take less time than waking a thread


def search_codebooks(tables: NDArray, stream_planes: tuple[int, ...], zero: float) -> NDArray[np.float32]:
    """The values of each stream of a step, as `viterbi.encode` takes them."""
    a, last = np.indices((16, 16)).reshape(2, -1)
    result = np.zeros((len(stream_planes), max(stream_planes), viterbi.STATES), np.float32)
    for stream, planes in enumerate(stream_planes):
        result[stream, :planes] = codebook(tables.astype(np.float32), planes)[:, a, a ^ last] - zero
    return result


def _gains(importance: NDArray) -> NDArray[np.float32]:
    """The root of each importance [blocks, width], relative to the most in its block."""
    relative = importance / (importance.max(1, keepdims=True) + 1e-37)
    return np.sqrt(relative.clip(min=_LEAST_IMPORTANCE), dtype=np.float32)


class TrellisRounder(Rounder[Trellis]):
    """A stream's errors trade off against each other, so the search weighs each by its importance."""

    rows_per_code = TILE_ROWS

    def __init__(self, number_format: Trellis, problem: Problem) -> None:
        super().__init__(number_format, problem)
        self._blocking = self.blocking(number_format)
        self._plane_counts = np.array(number_format.stream_planes)
        self._codebooks = search_codebooks(
            np.array(number_format.tables), number_format.stream_planes, number_format.zero
        )
        self._columns = self._blocking.columns(problem.weights.shape[1]).cpu().numpy()
        column_importance = problem.column_importance.cpu().numpy() * (self._columns != PADDING)
        unit = number_format.step * (TYPICAL_COST / number_format.error) ** 0.5
        self._column_gains = _gains(column_importance.reshape(-1, self._blocking.width))
        self._row_gains = _gains(problem.row_importance.cpu().numpy().reshape(-1, TILE_ROWS)) * np.float32(unit)
        self._nibbles = np.empty((len(self._row_gains), len(self._column_gains), LANES), np.uint8)
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self._threads)

    @staticmethod
    def blocking(number_format: Trellis) -> Blocking:
        counts = number_format.stream_planes
        width = max(counts) * STEP_COLUMNS // GROUP
        step: list[int] = []
        for count, end in zip(counts, accumulate(counts), strict=True):
            columns = [column for plane in range(end - count, end) for column in range(plane, STEP_COLUMNS, GROUP)]
            step += columns + [PADDING] * (width - len(columns))
        return Blocking(width, tuple(step))

    def choose_scales(self) -> Tensor:
        # Covering all the variance that feedback adds would coarsen the code by more than it saves in overload.
        added_variance = min(self.problem.gain * self.format.error / 2, 0.25)
        return widened_scales(self.problem.spread, self.format.step, added_variance)

    def round(self, values: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
        targets = np.ascontiguousarray(values.cpu().numpy())
        tiles = rows.cpu().numpy()[:, 0] // TILE_ROWS
        streams = blocks.cpu().numpy()[:, 0]
        rounded = np.empty_like(targets)

        def search(part: slice) -> None:
            rounded[part], self._nibbles[tiles[part], streams[part]] = viterbi.encode(
                targets[part],
                self._row_gains[tiles[part]],
                self._column_gains[streams[part]],
                self._codebooks,
                self._plane_counts,
                streams[part] % len(self._plane_counts),
                self.format.signed,
            )

        share = max(-(-len(targets) // self._threads), _STREAMS_PER_THREAD)
        others = [self._pool.submit(search, slice(start, start + share)) for start in range(share, len(targets), share)]
        search(slice(share))
        for future in others:
            future.result()
        return torch.from_numpy(rounded).to(values.device)

    def matrix(self, values: Tensor) -> Matrix:
        self._pool.shutdown()
        places = np.argsort(self._columns)[np.count_nonzero(self._columns == PADDING) :]
        negative = (values < 0).cpu().numpy()[:, places].reshape(len(values), -1, GROUP)
        signs = groups_to_lines(np.packbits(negative, axis=-1, bitorder="little"))[:, :, 0]
        nibbles = self._nibbles.reshape(*signs.shape[:2], len(self._plane_counts), LANES)
        tile_order = self.problem.row_order[::TILE_ROWS].cpu().numpy()
        codes = self.format.pack_streams(nibbles, signs)[np.argsort(tile_order)]
        return Matrix(self.format, codes, bfloat16.encode(self.scales.cpu().numpy()))
