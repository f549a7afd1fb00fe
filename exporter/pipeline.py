"""An export from start to end: check, read, calibrate, compress, write, verify."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from exporter import GateError
from exporter.calibration import Corpus, read_corpus, split
from exporter.checkpoint import Checkpoint
from exporter.compression import compress
from exporter.layout import Layout
from exporter.options import EFFORTS, Options
from exporter.original import count_parameters, describe, read_original
from exporter.outputs import check_free, check_space, output_paths, set_aside
from exporter.planning import Shape
from exporter.self_written import write_windows
from exporter.sensitivity import Sensitivity, scratch_bytes
from exporter.sizing import Planner
from exporter.tables import predict_tables
from exporter.verification import Judge, failure
from runtime_cpu.description import Bundle, Decoder
from runtime_cpu.files import put_in_place, scratch_beside
from runtime_cpu.native import kernels
from runtime_cpu.validation import validate
from runtime_cpu.vocabulary import Vocabulary
from targets.registry import TARGETS

_WORTH_ADVISING = 1.5


def run(options: Options) -> dict[str, Any]:
    checkpoint = Checkpoint(options.model)
    config, vocabulary = describe(checkpoint.config), checkpoint.vocabulary()
    paths = output_paths(options, checkpoint.name)
    bundle = partial(_bundle, checkpoint, vocabulary, options)
    tied = checkpoint.config.tie_word_embeddings
    planner = Planner(Shape(config, checkpoint.config.num_hidden_layers, tied), options, bundle)
    draft = planner.plan()
    predicted = {name: TARGETS[name].predict(planner.hollow(draft)) for name in paths}
    calibration, recovery = (
        None if source is None else read_corpus(source, vocabulary, config.max_positions, options.seed)
        for source in (options.calibration, options.recovery_data)
    )
    if options.dry_run:
        return _summary([{"target": name, "path": str(paths[name]), **predicted[name]} for name in paths], dry_run=True)
    check_free(paths, options.overwrite)
    check_space(next(iter(paths.values())), sum(entry["file_bytes"] for entry in predicted.values()), "the output")

    if "gguf" in paths:
        kernels()  # the final check needs them, so a failure to compile them should come first
    original = read_original(checkpoint, config)
    planner = Planner(Shape(config, len(original.blocks), original.head is None), options, bundle)
    unchanged = draft.unchanged(config)
    if calibration is None:
        count = EFFORTS["none" if unchanged else options.effort].written_windows
        calibration = split(write_windows(original, vocabulary, count, options.seed), options.seed)
    if unchanged:
        decoder, advice = replace(original, blocks=list(original.blocks)), None
    else:
        decoder, advice = _compress(original, planner, calibration, recovery or calibration)
    validate(decoder)
    return _deliver(bundle(decoder), paths, Judge(original, calibration.held_out), options, advice)


def _bundle(checkpoint: Checkpoint, vocabulary: Vocabulary, options: Options, decoder: Decoder) -> Bundle:
    return Bundle(checkpoint.name, decoder, vocabulary, count_parameters(checkpoint.config), options.settings())


def _compress(original: Decoder, planner: Planner, calibration: Corpus, recovery: Corpus) -> tuple[Decoder, str | None]:
    """The compressed decoder, and advice if `--size` would clearly do better with the same bytes."""
    options, advice = planner.options, None

    def plan(found: Sensitivity) -> Layout:
        nonlocal advice
        rows_loss = predict_tables(original, found.table)
        layout = planner.plan(found.losses, rows_loss)
        if not options.planned and planner.gain_from_size(layout, found.losses, rows_loss) > _WORTH_ADVISING:
            size = planner.file_bytes(layout) / 1e6
            advice = f"--size {size:.3g}MB, in place of --bits and --ratio, should give a clearly better model"
        return layout

    with tempfile.TemporaryDirectory(prefix="svdllm-") as folder:
        tokens = calibration.training[: EFFORTS[options.effort].fitting_windows].numel()
        check_space(Path(folder, "work"), scratch_bytes(original, tokens), "calibration (TMPDIR moves it)")
        decoder = compress(original, plan, calibration.training, recovery.training, options, Path(folder))
    return decoder, advice


def _deliver(bundle: Bundle, paths: dict[str, Path], judge: Judge, options: Options, advice: str | None) -> dict:
    """Write every target aside and score it. Only a model that passes its gate takes the name that was asked for."""
    with ExitStack() as stack:
        drafts, results = {}, []
        for name, path in paths.items():
            drafts[name] = stack.enter_context(scratch_beside(path))
            TARGETS[name].write(bundle, drafts[name])
            results.append({"target": name, **judge.figures(drafts[name])})
        problem = next(filter(None, (failure(result, options) for result in results)), None)
        for result, (name, path) in zip(results, paths.items(), strict=True):
            if problem or (os.path.lexists(path) and not options.overwrite):  # it may have appeared meanwhile
                path = set_aside(path, "rejected" if problem else "new")
            put_in_place(drafts[name], path)
            result["path"] = str(path)
    summary = _summary(results, advice=advice, passed=problem is None)
    if problem:
        raise GateError(f"{problem}. The result is kept as {summary['path']}", summary)
    return summary


def _summary(results: list[dict[str, Any]], **shared: Any) -> dict[str, Any]:
    """The first target's figures stand at the top level, and every target's under `outputs`."""
    return {**results[0], **shared, "outputs": results}
