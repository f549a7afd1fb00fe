"""MODEL as an export sees it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exporter.job.options import Location
from exporter.models.adapter import ADAPTER_CONFIG
from exporter.models.checkpoint import Checkpoint, open_checkpoint
from exporter.models.layout import Layout, layout_of
from exporter.models.original import read_original
from exporter.models.repository import MODEL_FILES, Repository
from exporter.models.tokenizer import read_vocabulary
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Origin
from runtime_cpu.io.hf_folder import is_hf_folder, read_hf_folder, read_hf_weights
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Source:
    name: str
    vocabulary: Vocabulary
    config: Config
    tied: bool
    """As the settings declare it. Once the tensors are read, a head that differs from the embedding overrules it."""
    factored: Layout | None
    """The ranks and cache of a model that has been factored already."""
    parameters: int
    """Of the original, before any factoring."""
    read: Callable[[], Decoder]
    files: Callable[[], list[Path]]
    """Those that hold the weights."""
    identity: str
    """What else decides their values."""
    origin: Origin | None = None
    biased_layers: Callable[[], list[set[str]]] = list
    """Those of each block of the origin, from the names of its tensors."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that factored it, if it is factored."""
    folders: tuple[Path, ...] = ()
    """Every folder that it is read from, which no output may replace or change."""


def open_source(model: Location, revision: str | None = None, base: Location | None = None) -> Source:
    """`base` replaces the model that an adapter names."""
    repository = Repository(model, revision)
    is_adapter = repository.has(ADAPTER_CONFIG)
    require(base is None or is_adapter, f"--base is for an adapter, and {model} has no {ADAPTER_CONFIG}")
    if is_hf_folder(repository.folder):
        require(not is_adapter, f"{model} is factored already, and an adapter cannot be merged into factors")
        return _from_hf_folder(repository)
    return _from_checkpoint(open_checkpoint(repository, base))


def _from_checkpoint(checkpoint: Checkpoint) -> Source:
    architecture = checkpoint.architecture
    return Source(
        name=checkpoint.name,
        vocabulary=read_vocabulary(checkpoint.folders, architecture.hf_config),
        config=architecture.config,
        tied=architecture.tied,
        factored=None,
        parameters=architecture.parameters,
        read=lambda: read_original(architecture, checkpoint.weights()),
        files=checkpoint.files,
        identity=repr(checkpoint.adapter.settings) if checkpoint.adapter else "",
        origin=architecture.origin,
        biased_layers=checkpoint.biased_layers,
        folders=checkpoint.folders,
    )


def _from_hf_folder(repository: Repository) -> Source:
    files = repository.weight_files(MODEL_FILES)
    bundle = read_hf_folder(repository.folder, outline=True)
    outline = bundle.decoder
    return Source(
        name=bundle.name,
        vocabulary=bundle.vocabulary,
        config=outline.config,
        tied=outline.head is None,
        factored=layout_of(outline),
        parameters=bundle.original_parameters,
        read=lambda: read_hf_weights(repository.folder),
        files=lambda: files,
        identity="",
        settings={key: bundle.settings.get(key) for key in ("ratio", "kv_ratio", "method")},
        folders=(repository.folder,),
    )
