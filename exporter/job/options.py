"""Every choice that an export takes, checked before any work starts."""

import math
import re
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime_cpu.errors import InputError, require
from targets.registry import TARGETS, get_target

if TYPE_CHECKING:
    from targets.target import Capabilities

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_RATIO = 0.2
DEFAULT_KV_RATIO = 0.25
DEFAULT_BITS = 4
CHOICES: dict[str, tuple[Any, ...]] = {
    "target": tuple(TARGETS),
    "codebook": ("trellis", "e8p", "int"),
    "method": ("auto", "svd-llm", "dipsvd", "asvd", "fwsvd", "svd"),
    "recovery_order": ("uv", "vu"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "effort": ("none", "standard", "max"),
}
_NOT_SETTINGS = "model base target output max_kl device memory report dry_run overwrite".split()
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

Location = str | PathLike[str]


def parse_bytes(option: str, value: str | int | None) -> int | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?((?:[kmg]i?)?)b?", str(value).strip().lower())
    if not match:
        raise InputError(f"--{option} takes bytes or a figure such as 55MB or 1.2GB, not {value!r}")
    return math.floor(float(match[1]) * _UNITS[match[2]] + 1e-6)


@dataclass(frozen=True)
class Effort:
    """Counted in windows of text and in steps, never in seconds, so that a seed reproduces a file."""

    fitting_windows: int
    steps: int
    written_windows: int
    """How much text the model writes when the user gives none."""


EFFORTS = {"none": Effort(24, 0, 32), "standard": Effort(40, 160, 160), "max": Effort(64, 400, 400)}


@dataclass(frozen=True)
class Budget:
    """The options that the planner reads."""

    file_bytes: int | None
    bits: float | None
    """For each stored weight if there is a ratio, and otherwise for each of the original's."""
    ratio: float | None
    kv_ratio: float
    keep_whole: bool
    """Whether a layer may stay whole."""
    codebook: str
    compact_factors: bool
    richer_leading: bool
    """Whether each layer's leading components get more bits, as in DipSVD."""
    fits_biases: bool
    """Whether compressing gives every layer a bias, where the target allows it."""


@dataclass(frozen=True)
class Recipe:
    """The options that choose the stages of compression, and how long each works."""

    method: str
    search_trials: int
    effort: Effort
    recovery_order: str
    seed: int


@dataclass(frozen=True)
class Options:
    """The command line's options. docs/commands.md describes each."""

    model: Location = DEFAULT_MODEL
    revision: str | None = None
    base: Location | None = None
    target: str | list[str] | tuple[str, ...] = "gguf"
    output: Location | None = None
    bits: float | None = None
    ratio: float | None = None
    kv_ratio: float | None = None
    keep_whole: bool = False
    size: str | int | None = None
    codebook: str = "trellis"
    method: str = "auto"
    search_trials: int = 0
    effort: str = "standard"
    recovery_order: str = "uv"
    calibration: Location | None = None
    recovery_data: Location | None = None
    max_kl: float | None = None
    seed: int = 0
    device: str = "auto"
    memory: str | int | None = None
    report: Location | None = None
    dry_run: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._check_values()
        self._check_targets()
        self._check_combinations()

    def _check_values(self) -> None:
        require(self.targets, "name at least one --target")
        for name, allowed in CHOICES.items():
            for value in self.targets if name == "target" else [getattr(self, name)]:
                require(
                    value in allowed,
                    f"--{name.replace('_', '-')} must be one of {', '.join(map(str, allowed))}, not {value}",
                )
        for name, share in (("ratio", self.ratio), ("kv-ratio", self.kv_ratio)):
            require(share is None or 0 <= share < 1, f"--{name} is the share removed, from 0 to below 1, not {share}")
        is_number = isinstance(self.bits, int | float)
        require(self.bits is None or (is_number and 1 <= self.bits <= 16), f"--bits must be 1 to 16, not {self.bits}")
        parse_bytes("size", self.size)
        parse_bytes("memory", self.memory)
        require(self.search_trials >= 0, f"--search-trials must be 0 or more, not {self.search_trials}")
        require(self.max_kl is None or self.max_kl >= 0, f"--max-kl must be 0 or more, not {self.max_kl}")
        require(0 <= self.seed < 2**63, f"--seed must be 0 or more and fit 63 bits, not {self.seed}")

    def _check_targets(self) -> None:
        factoring = {
            "ratio": self.ratio,
            "kv-ratio": self.kv_ratio,
            "keep-whole": self.keep_whole,
            "method": self.method != "auto",
        }
        for target in self.targets:
            for name, value in factoring.items():
                require(
                    not value or get_target(target).capabilities.factors,
                    f"--{name} does not go with --target {target}, which cannot run factored layers",
                )
        require(
            self._quantizes or (self.bits in (None, 16) and self.size is None),
            f"--target {self.targets[0]} saves float factors: give --bits or --size when you export that folder",
        )

    def _check_combinations(self) -> None:
        require(self.size is None or self.planned, "--size chooses bits and ranks: drop --bits and --ratio")
        if self.method != "auto":
            require(not (self.planned and self._quantizes), f"--method {self.method} needs --ratio or --bits")
            require(not self.keep_whole, "--keep-whole needs --method auto")
        require(self.method == "dipsvd" or not self.search_trials, "--search-trials needs --method dipsvd")

    @property
    def _quantizes(self) -> bool:
        return any(get_target(name).capabilities.quantizes for name in self.targets)

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else list(dict.fromkeys(self.target))

    @property
    def planned(self) -> bool:
        """Whether the budget is the file's size, given or by default."""
        return self.bits is None and self.ratio is None

    @property
    def by_ratio(self) -> bool:
        """Whether a share of the parameters is removed, with every factor in one format. The papers' methods do."""
        return self.ratio is not None or self.method != "auto"

    @property
    def removed(self) -> float:
        return DEFAULT_RATIO if self.ratio is None else self.ratio

    @property
    def cache_removed(self) -> float:
        if self.kv_ratio is not None:
            return self.kv_ratio
        return 0 if self.planned or self.removed == 0 else DEFAULT_KV_RATIO

    @property
    def size_bytes(self) -> int | None:
        return parse_bytes("size", self.size)

    @property
    def memory_bytes(self) -> int | None:
        return parse_bytes("memory", self.memory)

    def for_target(self, capabilities: Capabilities) -> Options:
        """As they apply to one of several targets."""
        if not capabilities.quantizes:
            return replace(self, bits=16, ratio=self.removed, size=None)
        if not capabilities.factors and not self.planned:
            return replace(self, ratio=0)
        return self

    def budget(self) -> Budget:
        return Budget(
            file_bytes=self.size_bytes,
            bits=None if self.planned else self.bits or DEFAULT_BITS,
            ratio=self.removed if self.by_ratio else None,
            kv_ratio=self.cache_removed,
            keep_whole=self.keep_whole or self.planned,
            codebook=self.codebook,
            compact_factors=self.method == "auto",
            richer_leading=self.method == "dipsvd",
            fits_biases=self.method == "auto" or self.bits != 16,
        )

    def recipe(self) -> Recipe:
        return Recipe(self.method, self.search_trials, EFFORTS[self.effort], self.recovery_order, self.seed)

    def settings(self) -> dict[str, Any]:
        """What shaped the weights. Paths lose their folders, which are nobody else's business."""
        settings = asdict(self)
        for name in _NOT_SETTINGS:
            del settings[name]
        for name in ("calibration", "recovery_data"):
            settings[name] = settings[name] and Path(settings[name]).name
        budget = self.budget()
        settings["bits"] = int(budget.bits) if budget.bits and budget.bits % 1 == 0 else budget.bits
        settings["ratio"] = budget.ratio
        return {**settings, "kv_ratio": self.cache_removed, "size": self.size_bytes}
