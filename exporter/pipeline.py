"""An export from start to end: check, read, calibrate, compress, write, verify."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from exporter.allocate.resources import check_memory, work_bytes
from exporter.allocate.sizing import Planner, weights_of
from exporter.compression import Compression
from exporter.data.calibration import Corpus, read_corpus, split
from exporter.data.self_written import write_windows
from exporter.evaluate.delivery import deliver, summarize
from exporter.evaluate.verification import Scorer
from exporter.job import cluster, memory
from exporter.job.devices import array, choose_device, here, working_on
from exporter.job.options import EFFORTS, Options, parse_bytes
from exporter.job.outputs import check_free, check_report, check_space, output_paths
from exporter.job.workspace import Workspace, work_folder, workspace
from exporter.models.source import Source, open_source
from runtime_cpu.errors import require
from runtime_cpu.extras import extra
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.ir.validation import validate
from runtime_cpu.native.library import kernels
from targets.registry import get_target


def run(options: Options) -> dict[str, Any]:
    device, source = choose_device(options.device), open_source(options.model, options.revision, options.base)
    with working_on(device), cluster.joined(device):
        paths, predicted = output_paths(options, source.name), dict[str, dict[str, Any]]()
        for planner in (planners := planners_for(source, options)):
            hollow = planner.hollow(planner.draft)
            predicted |= {name: get_target(name).predict(hollow) for name in planner.options.targets}
        texts = [
            None if text is None else read_corpus(text, source.vocabulary, source.shape.config, options.seed)
            for text in (options.calibration, options.recovery_data)
        ]
        if options.dry_run:
            return summarize(
                [{"target": name, "path": str(paths[name]), **predicted[name]} for name in paths], dry_run=True
            )
        budget = parse_bytes("memory", options.memory) or memory.capacity(device)
        check_memory(source.shape, source.parameters, options, memory.capacity(device), budget)
        _check_outputs(source, options, paths, sum(entry["file_bytes"] for entry in predicted.values()))
        original = source.read()
        if source.shape.tied != (tied := original.head is None):  # the tensors overrule config.json
            source = replace(source, shape=replace(source.shape, tied=tied))
            planners = planners_for(source, options)
        key = _key(source, options, [str(device), budget, cluster.world()], filter(None, texts))
        with workspace(next(iter(paths.values())), key) as work, memory.limited_to(budget, work.folder):
            return _export(source, original, planners, options, texts, paths, work)


def planners_for(source: Source, options: Options) -> list[Planner]:
    """One for each set of targets that can hold the same weights."""
    for name in ("ratio", "kv_ratio", "keep_whole", "method") if source.shape.factored else ():
        unset = getattr(options, name) == getattr(Options, name)
        require(unset, f"--{name.replace('_', '-')} does not apply to {source.name}, which is factored already")
    planners = []
    for kind in dict.fromkeys(weights_of(name) for name in options.targets):
        own = options.for_weights(kind, [name for name in options.targets if weights_of(name) == kind])
        stock = source.origin if kind == "stock" else None
        shape = replace(source.shape, fused=stock.stacked_layers) if stock else source.shape
        about: dict[str, Any] = {
            "vocabulary": source.vocabulary,
            "original_parameters": source.parameters,
            "origin": source.origin,
        }
        planners.append(
            Planner(shape, own, partial(Bundle, source.name, settings=own.settings() | source.settings, **about))
        )
    return planners


def _check_outputs(source: Source, options: Options, paths: dict[str, Path], size: int) -> None:
    first = next(iter(paths.values()))
    if cluster.rank() == 0:
        check_free(paths, options.overwrite)
        check_report(options, paths)
        check_space(first, size, "the output")
        kernels()  # the final check needs them, so a failure to compile them should come first
    if options.search_trials:
        extra("optuna", "search")
    kept = sum(path.stat().st_size for path in work_folder(first).rglob("*"))
    check_space(first, work_bytes(source.shape, options, size) - kept, "the export's work folder")


def _key(source: Source, options: Options, setting: list[Any], texts: Iterable[Corpus]) -> str:
    """Everything that shapes the result: the model, the text, the options, the machine's part, and this program."""
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files()]
    model = files, source.shape, source.vocabulary, source.vocabulary.tokenizer_json, source.identity
    digest = hashlib.sha256(repr((model, options.settings(), options.targets, setting)).encode())
    for text in texts:
        digest.update(array(text.training).tobytes())
    for package in ("exporter", "quant"):
        for path in sorted(Path(__file__).parent.with_name(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _export(
    source: Source,
    original: Decoder,
    planners: list[Planner],
    options: Options,
    texts: list[Corpus | None],
    paths: dict[str, Path],
    work: Workspace,
) -> dict[str, Any]:
    def write() -> dict[str, Tensor]:
        count = EFFORTS["none" if all(planner.unchanged for planner in planners) else options.effort].written_windows
        return {"windows": write_windows(original, source.vocabulary, count, options.seed)}

    calibration = texts[0] or split(here(work.once("text", write)["windows"]), options.seed)
    compression = Compression(original, planners[0], calibration.training, (texts[1] or calibration).training, work)
    bundles, decoders = dict[str, Bundle](), {}
    for planner in planners:
        key = planner.stock, repr(planner.options.settings())
        if key not in decoders:
            decoders[key] = original if planner.unchanged else compression.run(planner, planner.options.targets[0])
        decoder = decoders[key]
        validate(decoder)
        bundles |= dict.fromkeys(planner.options.targets, planner.bundle(decoder))
    advice = compression.advice
    del compression
    if cluster.rank():
        return {"outputs": []}
    return deliver(bundles, paths, Scorer(original, calibration.held_out), options, work, advice)
