"""All that an exported model holds."""

from dataclasses import dataclass, field
from typing import Any

from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model came from, for targets whose runtime knows models by their architecture."""

    transformers_config: Any
    config: Config
    """At the checkpoint's own widths, before any padding."""
    stacked_layers: tuple[tuple[str, ...], ...]
    """Every layer of a block, grouped as the checkpoint stacks them into matrices."""


@dataclass(frozen=True)
class Bundle:
    name: str
    decoder: Decoder
    vocabulary: Vocabulary
    original_parameters: int
    settings: dict[str, Any] = field(default_factory=dict)
    """The options that shaped the weights, as JSON."""
    origin: Origin | None = None
    """Known only during an export from a checkpoint."""
