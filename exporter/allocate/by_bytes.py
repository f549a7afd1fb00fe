"""Plan a form for every layer and a format for every band of the embedding: the least predicted loss for the bytes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from exporter.allocate.knapsack import Choice, allocate, undominated
from exporter.allocate.menus import Forms, Offer, codebook_formats
from exporter.allocate.shape import ModelShape
from exporter.job.options import Budget
from exporter.models.layout import Band, Form, Layout, group_bytes
from exporter.stats.losses import BlockLosses, Losses, rounding_error
from quant.formats import FLOAT16, TILE_ROWS
from quant.formats.matrix import AnyFormat, round_up
from runtime_cpu.errors import require
from targets.target import Capabilities

_SPECIAL_ROWS = 512  # many vocabularies end with their chat tokens


class BytePlanner:
    """Builds every menu once, and then plans for any number of bytes of codes and scales."""

    def __init__(self, shape: ModelShape, budget: Budget, capabilities: Capabilities, losses: Losses) -> None:
        self._shape = shape
        self._cache = shape.cache(budget)
        formats: list[AnyFormat] = [*codebook_formats(budget.codebook)]
        if not set(formats) <= set(capabilities.formats):
            formats = [*capabilities.formats]
        self._offer = Offer(formats, budget.keep_whole or not capabilities.factors, capabilities.factors, group_bytes)

        self._menus: list[list[Choice[Any]]] = []
        self._menu_counts = []
        for index, block_losses in enumerate(losses.blocks):
            menus = self._block_menus(index, block_losses)
            self._menus += map(undominated, menus)
            self._menu_counts.append(len(menus))
        rows = shape.config.embedding_rows
        self._spans = list(pairwise(_band_edges(rows))) if capabilities.bands else [(0, rows)]
        for loss in losses.rows:
            self._menus += [self._band_menu(stop - start, loss(start, stop)) for start, stop in self._spans]

    def plan(self, matrix_bytes: float) -> Layout:
        chosen = (choice.value for choice in allocate(self._menus, matrix_bytes))
        blocks = []
        for count in self._menu_counts:
            forms: Forms = {}
            for _ in range(count):
                forms |= next(chosen)
            blocks.append(forms)
        embedding = self._bands(chosen)
        head = None if self._shape.tied else self._bands(chosen)
        return Layout(tuple(blocks), self._cache, embedding, head)

    def _block_menus(self, index: int, losses: BlockLosses) -> list[list[Choice[Forms]]]:
        block = self._shape.config.blocks[index]
        shapes = block.shapes(self._cache)
        if self._shape.factored:
            forms = self._shape.factored.blocks[index]
            groups = ({name: forms[name] for name in group.layers} for group in block.groups)
            return [self._offer.formats_menu(fixed, shapes, losses) for fixed in groups]
        if self._shape.stacked_layers:
            return [self._offer.whole_menu(names, shapes, losses) for names in self._shape.stacked_layers]
        return [menu for group in block.groups for menu in self._offer.menus(group, shapes, losses)]

    def _band_menu(self, rows: int, loss: float) -> list[Choice[AnyFormat]]:
        hidden = self._shape.config.hidden
        formats = (entry for entry in self._offer.formats if hidden % entry.step_columns == 0)
        return [Choice(rows * entry.row_bytes(hidden), loss * rounding_error(entry), entry) for entry in formats]

    def _bands(self, chosen: Iterator[AnyFormat]) -> tuple[Band, ...]:
        """Neighbours in the same format are merged."""
        spans = [Band(stop - start, next(chosen)) for start, stop in self._spans]
        runs = groupby(spans, key=lambda band: band.format)
        return tuple(Band(sum(band.rows for band in run), number_format) for number_format, run in runs)


def plan_within_bits(planner: BytePlanner, shape: ModelShape, budget: Budget) -> Layout:
    """`budget.bits` for each of the original's weights pay for every matrix: codes, scales and permutations."""
    assert budget.bits is not None
    smallest = planner.plan(0)
    expansion_bytes = smallest.expansion_bytes(shape.config)
    least = 8 * (smallest.matrix_bytes(shape.config) + expansion_bytes) / shape.parameters
    require(
        least <= budget.bits,
        f"--bits {budget.bits:g} is too few for this model: the least is {math.ceil(100 * least) / 100}",
    )
    if budget.bits == FLOAT16.bits:  # room for the rows' scales too, so that whole matrices can stay as they are
        whole = tuple(dict.fromkeys(forms, Form(FLOAT16)) for forms in smallest.blocks)
        factored_bytes = smallest.in_floats().matrix_bytes(shape.config)  # a factored source's ranks may cost more
        whole_bytes = replace(smallest.in_floats(), blocks=whole).matrix_bytes(shape.config)
        return planner.plan(max(factored_bytes, whole_bytes))
    return planner.plan(budget.bits * shape.parameters / 8 - expansion_bytes)


def _band_edges(rows: int) -> list[int]:
    """Vocabularies list frequent tokens first, so the early bands are the narrow ones."""
    edges = {round_up(rows * share // 48, TILE_ROWS) for share in (1, 3, 6, 12, 20, 32)}
    return sorted({0, *edges, max(rows - _SPECIAL_ROWS, 0), rows})
