"""Stand-ins for losses that have not been measured."""

from collections.abc import Sequence

import numpy as np

from exporter.models.layout import Form
from exporter.stats.losses import BlockLosses, LayerLoss, Losses, LossModel, RowsLoss, Spectrum
from runtime_cpu.ir.config import BlockConfig, Config

_LEAST_KEPT = 0.5  # of the mean share, in the least important block
_WEAKEST, _STRONGEST = 0.15, 20.0  # a typical spectrum's energies, against the rounding loss of one dimension


def typical_losses(config: Config, tied: bool) -> Losses:
    """Every weight matters equally, and every matrix has the same typical spectrum."""
    rows: list[RowsLoss] = [lambda start, stop: (stop - start) * config.hidden] * (1 if tied else 2)
    return Losses([_typical_block(block) for block in config.blocks], rows)


def _typical_spectrum(rows: int, columns: int) -> Spectrum:
    width = min(rows, columns)
    return Spectrum(max(rows, columns) * np.geomspace(_WEAKEST, _STRONGEST, width), np.ones(width))


def _typical_block(block: BlockConfig) -> BlockLosses:
    shapes = block.shapes()
    losses = BlockLosses({})
    for name, (rows, columns) in shapes.items():
        spectrum = _typical_spectrum(rows, columns)
        strongest_first = spectrum.energies[::-1]
        rounding = (rows + columns) * np.sqrt(strongest_first / max(rows, columns)).cumsum()
        dropped = strongest_first.sum() - strongest_first.cumsum()
        losses.layers[name] = LayerLoss(dropped, rounding, np.array([rows * columns]))
        if rows < columns:
            losses.spectra[name] = spectrum
    for group in block.groups:
        rows = sum(shapes[name][0] for name in group.layers)
        columns = shapes[group.layers[0]][1]
        if rows >= columns:
            losses.spectra[group.name] = _typical_spectrum(rows, columns)
    return losses


def proportional_losses(config: Config, scores: Sequence[float] = (), kept: float = 1) -> list[BlockLosses]:
    """For the published methods' plain factors: each block keeps a share of its parameters in proportion to its score,
    and `kept` in the mean. Without scores, every matrix keeps the same share."""

    def loss_model(rows: int, columns: int, offset: float) -> LossModel:
        size = rows * columns

        def loss(form: Form) -> float:
            shortfall = max(1 + offset - form.parameters(rows, columns) / size, 0)
            return size * (shortfall**2 + form.format.error)

        return loss

    shares = [min(max(score * len(scores) / sum(scores), _LEAST_KEPT) * kept, 1) for score in scores]
    offsets = [share - min(shares) for share in shares] or [0] * len(config.blocks)
    return [
        BlockLosses({name: loss_model(*shape, offset) for name, shape in block.shapes().items()})
        for block, offset in zip(config.blocks, offsets, strict=True)
    ]
