"""An export from start to end: check, read, calibrate, measure, plan, factor, recover, quantize, tune, deliver."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from exporter.allocate.planner import Planner
from exporter.compress.fitting import fit
from exporter.compress.methods import METHODS
from exporter.compress.published import factor_as_published
from exporter.data.calibration import Corpus, read_corpus, split
from exporter.data.self_written import write_windows
from exporter.evaluate.delivery import deliver, summarize
from exporter.evaluate.verification import Scorer
from exporter.job import cluster, memory
from exporter.job.devices import choose_device, here, working_on
from exporter.job.options import EFFORTS, Options, Recipe
from exporter.job.outputs import output_paths
from exporter.job.workspace import Workspace, workspace
from exporter.models.source import Source, open_source
from exporter.preflight import check_resources, planners_for, resume_key
from exporter.recover.lora import recover
from exporter.recover.teacher import Teacher, TrainingData
from exporter.recover.training import tune
from exporter.stats.embedding import predict_row_losses
from exporter.stats.losses import Losses
from exporter.stats.sensitivity import Statistics, measure
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import Figures
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.ir.validation import validate


def run(options: Options) -> dict[str, Any]:
    device = choose_device(options.device)
    source = open_source(options.model, options.revision, options.base)
    with working_on(device), cluster.joined(device):
        paths = output_paths(options, source.name)
        predictions = _predict(source, options)
        corpora = _read_corpora(source, options)
        notes: dict[str, Any] = {"data": {role: getattr(corpus, "summary", {}) for role, corpus in corpora.items()}}
        if options.dry_run:
            outputs = [{"target": name, "path": str(path), **predictions[name]} for name, path in paths.items()]
            return summarize(outputs, dry_run=True, **notes)

        capacity = memory.capacity(device)
        memory_budget = options.memory_bytes or capacity
        output_bytes = sum(prediction["file_bytes"] for prediction in predictions.values())
        check_resources(source, options, paths, output_bytes, capacity, memory_budget)
        original = source.read()
        planners = planners_for(source, options, original)

        key = resume_key(source, options, (str(device), memory_budget, cluster.world()), corpora.values())
        with workspace(next(iter(paths.values())), key) as work, memory.limited_to(memory_budget, work.folder):
            recipe = options.recipe()
            calibration = corpora.get("calibration") or _write_corpus(source, original, planners, recipe, work)
            training = corpora.get("recovery_data", calibration).training
            bundles, notes["advice"] = _compress_for_all(original, planners, recipe, calibration, training, work)
            if cluster.rank():
                return {"outputs": []}
            return deliver(bundles, paths, Scorer(original, calibration.held_out), options, work, notes)


@dataclass(frozen=True)
class _Shared:
    """What every compression of one original starts from. The costly parts are computed when first called."""

    original: Decoder
    windows: Tensor
    statistics: Callable[[], Statistics]
    teacher: Callable[[], Teacher]


def _compress(shared: _Shared, planner: Planner, recipe: Recipe, work: Workspace) -> tuple[Decoder, str | None]:
    """The compressed model, and any advice on its settings."""
    original, windows = shared.original, shared.windows
    capabilities = planner.capabilities
    training_data = cache(lambda: TrainingData(shared.teacher(), recipe.seed))
    steps = recipe.effort.steps
    advice = None

    # Measure and plan. Our own method then factors and quantizes in one pass, and a paper's first gives float factors.
    if recipe.method == "auto":
        statistics = shared.statistics()
        row_losses = predict_row_losses(original, statistics.embedding, capabilities.rotations)
        losses = Losses(statistics.block_losses(), row_losses)
        layout = planner.plan(losses)
        advice = planner.advice(layout)
        model = fit(original, layout, capabilities, statistics, windows, recipe.seed, work / "fitting")
        has_float_factors = layout.factored and not layout.quantized
    else:
        method = METHODS[recipe.method]
        layout, model = factor_as_published(
            original, planner, method, recipe.search_trials, shared.statistics, windows, recipe.seed, work
        )
        has_float_factors = layout.factored

    # Recover float factors with LoRA.
    if steps and has_float_factors and not planner.shape.factored:
        recovery_steps = steps // 2 if layout.quantized else steps
        model = recover(model, training_data(), recovery_steps, recipe.recovery_order, recipe.seed, work / "recovery")
        steps = recovery_steps if layout.quantized else 0

    # Quantize a paper's factors.
    if layout.quantized and recipe.method != "auto":
        statistics = measure(model, windows, work / "factored", recipe.seed, predict=False)
        model = fit(model, layout, capabilities, statistics, windows, recipe.seed, work / "fitting")

    # Tune what stays continuous.
    if steps:
        model = tune(model, training_data(), steps, capabilities, work / "tuning")
    return model, advice


def _compress_for_all(
    original: Decoder, planners: list[Planner], recipe: Recipe, calibration: Corpus, training: Tensor, work: Workspace
) -> tuple[dict[str, Bundle], str | None]:
    """A bundle for each target, and any advice."""
    windows = cluster.mine(calibration.training[: max(recipe.effort.fitting_windows, cluster.world())])
    shared = _Shared(
        original,
        windows,
        statistics=cache(lambda: measure(original, windows, work / "original", recipe.seed, recipe.method == "auto")),
        teacher=cache(lambda: Teacher(original, training, recipe.effort.steps, work / "teacher")),
    )
    bundles: dict[str, Bundle] = {}
    decoders: dict[object, Decoder] = {}
    advice = None
    for planner in planners:
        # Float weights are the same for every target that can hold their layout.
        key = planner.capabilities if planner.draft.quantized else (planner.budget, planner.capabilities.factors)
        if planner.unchanged:
            decoders[key] = original
        elif key not in decoders:
            decoders[key], own_advice = _compress(shared, planner, recipe, work / next(iter(planner.targets)))
            advice = advice or own_advice
        validate(decoders[key])
        bundles |= dict.fromkeys(planner.targets, planner.bundle(decoders[key]))
    return bundles, advice


def _predict(source: Source, options: Options) -> dict[str, Figures]:
    """Each target's figures, before anything is measured. This is also where a target refuses a model."""
    predictions: dict[str, Figures] = {}
    for planner in planners_for(source, options):
        placeholder = planner.placeholder(planner.draft)
        predictions |= {name: target.predict(placeholder) for name, target in planner.targets.items()}
    return predictions


def _read_corpora(source: Source, options: Options) -> dict[str, Corpus]:
    given = {"calibration": options.calibration, "recovery_data": options.recovery_data}
    return {
        role: read_corpus(location, source.vocabulary, source.config, options.seed)
        for role, location in given.items()
        if location is not None
    }


def _write_corpus(
    source: Source, original: Decoder, planners: list[Planner], recipe: Recipe, work: Workspace
) -> Corpus:
    only_for_scoring = all(planner.unchanged for planner in planners)
    count = (EFFORTS["none"] if only_for_scoring else recipe.effort).written_windows
    saved = work.once("text", lambda: {"windows": write_windows(original, source.vocabulary, count, recipe.seed)})
    return split(here(saved["windows"]), recipe.seed)
