"""Turn a budget into a layout, for targets that can hold the same weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from exporter.allocate.by_bytes import BytePlanner, plan_within_bits
from exporter.allocate.by_ratio import plan_by_ratio
from exporter.allocate.placeholder import empty_matrix, placeholder_decoder
from exporter.allocate.shape import ModelShape
from exporter.allocate.unmeasured import proportional_losses, typical_losses
from exporter.job.options import DEFAULT_BITS, Budget
from exporter.models.layout import Layout
from exporter.stats.losses import Losses
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.decoder import Decoder
from targets.target import Capabilities, Target

_ATTEMPTS = 12


def _megabytes(count: int) -> str:
    return f"{-(-count // 10**4) / 100}MB"


@dataclass(frozen=True)
class Planner:
    shape: ModelShape
    budget: Budget
    targets: dict[str, Target]
    bundle: Callable[[Decoder], Bundle]
    """Wraps a decoder with the model's name, vocabulary and settings."""

    @property
    def capabilities(self) -> Capabilities:
        return next(iter(self.targets.values())).capabilities

    @cached_property
    def draft(self) -> Layout:
        """The plan before anything is measured, when every matrix is taken to matter equally."""
        losses = typical_losses(self.shape.config, self.shape.tied)
        if not self.budget.compact_factors:
            losses = replace(losses, blocks=proportional_losses(self.shape.config))
        return self.plan(losses)

    @property
    def unchanged(self) -> bool:
        """Whether the source is to be written as it is."""
        return self.draft == self.shape.factored or self.draft.unchanged(self.shape.config)

    def placeholder(self, layout: Layout) -> Bundle:
        """What the export will hold, with arrays that have shapes and no contents."""
        fitted = self.budget.fits_biases and self.capabilities.new_biases and not layout.unchanged(self.shape.config)
        biased_layers = None if fitted else self.shape.biased_layers
        return self.bundle(placeholder_decoder(self.shape.config, layout, empty_matrix, biased_layers))

    def file_bytes(self, layout: Layout) -> int:
        """Of the largest output."""
        bundle = self.placeholder(layout)
        return max(target.predict(bundle)["file_bytes"] for target in self.targets.values())

    def plan(self, losses: Losses) -> Layout:
        budget = self.budget
        if budget.ratio is not None and self.capabilities.factors:
            return plan_by_ratio(self.shape, budget, losses.blocks)
        planner = BytePlanner(self.shape, budget, self.capabilities, losses)
        if budget.bits is None:
            return self._plan_file_size(planner)
        if self.capabilities.factors:
            return plan_within_bits(planner, self.shape, budget)
        return self._plan_block_formats(planner, budget.bits)

    def plan_by_scores(self, scores: list[float]) -> Layout:
        """Each block keeps a share of its parameters in proportion to its score."""
        kept = 1 - (self.budget.ratio or 0)
        return plan_by_ratio(self.shape, self.budget, proportional_losses(self.shape.config, scores, kept))

    def _plan_file_size(self, planner: BytePlanner) -> Layout:
        config = self.shape.config
        best = planner.plan(0)
        best_size = least = self.file_bytes(best)
        limit = self.budget.file_bytes
        if limit is None:
            weights = self.placeholder(best).original_parameters * DEFAULT_BITS // 8
            limit = weights if weights > 2 * least else weights + least  # a tiny model's tokenizer outweighs it
        require(limit >= least, f"--size {limit:,} bytes is too small: the least is {_megabytes(least)}")

        # The file's overhead depends on the layout, so close in on the budget, between one that fits and one too large.
        fits = 0
        too_large = limit
        matrix_bytes = limit - least + best.matrix_bytes(config)
        for _ in range(_ATTEMPTS):
            layout = planner.plan(matrix_bytes)
            size = self.file_bytes(layout)
            if size > limit:
                too_large = matrix_bytes
            else:
                fits = matrix_bytes
                if size > best_size:
                    best, best_size = layout, size
                if size >= 0.998 * limit or layout.unchanged(config):
                    break
            matrix_bytes += int(0.999 * limit) - size
            if not fits < matrix_bytes < too_large:
                matrix_bytes = (fits + too_large) // 2
        return best

    def _plan_block_formats(self, planner: BytePlanner, bits: float) -> Layout:
        """For a target with no factors: the bytes of its usual format for those bits, whose blocks' scales come on
        top, with the embedding at 4 bits or more."""
        config = self.shape.config
        smallest = planner.plan(0)
        if bits == 16:
            return smallest.in_floats()

        def bytes_per_weight(nominal: float) -> float:
            alike = (entry.bits for entry in self.capabilities.formats if int(entry.bits) == nominal)
            return max(alike, default=nominal) / 8

        layer_bytes = config.linear_parameters * bytes_per_weight(bits)
        if smallest.layer_bytes(config) > layer_bytes:
            widths = sorted({columns for _, columns in config.blocks[0].shapes().values()})
            raise InputError(
                f"--target {', '.join(self.targets)} cannot hold rows of {' and '.join(map(str, widths))} weights in "
                f"{bits:g} bits, and its smallest formats need multiples of 256: the least that it can reach is "
                f"--size {_megabytes(self.file_bytes(smallest))}"
            )
        embedding_weights = config.embedding_rows * config.hidden * (1 if self.shape.tied else 2)
        return planner.plan(layer_bytes + embedding_weights * bytes_per_weight(max(bits, 4)))

    def advice(self, layout: Layout) -> str | None:
        """Set where `--ratio` takes choices from the planner that `--bits` alone would leave to it."""
        if not self.budget.ratio or self.shape.factored or not (self.capabilities.quantizes and layout.quantized):
            return None
        bits = 8 * layout.matrix_bytes(self.shape.config) / self.shape.parameters
        return f"--bits {max(bits, 1):.2g} without --ratio lets the planner spend the same bytes, for a better model"
