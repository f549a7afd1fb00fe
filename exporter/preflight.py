"""All that an export checks and works out before it reads a weight."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from exporter.allocate.planner import Planner
from exporter.allocate.resources import check_memory, check_memory_to_write_text, work_bytes
from exporter.allocate.shape import ModelShape
from exporter.data.calibration import Corpus
from exporter.job import cluster
from exporter.job.devices import array
from exporter.job.options import EFFORTS, Options
from exporter.job.outputs import check_outputs, check_space, lying_in
from exporter.job.workspace import work_folder
from exporter.models.source import Source
from runtime_cpu.errors import require
from runtime_cpu.extras import extra
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.files import user_path
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.native.library import kernels
from targets.registry import get_target
from targets.target import Capabilities, Target


def planners_for(source: Source, options: Options, original: Decoder | None = None) -> list[Planner]:
    """One for each set of targets that can hold the same weights. The original's tensors overrule its config."""
    if source.factored:
        for name in ("ratio", "kv_ratio", "keep_whole", "method"):
            unchanged = getattr(options, name) in (getattr(Options, name), source.settings.get(name))
            require(unchanged, f"--{name.replace('_', '-')} does not apply to {source.name}, which is factored already")
    shape = ModelShape(source.config, source.tied, source.factored)
    if original:
        shape = replace(shape, tied=original.head is None)
    if original and options.size is not None:  # a limit in bytes is exact, so the original's own biases count
        biased = (
            frozenset(name for name, layer in block.linears.items() if layer.bias is not None)
            for block in original.blocks
        )
        shape = replace(shape, biased_layers=tuple(biased))

    alike: dict[Capabilities, dict[str, Target]] = {}
    for name in options.targets:
        target = get_target(name)
        alike.setdefault(target.capabilities, {})[name] = target
    planners = []
    for capabilities, targets in alike.items():
        own_options = options.for_target(capabilities)
        own_shape = shape
        if source.origin and not capabilities.separate_layers:
            own_shape = replace(shape, stacked_layers=source.origin.stacked_layers)
        bundle = partial(
            Bundle,
            source.name,
            vocabulary=source.vocabulary,
            original_parameters=source.parameters,
            settings=own_options.settings() | source.settings,
            origin=source.origin,
        )
        planners.append(Planner(own_shape, own_options.budget(), targets, bundle))
    return planners


def check_resources(
    source: Source, options: Options, paths: dict[str, Path], output_bytes: int, capacity: int, memory_budget: int
) -> None:
    """Memory, the outputs' names, disk, and whatever else a late stage would miss."""
    check_memory(source.config, source.tied, capacity)
    if options.calibration is None:
        check_memory_to_write_text(source.parameters, memory_budget)
    if source.origin:
        biased_layers = source.biased_layers()
        for name in paths:
            get_target(name).check_biases(source.origin, biased_layers)
    if options.search_trials:
        extra("optuna", "search")
    if cluster.rank() == 0:
        texts = [user_path(text) for text in (options.calibration, options.recovery_data) if text is not None]
        report = None if options.report is None else user_path(options.report)
        outputs_among_texts = lying_in(texts, [*paths.values(), *filter(None, [report])])
        inputs = [*source.folders, *source.files(), *texts, *outputs_among_texts]
        check_outputs(paths, report, options.overwrite, inputs, output_bytes)
        kernels()  # the final check needs them, so a failure to compile them should come first
    first_output = next(iter(paths.values()))
    needed = work_bytes(
        source.config, EFFORTS[options.effort], output_bytes, options.method != "auto", bool(options.report)
    )
    kept = sum(path.lstat().st_size for path in work_folder(first_output).rglob("*"))
    check_space(first_output, needed - kept, "the export's work folder")


def resume_key(source: Source, options: Options, machine: object, corpora: Iterable[Corpus]) -> str:
    """Everything that shapes the result: the model, the text, the options, the machine's part, and this program."""
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files()]
    model = files, source.config, source.tied, source.vocabulary, source.vocabulary.tokenizer_json, source.identity
    digest = hashlib.sha256(repr((model, options.settings(), options.targets, machine)).encode())
    for corpus in corpora:
        digest.update(array(corpus.training).tobytes())
    for package in ("exporter", "quant"):
        for path in sorted(Path(__file__).parent.with_name(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
