"""MODEL as an export sees it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from exporter.architecture import Architecture
from exporter.checkpoint import Checkpoint, Repository
from exporter.options import Location
from exporter.original import read_original
from exporter.planning import Shape
from runtime_cpu.description import Decoder
from runtime_cpu.vocabulary import Vocabulary


@dataclass(frozen=True)
class Source:
    name: str
    vocabulary: Vocabulary
    shape: Shape
    parameters: int
    read: Callable[[], Decoder]
    files: Callable[[], list[Path]]
    """Those that hold the weights."""
    identity: str
    """What else decides their values."""
    architecture: Architecture | None = None


def open_source(model: Location, revision: str | None = None) -> Source:
    checkpoint = Checkpoint(Repository(model, revision))
    architecture = checkpoint.architecture
    return Source(
        checkpoint.name,
        checkpoint.vocabulary(),
        Shape(architecture.config, architecture.blocks, architecture.tied),
        architecture.parameters,
        lambda: read_original(architecture, checkpoint.weights),
        lambda: checkpoint.weights.files,
        repr(checkpoint.adapter_settings),
        architecture,
    )
