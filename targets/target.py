"""What a target is: what it can hold, and how to write it."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from quant.formats import FORMATS
from quant.formats.matrix import AnyFormat
from runtime_cpu.io.bundle import Bundle, Origin
from runtime_cpu.io.figures import Figures


@dataclass(frozen=True)
class Capabilities:
    """All that the planner and the fitter know of a target. Targets with equal capabilities share one compression."""

    formats: tuple[AnyFormat, ...] = tuple(FORMATS.values())
    """The number formats of its matrices."""
    factors: bool = True
    """Whether it runs factored layers and a low-rank cache."""
    rotations: bool = True
    """Whether an input may be rotated, and have a gain that no norm or layer can absorb."""
    new_biases: bool = True
    """Whether a layer may have a bias that the original lacks."""
    bands: bool = True
    """Whether bands of the embedding's rows may differ in format."""
    separate_layers: bool = True
    """Whether layers that the checkpoint stacks into one matrix may differ in format."""

    @property
    def quantizes(self) -> bool:
        return len(self.formats) > 1


@dataclass(frozen=True)
class Target:
    suffix: str
    """Of the default name of its output."""
    write: Callable[[Bundle, Path], None]
    predict: Callable[[Bundle], Figures]
    """What `inspect` will say of the output, `file_bytes` included. It reads only the shapes of the bundle's arrays,
    and refuses a model that the target cannot hold."""
    replaces: Callable[[Path], bool] = lambda _path: False
    """Whether what is at this path is an earlier output of ours and nothing else, so that `--overwrite` may go on."""
    capabilities: Capabilities = Capabilities()
    has_runtime: Callable[[], bool] = lambda: True
    """Whether what its reader in `runtime_cpu.loading` needs is installed. An output that has no reader, or no
    runtime, is scored in PyTorch."""
    check_biases: Callable[[Origin, Sequence[Set[str]]], None] = lambda _origin, _biased_layers: None
    """Refuses an original whose biases the runtime cannot load, given the layers that have one in each block."""
    text_differences: Callable[[Bundle, Path], list[str]] = lambda _bundle, _path: []
    """The ways in which the runtime tokenizes or renders a prompt otherwise than the original, for a written output."""
