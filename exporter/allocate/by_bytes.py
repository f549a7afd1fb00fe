"""Plan a rank or none, and a format, for every matrix: the least predicted loss within a number of bytes."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

from exporter.allocate.knapsack import Choice, allocate
from exporter.allocate.menus import format_for, ranks
from exporter.allocate.shape import ModelShape
from exporter.job.options import Budget
from exporter.models.layout import Band, Form, Layout
from exporter.stats.losses import LayerLosses, RowsLoss
from quant.formats import TILE_ROWS
from quant.formats.matrix import AnyFormat, round_up
from targets.target import Capabilities

_BITS = (2, 3, 4, 5, 6, 8, 16)
_FACTORED_FORMATS = 3  # the coarsest so many; with more bits, a whole matrix in fewer is always better
_SPECIAL_ROWS = 512  # many vocabularies end with their chat tokens


class BytePlanner:
    """Builds every menu once, and then plans for any number of bytes of codes and scales."""

    def __init__(
        self,
        shape: ModelShape,
        budget: Budget,
        capabilities: Capabilities,
        layer_losses: LayerLosses,
        row_losses: list[RowsLoss],
    ) -> None:
        self._shape = shape
        self._budget = budget
        self._capabilities = capabilities
        self._cache = shape.cache(budget)
        rows = shape.config.embedding_rows
        self._spans = list(pairwise(_band_edges(rows))) if capabilities.bands else [(0, rows)]
        self._menus: list[list[Choice[Any]]] = []
        for index, losses in enumerate(layer_losses):
            self._menus += [self._layer_menu(index, names, losses) for names in self._stacks(index)]
        for loss in row_losses:
            self._menus += [self._band_menu(stop - start, loss(start, stop)) for start, stop in self._spans]

    def plan(self, matrix_bytes: float) -> Layout:
        chosen = iter(allocate(self._menus, matrix_bytes))
        blocks = []
        for index in range(len(self._shape.config.blocks)):
            forms: dict[str, Form] = {}
            for names in self._stacks(index):
                forms |= dict.fromkeys(names, next(chosen))
            blocks.append(forms)
        embedding = self._bands(chosen)
        head = None if self._shape.tied else self._bands(chosen)
        return Layout(tuple(blocks), self._cache, embedding, head)

    def _stacks(self, index: int) -> tuple[tuple[str, ...], ...]:
        """A block's layers, in groups that share a form."""
        return self._shape.stacked_layers or tuple((name,) for name in self._shape.config.blocks[index].shapes())

    def _formats(self, columns: int) -> list[AnyFormat]:
        own = [format_for(bits, self._budget.codebook) for bits in _BITS]
        if all(entry in self._capabilities.formats for entry in own):
            return [*own]
        return [entry for entry in self._capabilities.formats if columns % entry.step_columns == 0]

    def _layer_menu(self, index: int, names: tuple[str, ...], losses: dict[str, Any]) -> list[Choice[Form]]:
        shapes = self._shape.config.blocks[index].shapes(self._cache)
        rows, columns = shapes[names[0]]
        formats = self._formats(columns)
        factored = self._shape.factored
        fixed_rank = factored.blocks[index][names[0]].rank if factored else None
        forms = [Form(entry, fixed_rank) for entry in formats]
        if self._capabilities.factors and not factored:
            forms += [Form(entry, rank) for entry in formats[:_FACTORED_FORMATS] for rank in ranks(rows, columns)]
        return [
            Choice(sum(form.bytes(*shapes[name]) for name in names), sum(losses[name](form) for name in names), form)
            for form in forms
        ]

    def _band_menu(self, rows: int, loss: float) -> list[Choice[AnyFormat]]:
        hidden = self._shape.config.hidden
        return [Choice(rows * entry.row_bytes(hidden), loss * entry.error, entry) for entry in self._formats(hidden)]

    def _bands(self, chosen: Iterator[AnyFormat]) -> tuple[Band, ...]:
        """Neighbours in the same format are merged."""
        spans = [Band(stop - start, next(chosen)) for start, stop in self._spans]
        runs = groupby(spans, key=lambda band: band.format)
        return tuple(Band(sum(band.rows for band in run), number_format) for number_format, run in runs)


def _band_edges(rows: int) -> list[int]:
    """Vocabularies list frequent tokens first, so the early bands are the narrow ones."""
    edges = {round_up(rows * share // 48, TILE_ROWS) for share in (1, 3, 6, 12, 20, 32)}
    return sorted({0, *edges, max(rows - _SPECIAL_ROWS, 0), rows})
