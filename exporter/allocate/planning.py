"""Choose each matrix's rank and number format: the least predicted loss within a budget."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, pairwise
from typing import Any

from exporter.job.options import DEFAULT_BITS, Options
from exporter.models.layout import Band, Form, Layout
from quant.formats import E8P, FLOAT16, FORMATS, STEP_COLUMNS, TILE_ROWS, Format
from quant.formats.ggml import BLOCK_FORMATS
from quant.formats.matrix import AnyFormat, round_up
from runtime_cpu.errors import require
from runtime_cpu.ir.config import CacheShape, Config

LossModel = Callable[[Form], float]
RowsLoss = Callable[[int, int, int], float]
"""The loss per unit of squared error in a table (0 is the embedding, 1 an untied head), from one row to another."""

_GROUP_SIZES = (2, 3, 5)
_LEADING_SHARE, _LEADING_BITS = 8, 2  # DipSVD: one component in so many gets so many more bits
_LEAST_KEPT = 0.5  # of the mean share, in the least important block
_SPECIAL_ROWS = 512  # many vocabularies end with their chat tokens


@dataclass(frozen=True)
class Shape:
    """All that planning needs to know of a model."""

    config: Config
    blocks: int
    tied: bool
    factored: Layout | None = None
    """Of a model that has been factored already, whose ranks and cache stay."""
    fused: tuple[tuple[str, ...], ...] = ()
    """Every layer, in groups that must share a format, where the target stacks them."""

    def cache(self, options: Options) -> CacheShape:
        return self.factored.cache if self.factored else cache_shape(self.config, options.cache_removed)

    def full_ranks(self, cache: CacheShape) -> dict[str, Form]:
        return {name: Form(FLOAT16, _ranks(*size)[-1]) for name, size in self.config.shapes(cache).items()}


@dataclass(frozen=True)
class _Choice:
    cost: int
    loss: float
    value: Any


def cache_shape(config: Config, removed: float) -> CacheShape:
    """Share a latent within the smallest groups that divide the KV heads, since each query reads all of it."""
    if removed == 0:
        return config.full_cache
    group = next((size for size in _GROUP_SIZES if config.kv_heads % size == 0), 1)
    width = math.floor(group * config.head_dim * (1 - removed) / TILE_ROWS + 1e-9) * TILE_ROWS
    if group * config.head_dim == TILE_ROWS:
        return config.full_cache  # as narrow as a cache gets
    most = 1 - TILE_ROWS / (group * config.head_dim)
    require(
        width > 0, f"--kv-ratio {removed} leaves no cache; the most for this model is {math.floor(100 * most) / 100}"
    )
    return CacheShape(config.kv_heads // group, width)


def format_for(bits: int, codebook: str) -> Format:
    return FLOAT16 if bits == 16 else E8P if bits == 2 and codebook == "e8p" else FORMATS[f"int{bits}"]


def proportional_losses(shape: Shape, scores: Sequence[float] = (), kept: float = 1) -> list[dict[str, LossModel]]:
    """Losses under which each block keeps a share of its parameters in proportion to its score, and `kept` in the
    mean. Without scores, as before anything is measured, every matrix keeps the same share."""

    def model(rows: int, columns: int, offset: float) -> LossModel:
        size = rows * columns
        return lambda form: size * (max(1 + offset - form.parameters(rows, columns) / size, 0) ** 2 + form.format.error)

    shares = [min(max(score * len(scores) / sum(scores), _LEAST_KEPT) * kept, 1) for score in scores]
    offsets = [share - min(shares) for share in shares] or [0] * shape.blocks
    shapes = shape.config.shapes(shape.config.full_cache)
    return [{name: model(*size, offset) for name, size in shapes.items()} for offset in offsets]


def _ranks(rows: int, columns: int) -> list[int | None]:
    return list(range(STEP_COLUMNS, max(min(rows, columns), STEP_COLUMNS) + 1, STEP_COLUMNS))


def _allocate(menus: Sequence[list[_Choice]], budget: float) -> list[Any]:
    """Start each menu at its cheapest, then keep taking the affordable step that saves the most loss per cost."""
    chosen = [min(menu, key=lambda choice: (choice.cost, choice.loss)) for menu in menus]
    budget -= sum(choice.cost for choice in chosen)

    def best_step(index: int) -> list[tuple[float, int, int]]:
        now = chosen[index]
        steps = [
            ((choice.loss - now.loss) / (choice.cost - now.cost), index, place)
            for place, choice in enumerate(menus[index])
            if 0 < choice.cost - now.cost <= budget and choice.loss < now.loss
        ]
        return [min(steps)] if steps else []

    queue = sorted(step for index in range(len(menus)) for step in best_step(index))
    while queue:
        _, index, place = heapq.heappop(queue)
        if (extra := menus[index][place].cost - chosen[index].cost) <= budget:
            budget, chosen[index] = budget - extra, menus[index][place]
        for step in best_step(index):
            heapq.heappush(queue, step)
    return [choice.value for choice in chosen]


def _into_blocks(forms: list[Form], names: Sequence[str]) -> tuple[dict[str, Form], ...]:
    return tuple(dict(zip(names, forms[at : at + len(names)], strict=True)) for at in range(0, len(forms), len(names)))


def plan_ratio(shape: Shape, options: Options, losses: list[dict[str, LossModel]] | None = None) -> Layout:
    """One format throughout, and ranks that remove the asked share of the linear layers' parameters."""
    config, bits = shape.config, options.bits or DEFAULT_BITS
    number_format, cache = format_for(bits, options.codebook), shape.cache(options)
    shapes, original = config.shapes(cache), config.shapes(config.full_cache).values()
    widest = max(rows * columns / (rows + columns) for rows, columns in original)
    require(
        options.removed == 0 or (1 - options.removed) * widest >= STEP_COLUMNS / 2,
        f"--ratio {options.removed} leaves no room for factors; "
        f"the most for this model is {math.floor(100 - 50 * STEP_COLUMNS / widest) / 100}",
    )
    budget = (1 - options.removed) * sum(rows * columns for rows, columns in original)
    if cache != config.full_cache:
        budget -= math.prod(config.expansion_shape(cache))
    menus = []
    for models in losses or proportional_losses(shape):
        for name, size in shapes.items():
            ranks = [None] if options.removed == 0 else _ranks(*size) + [None] * options.keep_whole
            forms = [Form(number_format, rank) for rank in ranks]
            menus.append([_Choice(form.parameters(*size), models[name](form), form) for form in forms])
    table = (Band(config.embedding_rows, format_for(max(bits, 4), options.codebook)),)
    forms = _allocate(menus, budget * shape.blocks)
    if shape.factored:
        forms = [Form(number_format, block[name].rank) for block in shape.factored.blocks for name in shapes]
    elif options.method == "dipsvd" and bits < 8:
        forms = [_with_leading(form, FORMATS[f"int{bits + _LEADING_BITS}"]) for form in forms]
    return Layout(_into_blocks(forms, list(shapes)), cache, table, None if shape.tied else table)


