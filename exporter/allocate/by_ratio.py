"""Plan one format throughout, and ranks that remove a given share of the linear layers' parameters."""

import math
from dataclasses import replace

from exporter.allocate.knapsack import allocate
from exporter.allocate.menus import Forms, Offer, codebook_formats, format_for, plain_ranks
from exporter.allocate.shape import ModelShape
from exporter.job.options import Budget
from exporter.models.layout import Band, Form, Layout, group_parameters
from exporter.stats.losses import BlockLosses
from quant.formats import FLOAT16, STEP_COLUMNS, Format
from quant.formats.matrix import round_up
from runtime_cpu.errors import require
from runtime_cpu.ir.config import CacheShape, Config

# DipSVD: one component in so many gets so many more bits.
_LEADING_SHARE = 8
_LEADING_BITS = 2
_LEAST_EMBEDDING_BITS = 4


def plan_by_ratio(shape: ModelShape, budget: Budget, losses: list[BlockLosses]) -> Layout:
    assert budget.bits is not None and budget.ratio is not None
    config = shape.config
    cache = shape.cache(budget)
    number_format = format_for(budget.bits, budget.codebook)
    if shape.factored:
        blocks = tuple(
            {name: replace(form, format=number_format) for name, form in forms.items()}
            for forms in shape.factored.blocks
        )
    else:
        offer = Offer([number_format], budget.keep_whole or not budget.ratio, budget.ratio > 0, group_parameters)
        blocks = _choose_ranks(config, cache, offer, budget.ratio, losses)
    if budget.richer_leading and budget.bits < 8:
        richer = next(entry for entry in codebook_formats(budget.codebook) if entry.bits >= budget.bits + _LEADING_BITS)
        blocks = tuple({name: _with_leading(form, richer) for name, form in forms.items()} for forms in blocks)
    embedding = (Band(config.embedding_rows, format_for(max(budget.bits, _LEAST_EMBEDDING_BITS), budget.codebook)),)
    return Layout(blocks, cache, embedding, None if shape.tied else embedding)


def full_ranks(config: Config, cache: CacheShape) -> tuple[Forms, ...]:
    """Plain float factors that lose nothing."""
    return tuple(
        {name: Form(FLOAT16, plain_ranks(*shape)[-1]) for name, shape in block.shapes(cache).items()}
        for block in config.blocks
    )


def _choose_ranks(
    config: Config, cache: CacheShape, offer: Offer, ratio: float, losses: list[BlockLosses]
) -> tuple[Forms, ...]:
    _check_room(config, ratio)
    parameters = (1 - ratio) * config.linear_parameters
    menus = []
    owners = []
    for index, block in enumerate(config.blocks):
        if cache != block.mixer.full_cache:
            parameters -= math.prod(block.mixer.expansion_shape(cache))
        for group in block.groups:
            own = offer.menus(group, block.shapes(cache), losses[index])
            menus += own
            owners += [index] * len(own)
    blocks: tuple[Forms, ...] = tuple({} for _ in config.blocks)
    for index, choice in zip(owners, allocate(menus, parameters), strict=True):
        blocks[index].update(choice.value)
    return blocks


def _check_room(config: Config, ratio: float) -> None:
    shapes = (shape for block in config.blocks for shape in block.shapes().values())
    break_even_rank = max(rows * columns / (rows + columns) for rows, columns in shapes)
    most = math.floor(100 - 50 * STEP_COLUMNS / break_even_rank) / 100
    require(
        ratio == 0 or (1 - ratio) * break_even_rank >= STEP_COLUMNS / 2,
        f"--ratio {ratio} leaves no room for factors; the most for this model is {most}",
    )


def _with_leading(form: Form, richer: Format) -> Form:
    rank = form.rank or 0
    leading = round_up(rank // _LEADING_SHARE, STEP_COLUMNS)
    return replace(form, leading=Form(richer, leading)) if 0 < leading < rank else form
