"""What the planner is told of a model's sensitivity. It needs no PyTorch, so that `bench --shape` can plan too."""

from collections.abc import Callable
from dataclasses import dataclass

from exporter.models.layout import Form, Layout

type LossModel = Callable[[Form], float]
"""The predicted loss of storing one layer in a form."""

type LayerLosses = list[dict[str, LossModel]]
"""By block and layer."""

type RowsLoss = Callable[[int, int], float]
"""The loss per unit of squared error, in an embedding's rows from a start to a stop."""


@dataclass(frozen=True)
class Losses:
    layers: LayerLosses
    rows: list[RowsLoss]
    """Of the embedding, and then of an untied head."""

    def of_layers(self, layout: Layout) -> float:
        blocks = zip(self.layers, layout.blocks, strict=True)
        return sum(losses[name](form) for losses, forms in blocks for name, form in forms.items())
