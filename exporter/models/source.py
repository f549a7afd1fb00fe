"""MODEL as an export sees it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exporter.allocate.planning import Shape
from exporter.job.options import Location
from exporter.models.checkpoint import Checkpoint, Repository
from exporter.models.layout import Layout, layout_of
from exporter.models.original import read_original
from runtime_cpu.io.bundle import Origin
from runtime_cpu.io.hf_folder import is_hf_folder, read_hf_folder
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Source:
    name: str
    vocabulary: Vocabulary
    shape: Shape
    config: Config
    tied: bool
    factored: Layout | None
    parameters: int
    read: Callable[[], Decoder]
    files: Callable[[], list[Path]]
    """Those that hold the weights."""
    identity: str
    """What else decides their values."""
    origin: Origin | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that factored it, if it is factored."""
    folders: tuple[Path, ...] = ()
    """Every folder that it is read from, which no output may replace or change."""


def _factored(repository: Repository) -> Source:
    files, bundle = repository.weight_files("model", "pytorch_model"), read_hf_folder(repository.folder, outline=True)
    outline, settings = bundle.decoder, {key: bundle.settings.get(key) for key in ("ratio", "kv_ratio", "method")}
    shape = Shape(outline.config, len(outline.blocks), outline.head is None, layout_of(outline))
    return Source(
        bundle.name,
        bundle.vocabulary,
        shape,
        shape.config,
        shape.tied,
        shape.factored,
        bundle.original_parameters,
        lambda: read_hf_folder(repository.folder).decoder,
        lambda: files,
        "",
        None,
        settings,
    )


def open_source(model: Location, revision: str | None = None, base: Location | None = None) -> Source:
    repository = Repository(model, revision)
    if is_hf_folder(repository.folder):
        return _factored(repository)
    checkpoint = Checkpoint(repository)
    architecture = checkpoint.architecture
    return Source(
        checkpoint.name,
        checkpoint.vocabulary(),
        Shape(architecture.config, architecture.blocks, architecture.tied),
        architecture.config,
        architecture.tied,
        None,
        architecture.parameters,
        lambda: read_original(architecture, checkpoint.weights),
        lambda: checkpoint.weights.files,
        repr(checkpoint.adapter_settings),
        architecture.origin,
    )
