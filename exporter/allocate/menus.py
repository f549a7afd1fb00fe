"""The ranks and formats that the planner chooses from, and stand-ins for losses that have not been measured."""

from collections.abc import Sequence

from exporter.models.layout import Form
from exporter.stats.losses import LayerLosses, LossModel
from quant.formats import E8P, FLOAT16, FORMATS, STEP_COLUMNS, Format
from runtime_cpu.ir.config import Config

_LEAST_KEPT = 0.5  # of the mean share, in the least important block


def format_for(bits: int, codebook: str) -> Format:
    if bits == 16:
        return FLOAT16
    return E8P if bits == 2 and codebook == "e8p" else FORMATS[f"int{bits}"]


def ranks(rows: int, columns: int) -> range:
    """Those that the kernels take."""
    return range(STEP_COLUMNS, max(min(rows, columns), STEP_COLUMNS) + 1, STEP_COLUMNS)


def proportional_losses(config: Config, scores: Sequence[float] = (), kept: float = 1) -> LayerLosses:
    """Losses under which each block keeps a share of its parameters in proportion to its score, and `kept` in the
    mean. Without scores, as before anything is measured, every matrix keeps the same share."""

    def loss_model(rows: int, columns: int, offset: float) -> LossModel:
        size = rows * columns

        def loss(form: Form) -> float:
            shortfall = max(1 + offset - form.parameters(rows, columns) / size, 0)
            return size * (shortfall**2 + form.format.error)

        return loss

    shares = [min(max(score * len(scores) / sum(scores), _LEAST_KEPT) * kept, 1) for score in scores]
    offsets = [share - min(shares) for share in shares] or [0] * len(config.blocks)
    return [
        {name: loss_model(*shape, offset) for name, shape in block.shapes().items()}
        for block, offset in zip(config.blocks, offsets, strict=True)
    ]
