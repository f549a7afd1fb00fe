"""Choose ranks and factor a model as a paper's method does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from exporter.allocate.by_ratio import full_ranks
from exporter.allocate.planner import Planner
from exporter.compress.methods import Method, measure_importance
from exporter.compress.ratio_search import search_scores
from exporter.compress.truncation import Truncation
from exporter.job.cluster import Tensors
from exporter.job.workspace import Workspace
from exporter.models.layout import Layout
from exporter.stats.sensitivity import Statistics
from runtime_cpu.ir.decoder import Decoder


def factor_as_published(
    original: Decoder,
    planner: Planner,
    method: Method,
    search_trials: int,
    statistics: Callable[[], Statistics],
    windows: Tensor,
    seed: int,
    work: Workspace,
) -> tuple[Layout, Decoder]:
    """The layout, and float factors of its ranks. `statistics` are measured only if the cache is low-rank."""
    layout = planner.draft
    low_rank_cache = layout.cache != original.config.attention.full_cache
    cache_statistics = statistics() if low_rank_cache else None
    importance = None
    if method.fisher_rows or method.by_importance:
        importance = measure_importance(original, windows, work / "importance", seed)
    truncation = Truncation(original, windows, method, importance, cache_statistics)

    if importance and method.by_importance and layout.factored:
        scores = [importance(index).score for index in range(len(original.blocks))]
        if search_trials:
            search = partial(_search, truncation, planner, scores, search_trials, seed, work)
            scores = work.once("scores", search)["scores"].tolist()
        layout = planner.plan_by_scores(scores)
    return layout, truncation.to(layout, work / "factors")


def _search(
    truncation: Truncation, planner: Planner, scores: list[float], trials: int, seed: int, work: Workspace
) -> Tensors:
    original = truncation.original
    full_rank_layout = replace(planner.draft, blocks=full_ranks(original.config, planner.draft.cache))
    full_rank = truncation.to(full_rank_layout, work / "full-rank")
    best = search_scores(original, full_rank, scores, planner.plan_by_scores, truncation.windows, trials, seed)
    return {"scores": best}
