"""Turn the options into a layout, and a layout into bytes on disk and in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from exporter.layout import Layout
from exporter.options import DEFAULT_BITS, Options
from exporter.planning import LossModel, RowsLoss, Shape, plan_bytes, plan_ratio
from exporter.stand_in import hollow_matrix, stand_in
from runtime_cpu.description import Bundle
from runtime_cpu.errors import require
from targets.registry import TARGETS

_ATTEMPTS = 12
_UNNOTICED = 0.05  # a predicted loss too small to advise on


@dataclass(frozen=True)
class Planner:
    shape: Shape
    options: Options
    bundle: Callable[..., Bundle]
    """Wraps a decoder with the model's name, vocabulary and settings."""

    @property
    def stock(self) -> bool:
        return TARGETS[self.options.targets[0]].stock

    @property
    def by_bytes(self) -> bool:
        return self.options.planned or self.stock

    def hollow(self, layout: Layout) -> Bundle:
        fitted = self.options.method == "auto" or self.options.bits != 16
        biased = fitted and not self.stock and not layout.unchanged(self.shape.config)
        return self.bundle(stand_in(self.shape.config, layout, hollow_matrix, biased))

    def unchanged(self) -> bool:
        """Whether the source is to be written as it is."""
        layout = self.plan()
        return layout == self.shape.factored or layout.unchanged(self.shape.config)

    def file_bytes(self, layout: Layout) -> int:
        """Of the largest output."""
        bundle = self.hollow(layout)
        return max(TARGETS[name].predict(bundle)["file_bytes"] for name in self.options.targets)

    def plan(self, losses: list[dict[str, LossModel]] | None = None, rows_loss: RowsLoss | None = None) -> Layout:
        """Without measured losses, every matrix is taken to matter equally."""
        options = self.options
        if not self.by_bytes:
            return plan_ratio(self.shape, options, losses if options.method == "auto" else None)
        smallest = plan_bytes(self.shape, options, 0, stock=self.stock)
        floor, limit = self.file_bytes(smallest), options.size_bytes
        if limit is None:
            weights = self.hollow(smallest).original_parameters * DEFAULT_BITS // 8
            limit = weights if weights > 2 * floor else weights + floor  # a tiny model's tokenizer outweighs it
        require(limit >= floor, f"--size {options.size} is too small: the least is {-(-floor // 10**4) / 100}MB")
        # The file's overhead depends on the layout, so close in on the budget, between one that fits and one too large.
        best, low, high = (floor, smallest), 0, limit
        budget = limit - floor + smallest.matrix_bytes(self.shape.config)
        for _ in range(_ATTEMPTS):
            layout = plan_bytes(self.shape, options, budget, losses, rows_loss, self.stock)
            size = self.file_bytes(layout)
            if best[0] < size <= limit:
                best = size, layout
            if size <= limit and (size >= 0.998 * limit or layout.unchanged(self.shape.config)):
                break
            low, high = (budget, high) if size <= limit else (low, budget)
            budget += int(0.999 * limit) - size
            budget = budget if low < budget < high else (low + high) // 2
        return best[1]

    def gain_from_size(self, layout: Layout, losses: list[dict[str, LossModel]], rows_loss: RowsLoss) -> float:
        """How many times lower the linear layers' predicted loss would be if the planner spent the same bytes."""
        budget = layout.matrix_bytes(self.shape.config)
        free = plan_bytes(self.shape, replace(self.options, kv_ratio=0), budget, losses, rows_loss)
        chosen, best = (
            sum(
                models[name](form)
                for models, forms in zip(losses, each.blocks, strict=True)
                for name, form in forms.items()
            )
            for each in (layout, free)
        )
        return (chosen + _UNNOTICED) / (best + _UNNOTICED)
