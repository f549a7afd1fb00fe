"""Round to llama.cpp's block formats. Each run's scale is searched for the values that error feedback has left."""

import numpy as np
import torch
from torch import Tensor

from quant.formats import TILE_ROWS, bfloat16
from quant.formats.ggml import BlockFormat
from quant.formats.ggml_packing import PACKINGS
from quant.formats.matrix import Matrix

_TRIED = (-1.4, -0.9, -0.45, 0.0, 0.45, 0.9, 1.5, 2.2)  # grid steps by which a run's peak overshoots, twice over
_SHRUNK = (0.6, 0.75, 0.9, 1.0)
_HEADROOM = 1.1  # for fed-back error
_REACH = 256


class BlockRounder:
    """Called with runs [..., width] and their rows and places, it returns them rounded and keeps their codes."""

    def __init__(self, weights: Tensor, number_format: BlockFormat, importance: Tensor) -> None:
        self._format, self._packing = number_format, (packing := PACKINGS[number_format.name])
        self.width, self._grid = packing.run, torch.tensor(packing.grid, dtype=torch.float32)
        self._importance = importance.view(-1, packing.run)
        halves = torch.arange(-_REACH, _REACH) / 2 + 0.25
        self._level_at = (halves[:, None] - self._grid).abs().argmin(1)
        self._value_at = self._grid[self._level_at]
        runs = len(weights), weights.shape[1] // packing.run
        self._levels, self._scales = torch.zeros(*runs, packing.run, dtype=torch.uint8), torch.zeros(2, *runs)
        if packing.steps:
            blocks, most = weights.unflatten(1, (-1, number_format.step_columns)), packing.steps[-1]
            peaks = blocks.abs().amax(2)
            self._units = torch.stack([peaks / self._grid.abs().max() * _HEADROOM, peaks]) / most
            if packing.minimums:
                low, high = blocks.unflatten(2, (-1, packing.run)).aminmax(dim=3)
                self._units = torch.stack([(high - low.clamp(max=0)).amax(2) / 3, (-low).amax(2).clamp(min=0)]) / most
            self._units = self._units.half().float()

    def _places(self, values: Tensor, scale: Tensor) -> Tensor:
        return (values * (2 / scale).nan_to_num(0, 0, 0)[..., None]).add_(_REACH).clamp_(0, 2 * _REACH - 1).int()

    def _best_scale(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Try putting the peak near either end of the grid, and fit each try's scale by least squares."""
        peak = values.gather(-1, values.abs().argmax(-1, keepdim=True))
        ends = self._grid[[0, -1], None] * (1 + torch.tensor(_TRIED) / len(self._grid))
        points = self._value_at[self._places(values[..., None, :], peak / ends.flatten())]
        along = (points @ (weights * values)[..., None])[..., 0]
        lengths = (points.square_() @ weights[..., None])[..., 0] + 1e-30
        scale = (along / lengths).gather(-1, (along.square() / lengths).argmax(-1, keepdim=True))[..., 0]
        return scale, torch.zeros_like(scale)

    def _best_range(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Like `_best_scale`, for a grid from 0 with a minimum."""
        values, weights = values[..., None, :], (weights / weights.sum(-1, keepdim=True))[..., None, :]
        shrunk, mean = torch.tensor(_SHRUNK), (weights * values).sum(-1)
        minimum = (-values.amin(-1)).clamp(min=0) * shrunk
        scale = (values.amax(-1) * shrunk + minimum) / self._grid[-1]
        for _ in range(3):
            points = self._value_at[self._places(values + minimum[..., None], scale)]
            centred = points - (middle := (weights * points).sum(-1))[..., None]
            fitted = (weights * centred * values).sum(-1) / (weights * centred.square()).sum(-1)
            scale = torch.where(fitted.isfinite(), fitted, scale)
            minimum = (scale * middle - mean).clamp(min=0)
        errors = (weights * (points * scale[..., None] - minimum[..., None] - values).square()).sum(-1)
        best = errors.argmin(-1, keepdim=True)
        return scale.gather(-1, best)[..., 0], minimum.gather(-1, best)[..., 0]

    def __call__(self, values: Tensor, rows: Tensor, runs: Tensor) -> Tensor:
        packing, (rows, runs) = self._packing, torch.broadcast_tensors(rows, runs)
        scales = torch.stack(
            (self._best_range if packing.minimums else self._best_scale)(values, self._importance[runs])
        )
        if packing.steps:
            units = self._units[:, rows, runs * packing.run // self._format.step_columns]
            stored = (scales / units).nan_to_num(0, 0, 0).round().clamp(packing.steps[0], packing.steps[-1])
            scales = stored * units
        else:
            scales = stored = scales.half().float()
        levels = self._level_at[self._places(values + scales[1, ..., None], scales[0])]
        self._levels[rows, runs], self._scales[:, rows, runs] = levels.byte(), stored
        return self._grid[levels] * scales[0, ..., None] - scales[1, ..., None]

    def matrix(self) -> Matrix:
        levels = self._levels.cpu().numpy().reshape(-1, self._format.step_columns).astype(np.int16)
        units = self._units if self._packing.steps else self._scales
        halves = units.cpu().numpy().astype("<f2").reshape(2, -1, 1).view(np.uint8)
        steps = self._scales.cpu().numpy().astype(np.int16).reshape(2, len(levels), -1)
        blocks = np.hstack([field.astype(np.uint8) for field in self._packing.fields(levels, steps, halves)])
        tiles = blocks.reshape(len(self._levels) // TILE_ROWS, TILE_ROWS, -1, blocks.shape[1]).transpose(0, 2, 1, 3)
        return Matrix(self._format, np.ascontiguousarray(tiles), bfloat16.encode(np.ones(len(self._levels))))