def _with_leading(form: Form, richer: Format) -> Form:
    leading = round_up((form.rank or 0) // _LEADING_SHARE, STEP_COLUMNS)
    return replace(form, leading=Form(richer, leading)) if 0 < leading < (form.rank or 0) else form


def _row_cuts(rows: int) -> list[int]:
    """Vocabularies list frequent tokens first, so the early bands are the narrow ones."""
    cuts = {round_up(rows * share // 48, TILE_ROWS) for share in (1, 3, 6, 12, 20, 32)}
    return sorted({0, *cuts, max(rows - _SPECIAL_ROWS, 0), rows})


def plan_bytes(
    shape: Shape,
    options: Options,
    budget: float,
    losses: list[dict[str, LossModel]] | None = None,
    rows_loss: RowsLoss | None = None,
    stock: bool = False,
) -> Layout:
    """A rank or none, and a format, for every matrix, within `budget` bytes of codes and scales."""
    config, cache, menus = shape.config, shape.cache(options), []
    shapes = config.shapes(cache)
    groups = shape.fused or [(name,) for name in shapes]
    spans = [(0, config.embedding_rows)] if stock else list(pairwise(_row_cuts(config.embedding_rows)))

    def formats(columns: int) -> list[AnyFormat]:
        if stock:
            return [*(entry for entry in BLOCK_FORMATS.values() if columns % entry.step_columns == 0), FLOAT16]
        return [format_for(bits, options.codebook) for bits in (2, 3, 4, 5, 6, 8, 16)]

    for index, models in enumerate(losses or proportional_losses(shape)):
        for group in groups:
            size = shapes[group[0]]
            rank = shape.factored.blocks[index][group[0]].rank if shape.factored else None
            forms = [Form(entry, rank) for entry in formats(size[1])]
            if not (stock or shape.factored):
                forms += [Form(entry, rank) for entry in formats(size[1])[:3] for rank in _ranks(*size)]
            menus.append(
                [_Choice(sum(f.bytes(*shapes[n]) for n in group), sum(models[n](f) for n in group), f) for f in forms]
            )
    linears = len(menus)
    for table in range(1 if shape.tied else 2):
        for start, stop in spans:
            loss, rows = rows_loss(table, start, stop) if rows_loss else (stop - start) * config.hidden, stop - start
            menus.append(
                [_Choice(Form(f).bytes(rows, config.hidden), loss * f.error, f) for f in formats(config.hidden)]
            )
    chosen = _allocate(menus, budget)
    tables = [
        tuple(
            Band(sum(stop - start for (start, stop), _ in run), number_format)
            for number_format, run in groupby(zip(spans, chosen[at:], strict=False), key=lambda pair: pair[1])
        )
        for at in range(linears, len(chosen), len(spans))
    ]
    forms = [form for form, group in zip(chosen[:linears], cycle(groups), strict=False) for _ in group]
    return Layout(_into_blocks(forms, list(shapes)), cache, tables[0], None if shape.tied else tables[1], stock)
