"""Round to llama.cpp's block formats. Each run's scale is searched for the values that error feedback has left."""

import numpy as np
import torch
from torch import Tensor

from quant.formats import TILE_ROWS, bfloat16
from quant.formats.ggml import BlockFormat
from quant.formats.ggml_packing import PACKINGS
from quant.formats.matrix import Matrix
from quant.solvers.hessian import Blocking
from quant.solvers.rounder import Problem, Rounder

_OVERSHOOTS = (-1.4, -0.9, -0.45, 0.0, 0.45, 0.9, 1.5, 2.2)  # of a run's peak past the grid's end, in half steps
_SHRINKS = (0.6, 0.75, 0.9, 1.0)  # of a run's range
_HEADROOM = 1.1  # for fed-back error
_BINS = 512  # half a unit wide, so that no bin holds a midpoint between two integers of a grid


class BlockRounder(Rounder[BlockFormat]):
    """Scales and minimums go in pairs along a first axis, with zeros for a format that has no minimums."""

    def __init__(self, number_format: BlockFormat, problem: Problem) -> None:
        super().__init__(number_format, problem)
        self._packing = packing = PACKINGS[number_format.name]
        self._grid = torch.tensor(packing.grid, dtype=torch.float32)
        self._importance = problem.column_importance.view(-1, packing.run)
        self._row_units = self.scales.clamp(min=1e-30)[problem.row_order, None]
        bin_centres = torch.arange(-_BINS // 2, _BINS // 2) / 2 + 0.25
        self._bin_levels = (bin_centres[:, None] - self._grid).abs().argmin(1)
        self._bin_values = self._grid[self._bin_levels]
        rows, columns = problem.weights.shape
        self._levels = torch.zeros(rows, columns // packing.run, packing.run, dtype=torch.uint8)
        self._run_scales = torch.zeros(2, rows, columns // packing.run)
        if packing.steps:
            self._block_scales = self._choose_block_scales(packing.steps[-1])

    @staticmethod
    def blocking(number_format: BlockFormat) -> Blocking:
        return Blocking(PACKINGS[number_format.name].run)

    def choose_scales(self) -> Tensor:
        return self.problem.spread

    def _choose_block_scales(self, largest_step: int) -> Tensor:
        """The float16 numbers [2, rows, blocks] of which the runs' scales and minimums are multiples."""
        blocks = self.problem.weights.unflatten(1, (-1, self.format.step_columns))
        if self._packing.minimums:
            low, high = blocks.unflatten(2, (-1, self._packing.run)).aminmax(dim=3)
            scale = (high - low.clamp(max=0)).amax(2) / self._grid[-1]
            minimum = (-low).amax(2).clamp(min=0)
        else:
            scale = blocks.abs().amax(2) / self._grid.abs().max() * _HEADROOM
            minimum = torch.zeros_like(scale)
        return (torch.stack([scale, minimum]) / largest_step).half().float()

    def _bins(self, values: Tensor, scale: Tensor) -> Tensor:
        half_steps = values * (2 / scale).nan_to_num(0, 0, 0)[..., None]
        return half_steps.add_(_BINS // 2).clamp_(0, _BINS - 1).int()

    def _fit_scale(self, values: Tensor, importance: Tensor) -> Tensor:
        """Try putting the peak near either end of the grid, and fit each try's scale by least squares."""
        peak = values.gather(-1, values.abs().argmax(-1, keepdim=True))
        peak_places = self._grid[[0, -1], None] * (1 + torch.tensor(_OVERSHOOTS) / len(self._grid))
        points = self._bin_values[self._bins(values[..., None, :], peak / peak_places.flatten())]
        products = (points @ (importance * values)[..., None])[..., 0]
        squares = (points.square_() @ importance[..., None])[..., 0] + 1e-30
        best = (products.square() / squares).argmax(-1, keepdim=True)
        scale = (products / squares).gather(-1, best)[..., 0]
        return torch.stack([scale, torch.zeros_like(scale)])

    def _fit_scale_and_minimum(self, values: Tensor, importance: Tensor) -> Tensor:
        """From a few shrunken ranges, alternate between rounding and a least-squares line."""
        values = values[..., None, :]
        shares = (importance / importance.sum(-1, keepdim=True))[..., None, :]
        shrinks = torch.tensor(_SHRINKS)
        mean = (shares * values).sum(-1)
        minimum = (-values.amin(-1)).clamp(min=0) * shrinks
        scale = (values.amax(-1) * shrinks + minimum) / self._grid[-1]
        for _ in range(3):
            points = self._bin_values[self._bins(values + minimum[..., None], scale)]
            mean_point = (shares * points).sum(-1)
            centred = points - mean_point[..., None]
            slope = (shares * centred * values).sum(-1) / (shares * centred.square()).sum(-1)
            scale = torch.where(slope.isfinite(), slope, scale)
            minimum = (scale * mean_point - mean).clamp(min=0)
        errors = (shares * (points * scale[..., None] - minimum[..., None] - values).square()).sum(-1)
        best = errors.argmin(-1, keepdim=True)
        return torch.stack([scale.gather(-1, best)[..., 0], minimum.gather(-1, best)[..., 0]])

    def round(self, values: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
        packing = self._packing
        units = self._row_units[rows]
        weights = values * units
        rows, runs = torch.broadcast_tensors(self.problem.row_order[rows], blocks)
        fit = self._fit_scale_and_minimum if packing.minimums else self._fit_scale
        fitted = fit(weights, self._importance[runs])
        if packing.steps:
            block_scales = self._block_scales[:, rows, runs * packing.run // self.format.step_columns]
            stored = (fitted / block_scales).nan_to_num(0, 0, 0).round().clamp(packing.steps[0], packing.steps[-1])
            scale, minimum = stored * block_scales
        else:
            stored = fitted.half().float()
            scale, minimum = stored
        levels = self._bin_levels[self._bins(weights + minimum[..., None], scale)]
        self._levels[rows, runs] = levels.byte()
        self._run_scales[:, rows, runs] = stored
        return (self._grid[levels] * scale[..., None] - minimum[..., None]) / units

    def matrix(self, values: Tensor) -> Matrix:
        rows = len(self._levels)
        levels = self._levels.cpu().numpy().reshape(-1, self.format.step_columns).astype(np.int16)
        block_scales = self._block_scales if self._packing.steps else self._run_scales
        halves = block_scales.cpu().numpy().astype("<f2").reshape(2, -1, 1).view(np.uint8)
        steps = self._run_scales.cpu().numpy().astype(np.int16).reshape(2, len(levels), -1)
        blocks = np.hstack([field.astype(np.uint8) for field in self._packing.fields(levels, steps, halves)])
        tiles = blocks.reshape(rows // TILE_ROWS, TILE_ROWS, -1, blocks.shape[1]).transpose(0, 2, 1, 3)
        return Matrix(self.format, np.ascontiguousarray(tiles), bfloat16.encode(np.ones(rows)))
