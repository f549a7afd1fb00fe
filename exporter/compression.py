"""The stages that turn the original into the compressed decoder."""

from dataclasses import replace
from functools import cache, cached_property

from torch import Tensor

from exporter.allocate.planning import plan_ratio, proportional_losses
from exporter.allocate.sizing import Planner
from exporter.compress.embedding import predict_tables
from exporter.compress.fitting import fit
from exporter.compress.methods import METHODS, block_score, importance
from exporter.compress.ratio_search import search_scores
from exporter.compress.truncation import truncate
from exporter.job import cluster
from exporter.job.options import EFFORTS
from exporter.job.workspace import Workspace
from exporter.models.layout import Layout
from exporter.recover.lora import recover
from exporter.recover.training import Recording, Teacher, tune
from exporter.stats.backward import backward_pass
from exporter.stats.sensitivity import Sensitivity, measure
from runtime_cpu.ir.decoder import Decoder

_WORTH_ADVISING = 1.5


class Compression:
    """What the exports of one original have in common, each part computed when it is first needed."""

    def __init__(self, original: Decoder, planner: Planner, calibration: Tensor, training: Tensor, work: Workspace):
        self._original, self._options, self._training, self._work = original, planner.options, training, work
        self._effort = EFFORTS[planner.options.effort]
        self._windows = cluster.mine(calibration[: max(self._effort.fitting_windows, cluster.world())])
        self.advice: str | None = None
        """Set if `--size` would clearly do better with the same bytes."""

    @cached_property
    def _found(self) -> Sensitivity:
        options = self._options
        return measure(self._original, self._windows, self._work / "original", options.seed, options.method == "auto")

    @cached_property
    def _recording(self) -> Recording:
        return Recording(self._original, self._training, self._effort.steps, self._work / "teacher")

    def run(self, planner: Planner, name: str) -> Decoder:
        """The planner's options may differ from the first one's in all but effort and seed."""
        options, steps, work = planner.options, self._effort.steps, self._work / name
        model, recovering = self._original, steps > 0 and planner.shape.factored is None
        teacher = cache(lambda: Teacher(self._recording, options.seed))
        if options.method == "auto":
            layout, found = self._plan(planner), self._found
            if not layout.quantized:
                model = fit(model, layout, self._windows, found, work / "factors", options.seed)
            recovering &= not layout.quantized
        else:
            layout, model = self._truncate(planner, work)
        if recovering and layout.factored:
            steps = steps // 2 if layout.quantized else steps
            model = recover(model, teacher(), steps, options.recovery_order, work / "recovery")
            if not layout.quantized:
                return model
        if layout.quantized:
            if options.method != "auto":
                found = measure(model, self._windows, work / "factored", options.seed, predict=False)
            model = fit(model, layout, self._windows, found, work / "codes", options.seed)
        return tune(model, teacher(), steps, layout.stock, work / "tuning") if steps else model

    def _plan(self, planner: Planner) -> Layout:
        losses, rows_loss = self._found.losses(), predict_tables(self._original, self._found.table, planner.stock)
        layout = planner.plan(losses, rows_loss)
        could_take_size = planner.weights == "packed" and not planner.by_bytes
        if could_take_size and planner.gain_from_size(layout, losses, rows_loss) > _WORTH_ADVISING:
            size = planner.file_bytes(layout) / 1e6
            self.advice = f"--size {size:.3g}MB, in place of --bits and --ratio, should give a clearly better model"
        return layout

    def _truncate(self, planner: Planner, work: Workspace) -> tuple[Layout, Decoder]:
        original, options, shape, layout = self._original, planner.options, planner.shape, planner.draft
        method, importances = METHODS[options.method], self._work / "importance"
        found = None if layout.cache == original.config.full_cache else self._found
        if method.fisher_rows or method.by_importance:
            backward_pass(original, self._windows, importances, options.seed, importance)

        def factored(layout: Layout, name: str) -> Decoder:
            return truncate(original, layout, self._windows, method, work / name, importances, found)

        def plan(scores: list[float]) -> Layout:
            return plan_ratio(shape, options, proportional_losses(shape, scores, 1 - options.removed))

        def search() -> dict[str, Tensor]:
            whole = factored(replace(layout, blocks=(shape.full_ranks(layout.cache),) * shape.blocks), "full-rank")
            trials = options.search_trials
            return {"scores": search_scores(original, whole, scores, plan, self._windows, trials, options.seed)}

        if method.by_importance and layout.factored:
            scores = [block_score(importances.load(index)) for index in range(shape.blocks)]
            layout = plan(work.once("scores", search)["scores"].tolist() if options.search_trials else scores)
        return layout, factored(layout, "factors")
