"""Turn the options into a layout, and a layout into bytes on disk and in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from exporter.allocate.placeholder import empty_matrix, placeholder_decoder
from exporter.allocate.planning import LossModel, RowsLoss, Shape, plan_bytes, plan_ratio
from exporter.job.options import DEFAULT_BITS, Options
from exporter.models.layout import Layout
from quant.formats.ggml import BLOCK_FORMATS
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Bundle
from targets.registry import get_target

_ATTEMPTS = 12
_STOCK_BITS = {bits: BLOCK_FORMATS[name].bits for bits, name in {2: "Q2_K", 3: "Q3_K", 4: "IQ4_NL", 8: "Q8_0"}.items()}
_UNNOTICED = 0.05  # a predicted loss too small to advise on


def weights_of(name: str) -> str:
    capabilities = get_target(name).capabilities
    return "floats" if not capabilities.quantizes else "packed" if capabilities.factors else "stock"


def _megabytes(count: int) -> str:
    return f"{-(-count // 10**4) / 100}MB"


@dataclass(frozen=True)
class Planner:
    shape: Shape
    options: Options
    bundle: Callable[..., Bundle]
    """Wraps a decoder with the model's name, vocabulary and settings."""

    @property
    def weights(self) -> str:
        return weights_of(self.options.targets[0])

    @property
    def stock(self) -> bool:
        return self.weights == "stock"

    @property
    def by_bytes(self) -> bool:
        return self.options.planned or self.stock

    def hollow(self, layout: Layout) -> Bundle:
        fitted = self.options.method == "auto" or self.options.bits != 16
        biased = fitted and not self.stock and not layout.unchanged(self.shape.config)
        return self.bundle(placeholder_decoder(self.shape.config, layout, empty_matrix, biased))

    @cached_property
    def draft(self) -> Layout:
        """The plan before anything is measured."""
        return self.plan()

    @property
    def unchanged(self) -> bool:
        """Whether the source is to be written as it is."""
        return self.draft == self.shape.factored or self.draft.unchanged(self.shape.config)

    def file_bytes(self, layout: Layout) -> int:
        """Of the largest output."""
        bundle = self.hollow(layout)
        return max(get_target(name).predict(bundle)["file_bytes"] for name in self.options.targets)

    def plan(self, losses: list[dict[str, LossModel]] | None = None, rows_loss: RowsLoss | None = None) -> Layout:
        """Without measured losses, every matrix is taken to matter equally."""
        options = self.options
        if not self.by_bytes:
            return plan_ratio(self.shape, options, losses if options.method == "auto" else None)
        smallest = plan_bytes(self.shape, options, 0, stock=self.stock)
        floor, limit = self.file_bytes(smallest), options.size_bytes
        if self.stock and limit is None:
            return self._stock_at_bits(smallest, floor, losses, rows_loss)
        if limit is None:
            weights = self.hollow(smallest).original_parameters * DEFAULT_BITS // 8
            limit = weights if weights > 2 * floor else weights + floor  # a tiny model's tokenizer outweighs it
        require(limit >= floor, f"--size {options.size} is too small: the least is {_megabytes(floor)}")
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

    def _stock_at_bits(
        self, smallest: Layout, floor: int, losses: list[dict[str, LossModel]] | None, rows_loss: RowsLoss | None
    ) -> Layout:
        """The bytes of llama.cpp's usual type for those bits, with the tables at 4 bits or more."""
        bits, config = self.options.bits or DEFAULT_BITS, self.shape.config
        if bits == 16:
            return smallest.in_floats()
        shapes = config.shapes(config.full_cache)
        linears = self.shape.blocks * sum(map(math.prod, shapes.values())) * _STOCK_BITS[bits] / 8
        least = sum(form.bytes(*shapes[name]) for forms in smallest.blocks for name, form in forms.items())
        require(
            least <= linears,
            f"llama.cpp's {bits}-bit types need rows that are multiples of 256, and this model has {config.hidden} and "
            f"{config.intermediate}: the least that it can reach is --size {_megabytes(floor)}",
        )
        tables = config.embedding_rows * config.hidden * (2 - self.shape.tied) * _STOCK_BITS[max(bits, 4)] / 8
        return plan_bytes(self.shape, self.options, linears + tables, losses, rows_loss, stock=True)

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
