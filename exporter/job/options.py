"""Every choice that an export takes, checked before any work starts."""

import math
import re
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from runtime_cpu.errors import InputError, require
from targets.registry import TARGETS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_RATIO, DEFAULT_KV_RATIO, DEFAULT_BITS = 0.2, 0.25, 4
CHOICES: dict[str, tuple[Any, ...]] = {
    "target": tuple(TARGETS),
    "bits": (2, 3, 4, 8, 16),
    "codebook": ("e8p", "int"),
    "method": ("auto", "svd-llm", "dipsvd", "asvd", "fwsvd", "svd"),
    "recovery_order": ("uv", "vu"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "effort": ("none", "standard", "max"),
}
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
class Options:
    """The command line's options. docs/commands.md describes each."""

    model: Location = DEFAULT_MODEL
    revision: str | None = None
    base: Location | None = None
    target: str | list[str] | tuple[str, ...] = "gguf"
    output: Location | None = None
    bits: int | None = None
    ratio: float | None = None
    kv_ratio: float | None = None
    keep_whole: bool = False
    size: str | int | None = None
    codebook: str = "e8p"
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
        require(self.targets, "name at least one --target")
        for name, allowed in CHOICES.items():
            for value in self.targets if name == "target" else [getattr(self, name)]:
                known = value in allowed or (name == "bits" and value is None)
                require(known, f"--{name.replace('_', '-')} must be one of {', '.join(map(str, allowed))}, not {value}")
        for name, share in (("ratio", self.ratio), ("kv-ratio", self.kv_ratio)):
            require(share is None or 0 <= share < 1, f"--{name} is the share removed, from 0 to below 1, not {share}")
        if "llama.cpp" in self.targets:
            given = {"ratio": self.ratio, "kv-ratio": self.kv_ratio, "keep-whole": self.keep_whole}
            for name, value in (given | {"method": self.method != "auto"}).items():
                require(not value, f"--{name} does not go with --target llama.cpp, which cannot run factored layers")
        if self.targets == ["hf"]:
            floats = self.bits in (None, 16) and self.size is None
            require(floats, "--target hf saves float factors: give --bits or --size when you export that folder")
        require(self.size_bytes is None or self.planned, "--size chooses bits and ranks: drop --bits and --ratio")
        require(
            self.method == "auto" or not self.planned or self.targets == ["hf"],
            f"--method {self.method} needs --ratio or --bits",
        )
        require(self.method == "auto" or not self.keep_whole, "--keep-whole needs --method auto")
        require(self.search_trials >= 0, f"--search-trials must be 0 or more, not {self.search_trials}")
        require(self.method == "dipsvd" or not self.search_trials, "--search-trials needs --method dipsvd")
        parse_bytes("memory", self.memory)
        require(self.max_kl is None or self.max_kl >= 0, f"--max-kl must be 0 or more, not {self.max_kl}")
        require(0 <= self.seed < 2**63, f"--seed must be 0 or more and fit 63 bits, not {self.seed}")

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else list(dict.fromkeys(self.target))

    @property
    def planned(self) -> bool:
        """Whether the planner chooses the bits and ranks, within a budget of bytes."""
        return self.bits is None and self.ratio is None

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

    def for_weights(self, kind: str, targets: list[str]) -> Options:
        """As they apply to targets that hold this kind of weights."""
        if kind == "floats":
            return replace(self, target=targets, bits=16, size=None)
        if kind == "stock" and not self.planned:
            return replace(self, target=targets, ratio=0)
        return replace(self, target=targets)

    def settings(self) -> dict[str, Any]:
        """What shaped the weights. Paths lose their folders, which are nobody else's business."""
        settings = asdict(self)
        for name in (
            "model",
            "base",
            "target",
            "output",
            "max_kl",
            "device",
            "memory",
            "report",
            "dry_run",
            "overwrite",
        ):
            del settings[name]
        for name in ("calibration", "recovery_data"):
            settings[name] = settings[name] and Path(settings[name]).name
        if not self.planned:
            settings.update(bits=self.bits or DEFAULT_BITS, ratio=self.removed)
        return {**settings, "kv_ratio": self.cache_removed, "size": self.size_bytes}
